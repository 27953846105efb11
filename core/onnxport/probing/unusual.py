"""Inputs that may lead a model where noise does not."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxport.building.inputs.draw import made_consistent, takes_gain
from onnxport.probing.prober import Prober
from onnxport.spec import Feed, Sizes

_GAINS = (1e2, 1e4, 1e6, 1e-3)


def unusual_feeds(prober: Prober, sizes: Sizes) -> Iterator[Feed]:
    model = prober.model
    yield from [p.feed for p in prober if p.sizes == sizes and (p.sample or not p.is_usual)]
    if not any(map(takes_gain, model.plan.specs)):
        return
    for gain in _GAINS:
        noise = model.draw(sizes, 0, gain)
        for change in (np.positive, np.abs, lambda array: -np.abs(array)):
            inputs = zip(model.plan.specs, noise, strict=True)
            feed = tuple(np.asarray(change(a)) if takes_gain(spec) else a for spec, a in inputs)
            yield made_consistent(model.plan, feed, np.random.default_rng(model.seed))

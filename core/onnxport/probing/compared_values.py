"""Probes with the integers that the model looks for in its inputs, as in `ids == 103`.

Among thousands of token ids, noise hardly ever draws the one that marks a mask or a separator.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnxport.building.inputs.draw import made_consistent
from onnxport.building.prepared import PreparedModel
from onnxport.probing.probes import ProbeSet
from onnxport.result import ProbeKind
from onnxport.spec import Array, Input

_SHARES = (0.2, 0.5)
"""For each probe, the share of the elements that get one of those integers."""


def add_compared_values(model: PreparedModel, probes: ProbeSet, integers: Collection[int]) -> None:
    rng = np.random.default_rng(model.seed)
    inputs = zip(model.plan.specs, probes.first.feed, strict=True)
    missing = [_missing(integers, spec, noise) for spec, noise in inputs]
    for share in _SHARES if any(missing) else ():
        feed = list(probes.draw(model.sizes))
        for index, values in enumerate(missing):
            if values:
                noise = feed[index]
                wanted = rng.choice(np.array(values, noise.dtype), noise.shape)
                feed[index] = np.where(rng.random(noise.shape) < share, wanted, noise)
        consistent = made_consistent(model.plan, tuple(feed), rng)
        probes.add(ProbeKind.VALUES, "values that the model looks for", model.sizes, consistent)


def _missing(integers: Collection[int], spec: Input, noise: Array) -> list[int]:
    """Those that the input may hold, and its noise lacks."""
    if noise.dtype.kind not in "iu" or spec.padding_mask:
        return []
    low, high = spec.range or (np.iinfo(noise.dtype).min, np.iinfo(noise.dtype).max)
    return [number for number in sorted(integers) if low <= number <= high and number not in noise]

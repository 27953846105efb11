"""Finds inputs for a model that answers only to exact values, which noise never has.

A loss may need labels of 0 and 1 in a float tensor, and `x != -9999.0` needs its marker. They go
into every probe, since a size at which the outputs are constant would not be checked.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxport._support import context
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import measure_scale
from onnxport.errors import listing
from onnxport.spec import Array

_SHARE = 0.5
_DRAWS = 4


def with_exact_values(model: PreparedModel, sought: Collection[float]) -> PreparedModel | None:
    """The model with 0, 1 and the `sought` numbers among its float inputs, if that helps."""
    described, numbers = model.plan.described, sorted({0.0, 1.0, *sought})
    if described.sampler:
        return None

    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        for name, spec in described.inputs.items():
            low, high = spec.range or (-np.inf, np.inf)
            allowed, noise = [number for number in numbers if low <= number <= high], drawn[name]
            if allowed and noise.dtype.kind == "f" and not spec.padding_mask:
                is_exact = rng.random(noise.shape) < _SHARE
                drawn[name] = np.where(is_exact, rng.choice(allowed, noise.shape), noise)
        return drawn

    plan = replace(model.plan, described=replace(described, sampler=sampler))
    if not _moves(exact := replace(model, plan=plan)):
        return None
    context.caveat(
        "On noise the outputs never change, so half of each probe's values are exactly "
        f"{listing([f'{number:g}' for number in numbers])}."
    )
    return exact


def _moves(model: PreparedModel) -> bool:
    results = []
    for index in range(_DRAWS):
        model.snapshot.restore()
        try:
            results.append(model.run(model.draw(model.sizes, index)))
        except Exception:
            return False
    return not all(measure_scale(outputs).constant for outputs in zip(*results, strict=True))

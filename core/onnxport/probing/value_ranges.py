"""Finds a range of input values on which a model is stable, if it is not on unit noise.

A network that was trained on images between 0 and 1 can be chaotic on noise around zero: its own
float32 and float64 runs then disagree, and no file could be compared with it. The ranges that are
tried instead come from the user's real inputs, from the usual scales of images, and from the
statistics that the model's first norm stored in training.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxport._support import context
from onnxport._support.dtypes import is_float
from onnxport.building.inputs.draw import takes_gain
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import distance, measure_scale
from onnxport.probing.norm_statistics import range_from_statistics
from onnxport.probing.reruns import with_other_rounding
from onnxport.spec import Array, Feed

Range = tuple[float, float]

_IMAGE_SCALES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_DRAWS = 4
_STABLE_NOISE = 3e-4
"""The most that rounding may move a stable output, as a fraction of its variation."""
_STABLE_SHARE = 0.99
"""The share of its elements that this must hold for. The others may sit on a tie."""


def with_stable_ranges(model: PreparedModel, samples: Sequence[Sample]) -> PreparedModel | None:
    """The model with a range for each float input that declares none, or None if none helps."""
    plan = model.plan
    undeclared = [index for index, spec in enumerate(plan.specs) if takes_gain(spec)]
    if not undeclared:
        return None
    context.progress("Looking for input values on which the model is stable")
    real = [*([plan.example] if plan.example else []), *(sample.feed for sample in samples)]
    for ranges in _candidates(model, undeclared, real):
        specs = [replace(s, range=ranges.get(i, s.range)) for i, s in enumerate(plan.specs)]
        narrowed = replace(model, plan=plan.with_specs(specs))
        if _is_stable(narrowed):
            where = ", ".join(f"{plan.names[i]} in {a:g}..{b:g}" for i, (a, b) in ranges.items())
            context.caveat(
                "On noise the model's own rounding changes its outputs, so it was probed with "
                f"{where}, where it is stable. If your inputs have another range, declare it."
            )
            return narrowed
    return None


def _candidates(
    model: PreparedModel, undeclared: list[int], real: Sequence[Feed]
) -> Iterator[dict[int, Range]]:
    """Likeliest first. Each maps the position of an input to its range."""
    if real:
        yield {index: _range_of([feed[index] for feed in real]) for index in undeclared}
    image = max(undeclared, key=lambda index: np.prod(model.plan.shapes(model.sizes)[index]))
    scales: list[Range] = list(_IMAGE_SCALES)
    if fitted := range_from_statistics(model, image):
        scales.sort(key=lambda scale: abs(scale[0] - fitted[0]) + abs(scale[1] - fitted[1]))
        scales.append(fitted)
    for scale in scales:
        yield {image: scale}
        if len(undeclared) > 1:
            yield dict.fromkeys(undeclared, scale)


def _range_of(arrays: list[Array]) -> Range:
    """The narrowest scale of images that the values nearly fill, or else their own ends."""
    low = min(float(array.min(initial=np.inf)) for array in arrays)
    high = max(float(array.max(initial=-np.inf)) for array in arrays)
    for start, end in _IMAGE_SCALES:
        if start <= low and high <= end and high - low > 0.6 * (end - start):
            return start, end
    return low, high


def _is_stable(model: PreparedModel) -> bool:
    feeds, results = [model.draw(model.sizes, index) for index in range(_DRAWS)], []
    for feed in feeds:
        model.snapshot.restore()
        try:
            results.append(model.run(feed))
        except Exception:
            return False
    scales = [measure_scale(arrays) for arrays in zip(*results, strict=True)]
    if all(scale.constant for scale in scales):
        return False
    return all(
        _stays(expected, again, scale.variation)
        for feed, outputs in zip(feeds, results, strict=True)
        for rerun in with_other_rounding(model, feed)
        for expected, again, scale in zip(outputs, rerun, scales, strict=True)
    )


def _stays(expected: Array, again: Array, variation: float) -> bool:
    if expected.shape != again.shape:
        return False
    allowed = _STABLE_NOISE * variation if is_float(expected.dtype) else 0
    return bool(np.sum(distance(expected, again) <= allowed) >= _STABLE_SHARE * expected.size)

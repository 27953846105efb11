"""Finds other input values for a model on which plain noise proves nothing.

Its outputs may not move on noise, or be chaotic on it, or be empty.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxport._support import context
from onnxport._support.arrays import is_float, numpy_dtype
from onnxport._torch.layers import is_norm
from onnxport.building.inputs.draw import takes_gain
from onnxport.building.inputs.plan import Plan
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import distance, measure_scale
from onnxport.errors import listing
from onnxport.probing.reruns import with_other_rounding
from onnxport.spec import Array, Feed

_STEP = 100
_LIMITS = [float(_STEP**power) for power in range(1, 9)]
_CLEAR_SIGNAL = 1e-3
"""The least variation that is looked for, as a share of the output's size."""
_SLACK = 4
"""By this factor the growth of the variation may differ from that of the inputs."""
_SHARE_OF_EXACT_VALUES = 0.5
Range = tuple[float, float]

_IMAGE_SCALES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_DRAWS = 4
_STABLE_NOISE = 3e-4
"""The most that rounding may move a stable output, as a fraction of its variation."""
_STABLE_SHARE = 0.99
"""The share of its elements that this must hold for. The others may sit on a tie."""
_SHARE_OF_NOISE = 0.02
"""Enough to make each probe a new one, and to keep enlarged pixels from tying."""
_IMAGE_RANK = 3


def with_larger_inputs(model: PreparedModel) -> PreparedModel | None:
    """Give a wide range to each float input that declares none, if that moves the outputs.

    In a deep network that is barely trained, each layer can shrink the signal until it is lost in
    the last digit of a bias. No comparison could fail on usual inputs, but one can on larger ones.
    That holds only for outputs that grow in proportion: a saturated model still needs real samples.
    """
    before = None
    for limit in _LIMITS:
        wider = _widened(model, limit)
        if wider is None or (measured := _variation_and_size(wider)) is None:
            return None
        variation, size = measured
        if variation > _CLEAR_SIGNAL * size:
            if not before or not _STEP / _SLACK < variation / before < _STEP * _SLACK:
                return None
            context.caveat(
                "On usual inputs the outputs move by less than their last digits, so the model was "
                f"probed with values up to {limit:g}. Check that it has trained weights."
            )
            return wider
        before = variation
    return None


def _widened(model: PreparedModel, limit: float) -> PreparedModel | None:
    """Widen each undeclared range. One that was only read off an example is no declaration."""
    plan = model.plan
    specs = [
        replace(spec, range=(-limit, limit))
        if takes_gain(spec) or (plan.example and is_float(numpy_dtype(spec.dtype)) and spec.range)
        else spec
        for spec in plan.specs
    ]
    return None if specs == plan.specs else replace(model, plan=plan.with_specs(specs))


def _variation_and_size(model: PreparedModel) -> tuple[float, float] | None:
    """Measure the first output. None if the model fails, or returns anything but finite floats."""
    if (runs := _outputs_on_noise(model, 2)) is None:
        return None
    results = [outputs[0] for outputs in runs]
    if not all(is_float(result.dtype) and np.isfinite(result).all() for result in results):
        return None
    scale = measure_scale(results)
    return 0.0 if scale.constant else scale.variation, scale.magnitude


def with_exact_values(model: PreparedModel, sought: Collection[float]) -> PreparedModel | None:
    """Mix 0, 1 and the `sought` numbers into the float inputs, if that moves the outputs.

    A loss may need labels of 0 and 1 in a float tensor, and `x != -9999.0` needs its marker. They
    go into every probe, since a size at which the outputs are constant would not be checked.
    """
    described, numbers = model.plan.described, sorted({0.0, 1.0, *sought})
    if described.sampler:
        return None

    def sampler(drawn: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        for name, spec in described.inputs.items():
            low, high = spec.range or (-np.inf, np.inf)
            allowed, noise = [number for number in numbers if low <= number <= high], drawn[name]
            if allowed and noise.dtype.kind == "f" and not spec.padding_mask:
                is_exact = rng.random(noise.shape) < _SHARE_OF_EXACT_VALUES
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
    runs = _outputs_on_noise(model, _DRAWS) or []
    return not all(measure_scale(outputs).constant for outputs in zip(*runs, strict=True))


def _outputs_on_noise(model: PreparedModel, count: int) -> list[list[Array]] | None:
    """Run the model on its first `count` draws. Return None if it raises."""
    runs = []
    for index in range(count):
        model.snapshot.restore()
        try:
            runs.append(model.run(model.draw(model.sizes, index)))
        except Exception:
            return None
    return runs


def with_stable_ranges(model: PreparedModel, samples: Sequence[Sample]) -> PreparedModel | None:
    """Give a range to each float input that declares none, if that makes the model stable.

    A network that was trained on images between 0 and 1 can be chaotic on noise around zero: its
    own float32 and float64 runs then disagree, and no file could be compared with it. The ranges
    that are tried come from the user's real inputs, from the usual scales of images, and from the
    statistics that the model's first norm stored in training.
    """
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
    """Yield the ranges to try by the position of their input, likeliest first."""
    if real:
        yield {index: _range_of([feed[index] for feed in real]) for index in undeclared}
    image = max(undeclared, key=lambda index: np.prod(model.plan.shapes(model.sizes)[index]))
    scales: list[Range] = list(_IMAGE_SCALES)
    if fitted := _range_from_statistics(model, image):
        scales.sort(key=lambda scale: abs(scale[0] - fitted[0]) + abs(scale[1] - fitted[1]))
        scales.append(fitted)
    for scale in scales:
        yield {image: scale}
        if len(undeclared) > 1:
            yield dict.fromkeys(undeclared, scale)


def _range_of(arrays: list[Array]) -> Range:
    """Return the narrowest scale of images that the values nearly fill, or else their own ends."""
    low = min(float(array.min(initial=np.inf)) for array in arrays)
    high = max(float(array.max(initial=-np.inf)) for array in arrays)
    for start, end in _IMAGE_SCALES:
        if start <= low and high <= end and high - low > 0.6 * (end - start):
            return start, end
    return low, high


def _is_stable(model: PreparedModel) -> bool:
    results = _outputs_on_noise(model, _DRAWS) or []
    scales = [measure_scale(arrays) for arrays in zip(*results, strict=True)]
    if all(scale.constant for scale in scales):
        return False
    return all(
        _stays(expected, again, scale.variation)
        for index, outputs in enumerate(results)
        for rerun in with_other_rounding(model, model.draw(model.sizes, index))
        for expected, again, scale in zip(outputs, rerun, scales, strict=True)
    )


def _stays(expected: Array, again: Array, variation: float) -> bool:
    if expected.shape != again.shape:
        return False
    allowed = _STABLE_NOISE * variation if is_float(expected.dtype) else 0
    return bool(np.sum(distance(expected, again) <= allowed) >= _STABLE_SHARE * expected.size)


class _Reached(BaseException):
    """Ends a run at the first norm. It is no Exception, so that the model cannot catch it."""

    def __init__(self, norm: Any, values: torch.Tensor) -> None:
        self.stored_mean = norm.running_mean.double().cpu().numpy()
        self.stored_variance = norm.running_var.double().cpu().numpy()
        self.channels = values.transpose(0, 1).flatten(1).double().cpu().numpy()


def _range_from_statistics(model: PreparedModel, index: int) -> tuple[float, float] | None:
    """Estimate the range that the input at `index` had in training, if the first norm tells.

    Up to its first norm a network is usually linear. The mean that reaches the norm then follows
    the centre of the input's range, and the spread follows its width. So three short runs are
    enough to find the centre and the width that give the statistics which the norm has stored.
    """
    example = model.example_inputs()
    noise = np.asarray(np.random.default_rng(0).uniform(-1, 1, example[index].shape))

    def reached(values: Array) -> _Reached | None:
        feed = [*example[:index], values.astype(example[index].dtype), *example[index + 1 :]]
        return _run_to_first_norm(model, feed)

    zeros, ones, spread = (
        reached(np.zeros_like(noise)),
        reached(np.ones_like(noise)),
        reached(noise),
    )
    if not (zeros and ones and spread):
        return None
    offset = zeros.channels.mean(1)
    slope = ones.channels.mean(1) - offset
    with np.errstate(all="ignore"):
        centre = slope @ (zeros.stored_mean - offset) / (slope @ slope)
        radius = np.sqrt(np.median(zeros.stored_variance / spread.channels.var(1)))
    if not (np.isfinite(centre) and 0 < radius < np.inf):
        return None
    digits = 1 - int(np.floor(np.log10(radius)))
    return round(float(centre - radius), digits), round(float(centre + radius), digits)


def _run_to_first_norm(model: PreparedModel, feed: Feed) -> _Reached | None:
    def stop(norm: Any, args: Any) -> None:
        if args and norm.running_mean is not None:
            raise _Reached(norm, args[0])

    with ExitStack() as stack, suppress(Exception):
        stack.callback(model.snapshot.restore)
        for module in filter(is_norm, model.program.modules()):
            stack.enter_context(module.register_forward_pre_hook(stop))
        try:
            model.run(feed)
        except _Reached as reached:
            return reached
    return None


def can_be_resized(plan: Plan) -> bool:
    """Return whether the model takes one image, and no other input that would have to fit it."""
    if len(plan.specs) != 1 or plan.described.sampler:
        return False
    spec = plan.specs[0]
    is_image = bool(plan.converted) or "float" in spec.dtype
    return is_image and len(spec.shape) >= _IMAGE_RANK


def resized_like(noise: Feed, samples: Sequence[Feed], number: int) -> Feed:
    """Return one of the samples, chosen by `number`, at the size of the noise and with some of it.

    In noise a trained detector finds nothing, so a comparison would only see two empty lists. And
    an untrained one finds boxes that rounding alone reorders.
    """
    sample, wanted = samples[number % len(samples)][0], noise[0]
    if not sample.size:
        return noise
    positions = [
        np.arange(after) * before // max(after, 1)
        for before, after in zip(sample.shape, wanted.shape, strict=True)
    ]
    mixed: Array = (1 - _SHARE_OF_NOISE) * sample[np.ix_(*positions)] + _SHARE_OF_NOISE * wanted
    return ((mixed if is_float(wanted.dtype) else mixed.round()).astype(wanted.dtype),)

"""Probes with the values that real data has and noise lacks.

Noise never repeats an index, ties, reaches zero or leaves a selection empty, and that is where
translations are loose. A model is probed with them only if it has an operator that they matter to,
so a plain convolutional network pays nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from onnxport._support import context
from onnxport._support.arrays import is_float, numpy_dtype
from onnxport.building.inputs.draw import made_consistent, takes_gain
from onnxport.building.prepared import PreparedModel
from onnxport.probing.assumptions.analysis import Analyser
from onnxport.probing.prober import Prober
from onnxport.result import ProbeKind
from onnxport.spec import Array, Feed, Input, Sizes

_PLAIN = {
    # Moving values.
    *("view", "_unsafe_view", "reshape", "t", "transpose", "permute", "expand", "repeat", "clone"),
    *("squeeze", "unsqueeze", "slice", "select", "split", "split_with_sizes", "unbind", "cat"),
    *("stack", "flip", "roll", "detach", "alias", "copy", "as_strided", "constant_pad_nd"),
    *("pixel_shuffle", "pixel_unshuffle", "reflection_pad2d", "replication_pad2d", "contiguous"),
    "im2col",
    # Sums and products.
    *("convolution", "_convolution", "mm", "bmm", "addmm", "baddbmm", "add", "sub", "rsub", "mul"),
    *("neg", "sum", "mean", "native_batch_norm", "_native_batch_norm_legit_no_training"),
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    # Activations.
    *("relu", "leaky_relu", "_prelu_kernel", "hardtanh", "hardsigmoid", "hardswish", "sigmoid"),
    *("tanh", "silu", "gelu", "elu", "mish", "max_pool2d_with_indices", "max_pool3d_with_indices"),
}
"""Operators for which no value is special. Any that is not listed is assumed to have some."""
_CONTINUOUS = {
    *("native_layer_norm", "native_group_norm", "instance_norm", "_softmax", "_log_softmax"),
    *("_safe_softmax", "div", "sqrt", "rsqrt", "pow", "exp", "linalg_vector_norm", "var", "std"),
    "_scaled_dot_product_flash_attention_for_cpu",
}
"""Operators that mind zeros, constants and tiny values, and decide nothing."""
_TINY = 1e-5
_UNDECLARED = (-2.0, 2.0)
"""Stands in for the range of a float that declares none."""
_MAX_INPUTS_ALONE = 4
_EXTREME_GAIN = 100.0
_SHARE_OF_ZEROS = 0.3
_SHARES = (0.2, 0.5)
"""For each probe, the share of the elements that get a number that the model looks for."""


@dataclass(frozen=True)
class _Pattern:
    label: str
    values: Array


def add_special_values(prober: Prober, analyser: Analyser) -> None:
    if analyser.accepted:
        # The user vouches for real inputs, and these would take the other path.
        context.caveat("With --accept, extreme and special values such as zeros are not probed.")
    else:
        add_values_special_to(analyser.recording.value_operators, prober, prober.base)


def add_values_special_to(operators: Collection[str], prober: Prober, sizes: Sizes) -> None:
    """Add probes for the `operators` that the model applies to its inputs' values at `sizes`."""
    model = prober.model
    sensitive = set(operators) - _PLAIN
    if not sensitive:
        return
    noise = prober.at(sizes) or prober.first
    seen = {_as_bytes(probe.feed) for probe in prober if probe.kind is ProbeKind.SPECIAL}
    for label, feed in _feeds(model, noise.feed, decides=bool(sensitive - _CONTINUOUS)):
        feed = made_consistent(model.plan, feed, np.random.default_rng(model.seed))
        if (key := _as_bytes(feed)) not in seen:
            seen.add(key)
            prober.add(ProbeKind.SPECIAL, label, noise.sizes, feed)


def _as_bytes(feed: Feed) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in feed)


def _feeds(model: PreparedModel, noise: Feed, decides: bool) -> Iterator[tuple[str, Feed]]:
    """Yield each pattern in one input at a time, since zeros in another could hide its effect.

    Then in all inputs at once, as a product of two tiny values needs.
    """
    rng, names = np.random.default_rng(model.seed), model.plan.names
    patterns = [
        {pattern.label: pattern.values for pattern in _patterns(spec, array, rng, decides)}
        for spec, array in zip(model.plan.specs, noise, strict=True)
    ]
    for label in dict.fromkeys(label for own in patterns for label in own):
        having = [index for index, own in enumerate(patterns) if label in own]
        alone = [[index] for index in having] if 1 < len(having) <= _MAX_INPUTS_ALONE else []
        for chosen in (*alone, having):
            feed = tuple(
                np.asarray(patterns[index][label], array.dtype) if index in chosen else array
                for index, array in enumerate(noise)
            )
            where = " and ".join(names[index] for index in chosen)
            yield f"{label} in {where}" if len(names) > 1 else label, feed


def _patterns(
    spec: Input, noise: Array, rng: np.random.Generator, decides: bool
) -> Iterator[_Pattern]:
    if spec.padding_mask or spec.dtype == "bool":
        yield _Pattern("all true", np.ones_like(noise))
        yield _Pattern("all false", np.zeros_like(noise))
        yield from _padded(np.ones_like(noise), 0)
    elif is_float(numpy_dtype(spec.dtype)) or noise.dtype.kind == "c" or spec.pixels:
        yield from _float_patterns(spec, noise, rng, decides)
    else:
        yield from _integer_patterns(spec, noise, rng)


def _float_patterns(
    spec: Input, noise: Array, rng: np.random.Generator, decides: bool
) -> Iterator[_Pattern]:
    low, high = spec.range or _UNDECLARED
    nearest_zero = min(max(0.0, low), high)
    yield _Pattern("zeros" if not nearest_zero else "one value", np.full_like(noise, nearest_zero))
    yield _Pattern("tiny values", nearest_zero + (noise - nearest_zero) * _TINY)
    yield _Pattern("a constant", np.full_like(noise, low + 0.63 * (high - low)))
    if spec.range or decides:
        # One of these leaves a selection empty, whichever way its threshold faces.
        yield _Pattern("the lowest value", np.full_like(noise, low))
        yield _Pattern("the highest value", np.full_like(noise, high))
    if decides:
        yield _Pattern("ties", rng.choice(np.linspace(low, high, 9), noise.shape))
        yield from _padded(noise, nearest_zero)


def _integer_patterns(spec: Input, noise: Array, rng: np.random.Generator) -> Iterator[_Pattern]:
    low, high = (int(end) for end in spec.range or (noise.min(initial=0), noise.max(initial=0)))
    yield _Pattern("repeated values", rng.choice(noise.ravel()[:3], noise.shape))
    yield _Pattern("the lowest value", np.full_like(noise, low))
    yield _Pattern("the highest value", np.full_like(noise, high))
    near_ends = [min(max(n, low), high) for n in (low, low + 1, -1, 0, 1, high - 1, high)]
    yield _Pattern(
        "both ends of the range", rng.choice(np.array(near_ends, noise.dtype), noise.shape)
    )
    yield from _padded(noise, min(max(0, low), high))
    if spec.range is None and noise.dtype.kind == "i":
        yield _Pattern("negative values", np.where(rng.random(noise.shape) < 0.5, -noise, noise))


def _padded(values: Array, padding: float) -> Iterator[_Pattern]:
    """Yield padded values. A row lies along the first axis, and its positions along the second."""
    if values.ndim < 2:
        return
    empty_row, left = values.copy(), values.copy()
    empty_row[0] = padding
    left[0, : values.shape[1] // 2] = padding
    yield _Pattern("a row of padding", empty_row)
    yield _Pattern("left padding", left)


def add_extreme_values(prober: Prober, analyser: Analyser) -> None:
    """Add large values and exact zeros, which noise never has and real data often does."""
    plan, rng = prober.model.plan, np.random.default_rng(0)
    if analyser.accepted or not any(map(takes_gain, plan.specs)):
        return
    feed = prober.draw(prober.base, _EXTREME_GAIN)
    for spec, array in zip(plan.specs, feed, strict=True):
        if takes_gain(spec) and array.size >= 8 and not plan.described.sampler:
            array[rng.random(array.shape) < _SHARE_OF_ZEROS] = 0
    prober.add(ProbeKind.EXTREME, "extreme values", prober.base, feed)


def add_compared_values(prober: Prober, analyser: Analyser) -> None:
    """Add the numbers that the model looks for in its inputs, as in `ids == 103` or `x == -999`.

    Among thousands of token ids, noise hardly ever draws the one that marks a mask or a separator.
    A threshold that the example stays on one side of gets values on its other side.
    """
    if analyser.accepted:
        return
    recording = analyser.recording
    past = [
        limit + (abs(limit) or 1) * (-0.5 if True in threshold.sides else 0.5)
        for limit, threshold in recording.thresholds.items()
        if len(threshold.sides) == 1
    ]
    past += [1.5 * bound for bound in recording.far_bounds]
    label = "values that the model looks for"
    _add_mixed_in(prober, ProbeKind.VALUES, label, "iu", recording.compared_integers)
    _add_mixed_in(prober, ProbeKind.SPECIAL, label, "f", recording.compared_floats)
    _add_mixed_in(prober, ProbeKind.EXTREME, "values past the model's thresholds", "f", past)


def add_non_finite_values(prober: Prober, analyser: Analyser) -> None:
    """Add NaN and infinity, for a model that tests for them or replaces them."""
    if analyser.recording.expects_non_finite and not analyser.accepted:
        add_non_finite_values_at(prober, prober.base)


def add_non_finite_values_at(prober: Prober, sizes: Sizes) -> None:
    rng = np.random.default_rng(prober.model.seed)
    for value, share in itertools.product((np.nan, np.inf, -np.inf), (0, _SHARES[0] / 2)):
        feed = prober.draw(sizes)
        for array in (array for array in feed if array.dtype.kind == "f" and array.size):
            array[rng.random(array.shape) < share] = value
            array.flat[rng.integers(array.size)] = value
        label = f"{'some values' if share else 'one value'} of {value}"
        probe = prober.make(ProbeKind.SPECIAL, label, sizes, feed)
        # Where the model lets them through, runtimes differ on whether an infinity becomes NaN.
        outputs = list(probe.expected) if probe and not probe.is_finite else []
        if any(np.isfinite(o).all() for o in outputs) and not any(
            np.isinf(o).any() for o in outputs
        ):
            prober.keep(probe)


def _add_mixed_in(
    prober: Prober, kind: ProbeKind, label: str, dtypes: str, numbers: Collection[float]
) -> None:
    """Add probes with these numbers among the noise of each input whose kind is in `dtypes`."""
    model, rng = prober.model, np.random.default_rng(prober.model.seed)
    inputs = zip(model.plan.specs, prober.first.feed, strict=True)
    missing = [
        _missing(numbers, s, noise) if noise.dtype.kind in dtypes else [] for s, noise in inputs
    ]
    for share in _SHARES if any(missing) else ():
        feed = list(prober.draw(model.sizes))
        for index, values in enumerate(missing):
            if values:
                noise = feed[index]
                wanted = rng.choice(np.array(values, noise.dtype), noise.shape)
                feed[index] = np.where(rng.random(noise.shape) < share, wanted, noise)
        prober.add(kind, label, model.sizes, made_consistent(model.plan, tuple(feed), rng))


def _missing(numbers: Collection[float], spec: Input, noise: Array) -> list[float]:
    """Return those that the input may hold, and its noise lacks."""
    limits = np.finfo(noise.dtype) if noise.dtype.kind == "f" else np.iinfo(noise.dtype)
    low, high = spec.range or (limits.min, limits.max)
    allowed = (number for number in sorted(numbers) if float(low) <= number <= float(high))
    return [] if spec.padding_mask else [number for number in allowed if number not in noise]

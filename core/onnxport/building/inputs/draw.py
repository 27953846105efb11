"""Seeded values for the inputs, at any size."""

from __future__ import annotations

import numpy as np

from onnxport._support.dtypes import is_float, numpy_dtype
from onnxport.building.inputs.plan import Plan
from onnxport.errors import InputError, brief
from onnxport.spec import Array, Feed, Input, Sizes

_DEFAULT_INTEGERS = (0, 9)


def draw(plan: Plan, sizes: Sizes, seed: tuple[int, ...], gain: float = 1.0) -> Feed:
    """Return seeded random inputs at these sizes.

    `gain` scales the floats that have no declared range.
    """
    rng = np.random.default_rng(seed)
    independent = [
        np.asarray(random_values(spec, shape, rng, gain)).astype(numpy_dtype(spec.dtype))
        for spec, shape in zip(plan.specs, plan.shapes(sizes), strict=True)
    ]
    return made_consistent(plan, independent, rng)


def made_consistent(plan: Plan, feed: Feed, rng: np.random.Generator) -> Feed:
    """Return the inputs after the plugin's sampler, if it has one."""
    drawn = dict(zip(plan.described.inputs, feed, strict=True))
    if sampler := plan.described.sampler:
        try:
            for name, values in sampler(dict(drawn), rng).items():
                if np.shape(values) != drawn[name].shape:
                    raise ValueError(f"{name} must have the shape {drawn[name].shape}")
                drawn[name] = np.array(values, drawn[name].dtype, order="C")
        except Exception as error:
            raise InputError(f"The sampler of the inputs failed: {brief(error)}") from error
    return tuple(drawn.values())


def takes_gain(spec: Input) -> bool:
    """Return whether the input holds floats without a range, which `gain` scales."""
    return is_float(numpy_dtype(spec.dtype)) and spec.range is None and not spec.padding_mask


def random_values(
    spec: Input, shape: tuple[int, ...], rng: np.random.Generator, gain: float = 1.0
) -> Array:
    if 0 in shape:
        return np.zeros(shape)
    if spec.padding_mask:
        return _padding_mask(shape, rng)
    if spec.dtype == "bool":
        return rng.random(shape) < 0.5
    if spec.dtype.startswith("complex"):
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    if "int" in spec.dtype and not (spec.pixels and spec.range):
        low, high = spec.range or _DEFAULT_INTEGERS
        limits = np.iinfo(spec.dtype)
        if not limits.min <= low <= high <= limits.max:
            raise InputError(f"The range {low:g}..{high:g} does not fit {spec.dtype}.")
        return rng.integers(int(low), int(high), shape, endpoint=True, dtype=np.dtype(spec.dtype))
    # Pooling averages pure noise away, so every input would give nearly the same output. Mixing in
    # a coarse grid of random patches makes the outputs differ.
    share = rng.uniform(0.2, 0.8)  # of the patches
    coarse = tuple(min(size, 4) for size in shape)
    if spec.range is None:
        noise = rng.standard_normal(shape, np.float32) * (1 - share) ** 0.5
        return gain * (noise + _upsampled(rng.standard_normal(coarse), shape) * share**0.5)
    low, high = spec.range
    mixed = (
        rng.random(shape, np.float32) * (1 - share) + _upsampled(rng.random(coarse), shape) * share
    )
    # The mix rarely comes near 0 or 1. Widening and clipping it reaches both ends of the range.
    return np.clip(low + (high - low) * (1.2 * mixed - 0.1), low, high)


def _upsampled(coarse: Array, shape: tuple[int, ...]) -> Array:
    """Upsample to `shape` by nearest neighbour, along every axis."""
    coarse = np.asarray(coarse, np.float32)
    for axis, size in enumerate(shape):
        coarse = coarse.take(np.arange(size) * coarse.shape[axis] // size, axis)
    return coarse


def _padding_mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
    if lengths.size > 1:
        # As in a real batch, which is padded to its longest row.
        lengths.flat[rng.integers(lengths.size)] = shape[-1]
    return np.arange(shape[-1]) < lengths

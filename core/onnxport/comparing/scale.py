"""How far the input moves each output, which is what an error is measured against."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxport._support.dtypes import epsilon
from onnxport.spec import Array

_SLICE_SLACK = 20
"""A slice is held to its own movement only if that is this much below the whole output's."""


@dataclass(frozen=True)
class Scale:
    movement: float
    magnitude: float
    constant: bool = False
    variable_length: bool = False
    slices: dict[int, Array] = field(default_factory=dict)
    """The movement at each index of an axis. Scores beside pixel coordinates need their own."""

    def of(self, expected: Array) -> tuple[float, Array | float]:
        """The movement to expect of a result like this: overall, and for each element."""
        size = magnitude(expected)
        ratio = size / self.magnitude if size and self.magnitude else 1.0
        overall = (self.movement or size) * ratio
        each: Array | float = overall
        for axis, moved in self.slices.items():
            if axis < expected.ndim and expected.shape[axis] == len(moved):
                shape = [-1 if index == axis else 1 for index in range(expected.ndim)]
                each = np.minimum(each, _SLICE_SLACK * ratio * moved.reshape(shape))
        return overall, each


def measure(results: Sequence[Array]) -> Scale:
    """`results` are one output's values on different inputs of the same size."""
    first, size = results[0], max(map(magnitude, results))
    if any(result.shape != first.shape for result in results):
        return Scale(size, size, variable_length=True)
    moved = np.zeros(first.shape, np.float32)
    for result in results[1:]:
        moved = np.maximum(moved, distance(first, result))
    constant = not (moved > 8 * epsilon(first.dtype) * finite(first)).any()
    moved = np.where(np.isfinite(moved), moved, 0)
    if constant or not moved.any():
        return Scale(size, size, constant)
    slices = {
        axis: moved.max(tuple(other for other in range(moved.ndim) if other != axis))
        for axis in range(moved.ndim)
        if moved.shape[axis] > 1 and moved.ndim > 1
    }
    return Scale(float(moved.max()), size, slices=slices)


def finite(array: Array) -> Array:
    """Absolute values, with zero for NaN and infinity."""
    sizes = np.asarray(np.abs(_numeric(array)))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.nan_to_num(sizes, nan=0, posinf=0)


def magnitude(array: Array) -> float:
    return float(finite(array).max(initial=0))


def distance(expected: Array, actual: Array) -> Array:
    """Zero where both hold the same, be it NaN or infinity, and infinite where only one does."""
    left, right = _numeric(expected), _numeric(actual)
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(left - right))
    if not epsilon(expected.dtype):
        return np.maximum(gap, expected != actual)  # float64 cannot tell large integers apart
    if not np.isfinite(gap).all():
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def _numeric(array: Array) -> Array:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)

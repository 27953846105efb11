"""Measures how much an output varies across inputs, which is what errors are compared with.

An output's magnitude would be the wrong yardstick. A probability that stays within 1e-6 of 0.5 has
a magnitude of 0.5, so a file that returned the constant 0.5 would pass. Its variation is 1e-6.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxport._support.arrays import epsilon
from onnxport.spec import Array

_SLICE_SLACK = 20
"""A slice gets its own limit only if it varies this many times less than the whole output."""
_CONSTANT_ULPS = 8
"""An element that varies by no more than this many units in the last place counts as constant."""


@dataclass(frozen=True)
class Scale:
    """How much one output varies across inputs."""

    variation: float
    """The largest change of any element from one input to another."""
    magnitude: float
    """The largest absolute value on those inputs."""
    constant: bool = False
    variable_length: bool = False
    """The output's shape depends on the values of the input, as a list of detections does."""
    slices: dict[int, Array] = field(default_factory=dict)
    """For each axis, the variation at each of its indices. Scores that stand in one tensor with
    pixel coordinates vary far less than those, and would otherwise hardly be checked."""

    def variation_for(
        self, expected: Array, may_shrink: bool = True
    ) -> tuple[float, Array | float]:
        """Return the variation that applies to this result: as a whole, and for each element.

        It grows with the result's magnitude, since a sum over a longer axis has larger errors too.
        """
        size = magnitude(expected)
        ratio = size / self.magnitude if size and self.magnitude else 1.0
        ratio = ratio if may_shrink else max(ratio, 1.0)
        overall = (self.variation or size) * ratio
        per_element: Array | float = overall
        for axis, variations in self.slices.items():
            if axis < expected.ndim and expected.shape[axis] == len(variations):
                shape = [-1 if index == axis else 1 for index in range(expected.ndim)]
                with np.errstate(over="ignore"):  # A replaced infinity is the largest float.
                    own = _SLICE_SLACK * ratio * variations.reshape(shape)
                per_element = np.minimum(per_element, own)
        return overall, per_element


def measure_scale(results: Sequence[Array]) -> Scale:
    """Measure one output's scale from its values on different inputs of the same size."""
    first, size = results[0], max(map(magnitude, results))
    change = np.zeros(first.shape, np.float32)
    for result in results[1:]:
        if result.shape != first.shape:
            return Scale(size, size, variable_length=True)
        change = np.maximum(change, distance(first, result))
    constant = not (change > _CONSTANT_ULPS * epsilon(first.dtype) * finite_abs(first)).any()
    change = np.where(np.isfinite(change), change, 0)
    if constant or not change.any():
        return Scale(size, size, constant)
    slices = {
        axis: change.max(tuple(other for other in range(change.ndim) if other != axis))
        for axis in range(change.ndim)
        if change.shape[axis] > 1 and change.ndim > 1
    }
    return Scale(float(change.max()), size, slices=slices)


def finite_abs(array: Array) -> Array:
    """Return absolute values, with zero in place of NaN and infinity."""
    sizes = np.asarray(np.abs(_as_float(array)))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.nan_to_num(sizes, nan=0, posinf=0)


def magnitude(array: Array) -> float:
    """Return the largest finite absolute value."""
    values = _as_float(array)
    # The two extremes need no copy of a large output. Each is NaN if any value is.
    largest = float(np.maximum(values.max(initial=0), abs(values.min(initial=0))))
    return largest if np.isfinite(largest) else float(finite_abs(values).max(initial=0))


def distance(expected: Array, actual: Array) -> Array:
    """Return the absolute difference of each element.

    It is zero where both hold the same NaN or infinity, and infinite where only one does.
    """
    left, right = _as_float(expected), _as_float(actual)
    with np.errstate(all="ignore"):
        gap = np.asarray(left - right)
        np.abs(gap, out=gap)
    if not epsilon(expected.dtype):
        # float64 cannot tell large integers apart.
        return np.maximum(gap, expected != actual)
    if not np.isfinite(gap.max(initial=0)):
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def _as_float(array: Array) -> Array:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)

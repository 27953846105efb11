"""Reads a grid of [rows, channels, ...] at other positions. Past its edge, the edge repeats."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .data import Array, require_room
from .extras import library

_NO_SHEAR = 1e-6
"""In voxels across the whole grid."""


def resized_grid(values: Array, size: Sequence[int], filter: str, corners: bool = False) -> Array:
    """`corners` aligns the centres of the first and last cells, and not their outer edges."""
    require_room((*values.shape[:2], *size))
    for axis, new in enumerate(size, 2):
        old, cells = values.shape[axis], np.arange(new, dtype=np.float32)
        if old == new:
            continue
        # Nearest and linear positions are in float32, as torch has them.
        ratio = np.float32(old) / np.float32(new)
        if filter == "area":
            values = _averaged(values, axis, new)
        elif filter == "linear":
            spread = np.float32(old - 1) / np.float32(max(new - 1, 1))
            values = read_linear(
                values, axis, cells * spread if corners else (cells + 0.5) * ratio - 0.5
            )
        else:
            positions = (cells + 0.5) * ratio if filter == "nearest_centre" else cells * ratio
            values = values.take(positions.astype(int).clip(0, old - 1), axis)
    return values


def transformed_grid(
    values: Array,
    matrix: Array,
    size: Sequence[int],
    filter: str,
    tie_shift: float | Sequence[float] = 0.0,
) -> Array:
    """`matrix` is affine, from the indices of the new grid to those of the old."""
    require_room((*values.shape[:2], *size))
    linear, offset = matrix[:-1, :-1], matrix[:-1, -1] + (filter == "nearest") * np.array(tie_shift)
    if np.abs(linear - np.diag(np.diag(linear))).max() * max(size) > _NO_SHEAR:
        transform, order = library("scipy.ndimage").affine_transform, int(filter == "linear")
        planes = [
            transform(
                plane.astype(np.float32), linear, offset, tuple(size), order=order, mode="nearest"
            )
            for plane in values.reshape(-1, *values.shape[2:])
        ]
        return np.stack(planes).reshape(*values.shape[:2], *size)
    # One axis at a time is far less work, and least if those that shrink come first.
    for index in np.argsort(np.divide(size, values.shape[2:])):
        positions = np.arange(size[index]) * linear[index, index] + offset[index]
        if filter == "linear":
            values = read_linear(values, index + 2, positions)
        else:
            cells = np.rint(positions).astype(int).clip(0, values.shape[index + 2] - 1)
            values = values.take(cells, index + 2)
    return values


def read_linear(values: Array, axis: int, positions: Array) -> Array:
    """Read one axis at these positions, between its cells."""
    last = values.shape[axis] - 1
    positions = positions.clip(0, last)
    below = positions.astype(int)
    share = _along((positions - below).astype(np.float32), axis, values.ndim)
    result = values.take(below, axis).astype(np.float32, copy=False)
    if share.any():
        step = values.take(np.minimum(below + 1, last), axis).astype(np.float32, copy=False)
        step -= result
        step *= share
        result += step
    return result


def _averaged(values: Array, axis: int, new: int) -> Array:
    """Each new cell is the mean of all the old ones that it touches."""
    old, cells = values.shape[axis], np.arange(new)
    starts, ends = cells * old // new, -(-(cells + 1) * old // new)
    total = np.zeros((*values.shape[:axis], new, *values.shape[axis + 1 :]), np.float32)
    for offset in range((ends - starts).max()):
        is_inside = _along(starts + offset < ends, axis, values.ndim)
        total += values.take(np.minimum(starts + offset, old - 1), axis) * is_inside
    return total / _along((ends - starts).astype(np.float32), axis, values.ndim)


def _along(numbers: Array, axis: int, rank: int) -> Array:
    return numbers.reshape(-1, *[1] * (rank - 1 - axis))

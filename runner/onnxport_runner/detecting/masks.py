"""The mask of one detection. Only the part around its box is ever computed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..data import Array, Data
from ..interpolation import read_linear


@dataclass(frozen=True)
class Patch:
    """The part of a mask outside which it is empty, in the pixels of the network's input."""

    values: Array
    top: int
    left: int


def from_prototypes(prototypes: Array, weights: Array, box: Array, size: tuple[int, int]) -> Patch:
    """Return where the weighted sum of the prototypes is positive, inside the box.

    The sum is enlarged to `size`, which is the width and the height of the network's input.
    """
    corners = np.ceil(np.nan_to_num(box)).clip(0, (*size, *size))
    left, top, right, bottom = corners.astype(int).tolist()
    if left >= right or top >= bottom:
        return Patch(np.zeros((0, 0), bool), 0, 0)
    rows, at_rows = _cells(top, bottom, prototypes.shape[1], size[1])
    columns, at_columns = _cells(left, right, prototypes.shape[2], size[0])
    summed = np.tensordot(weights, prototypes[:, rows, columns], 1)
    return Patch(read_linear(read_linear(summed, 1, at_columns), 0, at_rows) > 0, top, left)


def from_probabilities(plane: Array) -> Patch:
    is_set = plane.reshape(plane.shape[-2:]) > 0.5
    rows, columns = np.flatnonzero(is_set.any(1)), np.flatnonzero(is_set.any(0))
    if not rows.size:
        return Patch(np.zeros((0, 0), bool), 0, 0)
    inside = is_set[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return Patch(inside, int(rows[0]), int(columns[0]))


def in_the_image(patch: Patch, data: Data) -> Array:
    """Return the whole mask in the pixels of the decoded image, by linear interpolation."""
    # The system gives memory only to the pages that are written, so small masks stay small.
    whole = np.zeros(data.original_size[::-1], bool)
    values, places = np.pad(patch.values, 1), []
    for axis, start in enumerate((patch.top, patch.left)):
        length, scale, offset = whole.shape[axis], data.scale[1 - axis], data.offset[1 - axis]
        centres = (np.arange(length, dtype=np.float32) + 0.5) * np.float32(scale) - 0.5
        positions = centres.clip(0, round(length * scale) - 1) + np.float32(offset - start + 1)
        first, last = np.searchsorted(positions, [0, values.shape[axis] - 1])
        places.append(slice(first, last))
        values = read_linear(values, axis, positions[first:last])
    whole[tuple(places)] = values > 0.5 + np.mean(data.tie_shift, dtype=np.float32)
    return whole


def _cells(start: int, end: int, coarse: int, fine: int) -> tuple[slice, Array]:
    """Return the coarse cells under these fine ones, and the position of each fine one in them."""
    centres = (np.arange(start, end, dtype=np.float32) + 0.5) * np.float32(coarse / fine) - 0.5
    positions = centres.clip(0, coarse - 1)
    first = int(positions[0])
    return slice(first, int(positions[-1]) + 2), positions - first

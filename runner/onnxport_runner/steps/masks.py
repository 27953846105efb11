"""Turns scores of [rows, channels, ...] into labels, and edits those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ..data import Array, Data, require_room
from ..errors import BadFile
from ..extras import library
from ..step import Count, Index, Side, Step


@dataclass(frozen=True, kw_only=True)
class Argmax(Step):
    """Replaces the channels by the index of the highest."""

    kind: ClassVar[str] = "argmax"

    def apply(self, data: Data) -> None:
        # NumPy's own argmax would first copy the whole volume with its channels last.
        best = data.values[:, :1].copy()
        labels = np.zeros(best.shape, np.min_scalar_type(data.values.shape[1]))
        for index in range(1, data.values.shape[1]):
            scores = data.values[:, index : index + 1]
            labels[scores > best] = index
            np.maximum(best, scores, out=best)
        _require_numbers(best)
        data.values = labels


@dataclass(frozen=True, kw_only=True)
class Threshold(Step):
    """Gives 1 where a value reaches the threshold, and 0 elsewhere."""

    kind: ClassVar[str] = "threshold"

    value: float = 0.5

    def apply(self, data: Data) -> None:
        _require_numbers(data.values)
        data.values = (data.values >= self.value).astype(np.uint8)


@dataclass(frozen=True, kw_only=True)
class OneHot(Step):
    """Replaces labels by a channel of 0 and 1 for each class."""

    kind: ClassVar[str] = "one_hot"

    classes: Side

    def apply(self, data: Data) -> None:
        data.values = one_hot(data.values, self.classes)


def one_hot(labels: Array, classes: int) -> Array:
    require_room((classes, labels.size))
    each = np.arange(classes).reshape(-1, *[1] * (labels.ndim - 2))
    return (labels.astype(int) == each).astype(np.uint8)


@dataclass(frozen=True, kw_only=True)
class LookUp(Step):
    """Replaces each combination of channels of 0 and 1 by its entry in a table."""

    kind: ClassVar[str] = "look_up"

    table: list[list[float]]
    """A row for each new channel. Old channel `c` adds 2**c to the column."""

    def apply(self, data: Data) -> None:
        table, channels = np.array(self.table, np.float32), data.values.shape[1]
        if table.shape[1] != 2**channels:
            raise BadFile(f"its table does not fit {channels} channels")
        require_room((len(table), data.values[:, 0].size))
        columns = sum((data.values[:, c] != 0).astype(np.int32) << c for c in range(channels))
        data.values = np.moveaxis(table[:, columns], 0, 1)


@dataclass(frozen=True, kw_only=True)
class KeepLargest(Step):
    """Keeps the largest connected parts of each label."""

    kind: ClassVar[str] = "keep_largest"

    labels: list[Index] | None = None
    """With several channels, their indices. None means all but 0."""
    parts: Count = 1
    connectivity: Literal[1, 2, 3] = 3
    """Along how many axes at once a neighbour may be one step away."""

    def apply(self, data: Data) -> None:
        values = data.values[0].copy()
        has_channels = len(values) > 1
        present = range(len(values)) if has_channels else np.unique(values).tolist()
        for label in self.labels if self.labels is not None else filter(None, present):
            plane = values[label if has_channels else 0]
            plane[self._smaller_parts(plane > 0 if has_channels else plane == label)] = 0
        data.values = values[None]

    def _smaller_parts(self, mask: Array) -> Array:
        ndimage = library("scipy.ndimage")
        neighbours = ndimage.generate_binary_structure(mask.ndim, self.connectivity)
        numbered, _ = ndimage.label(mask, neighbours)
        sizes = np.bincount(numbered.ravel())
        sizes[0] = 0
        return mask & ~np.isin(numbered, np.argsort(sizes, kind="stable")[-self.parts :])


def _require_numbers(scores: Array) -> None:
    """NaN would become background, and one in a scan can spread to all of it."""
    if np.isnan(scores).any():
        raise BadFile("the scores hold NaN, perhaps because the file does")

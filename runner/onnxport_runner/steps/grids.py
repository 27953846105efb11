"""The geometry of grids, which are [1, channels, x, y, z], and the way back to the original."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import numpy as np

from ..data import Array, Data, require_room
from ..errors import BadFile
from ..extras import library
from ..interpolation import resized_grid, transformed_grid
from ..settings import Between
from ..step import Side, SideOrNone, Step
from .images import placed

_SAME = 1e-3
"""Spacings and affines that differ by less than this count as equal."""


@dataclass(frozen=True, kw_only=True)
class Orient(Step):
    """Swaps and reverses the axes so that they point in these directions."""

    kind: ClassVar[str] = "orient"
    keeps_size: ClassVar[bool] = True

    directions: str = "RAS"

    def __post_init__(self) -> None:
        pairs = [sum(code in pair for code in self.directions) for pair in ("LR", "AP", "SI")]
        if max(pairs) > 1 or sum(pairs) != len(self.directions) or sum(pairs) < 2:
            raise ValueError(f"has directions {self.directions[:20]!a}, and takes some like RAS")

    def apply(self, data: Data) -> None:
        tools, affine = library("nibabel.orientations"), _affine(data)
        found = tools.io_orientation(affine)
        wanted = tools.axcodes2ornt(self.directions[: len(found)])
        there, back = tools.ornt_transform(found, wanted), tools.ornt_transform(wanted, found)
        data.affine = affine @ tools.inv_ornt_aff(there, data.values.shape[2:])
        data.values = _turned(data.values, there)
        data.undo.append(lambda later, filter: _turned(later.values, back))


def _turned(values: Array, moves: Array) -> Array:
    """`moves` has a row for each spatial axis: where it goes, and -1 if it is reversed."""
    values = np.flip(values, tuple(np.flatnonzero(moves[:, 1] < 0) + 2))
    return values.transpose(0, 1, *(np.argsort(moves[:, 0]) + 2))


@dataclass(frozen=True, kw_only=True)
class Resample(Step):
    """Resamples to a spacing in millimetres, linearly."""

    kind: ClassVar[str] = "resample"

    spacing: list[Annotated[float, Between(1e-4, 1e4)] | None]
    """None keeps the spacing of that axis."""

    def apply(self, data: Data) -> None:
        old, old_size = _affine(data), data.values.shape[2:]
        new, size = self._grid(old, old_size)
        if size == old_size and np.allclose(
            np.linalg.solve(old, new), np.eye(len(old)), atol=_SAME
        ):
            return
        data.values = transformed_grid(data.values, np.linalg.solve(old, new), size, "linear")
        data.affine, back = new, np.linalg.solve(new, old)
        data.undo.append(
            lambda later, filter: transformed_grid(
                later.values, back, old_size, filter or "linear", later.tie_shift
            )
        )

    def _grid(self, old: Array, old_size: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
        """The affine and the size of an unsheared grid that covers the old one's centres."""
        axes = old[:-1, :-1]
        spacing = [
            own if wanted is None or abs(own - wanted) <= _SAME else wanted
            for own, wanted in zip(np.linalg.norm(axes, axis=0), self.spacing, strict=True)
        ]
        rotation = axes @ np.linalg.inv(np.linalg.cholesky(axes.T @ axes).T)
        new = np.eye(len(old))
        new[:-1, :-1] = rotation @ np.diag(spacing)

        corners = np.array(list(itertools.product(*((0, n - 1) for n in old_size), [1])), float).T
        moved = (np.linalg.solve(new, old) @ corners)[:-1]
        size = np.round(np.ptp(moved, axis=1) + 1)
        require_room(size)
        is_lowest = np.isclose(moved, moved.min(1, keepdims=True), rtol=0, atol=1e-8).all(0)
        if is_lowest.any():
            new[:-1, -1] = (old @ corners)[:-1, is_lowest.argmax()]
        else:
            centre = axes @ np.divide(old_size, 2) + old[:-1, -1]
            new[:-1, -1] = centre - new[:-1, :-1] @ (size / 2)
        return new, tuple(size.astype(int).tolist())


@dataclass(frozen=True, kw_only=True)
class ResizeGrid(Step):
    """Resizes the grid, without smoothing."""

    kind: ClassVar[str] = "resize_grid"

    size: list[SideOrNone]
    filter: Literal["linear", "area", "nearest", "nearest_centre"] = "linear"
    align_corners: bool = False

    def apply(self, data: Data) -> None:
        old_size = data.values.shape[2:]
        size = [new or old for new, old in zip(self.size, old_size, strict=True)]
        data.values = resized_grid(data.values, size, self.filter, self.align_corners)
        if data.affine is not None:
            data.affine = data.affine @ np.diag([*np.divide(old_size, size), 1])
        data.undo.append(
            lambda later, filter: resized_grid(
                later.values, old_size, filter or self.filter, self.align_corners
            )
        )


@dataclass(frozen=True, kw_only=True)
class CropForeground(Step):
    """Cuts out the box around all values above zero."""

    kind: ClassVar[str] = "crop_foreground"

    margin: SideOrNone = 0
    stay_inside: bool = False
    multiple: list[Side] = field(default_factory=lambda: [1])

    def apply(self, data: Data) -> None:
        old_size = data.values.shape[2:]
        is_filled = np.asarray((data.values > 0).any((0, 1)))
        if not is_filled.any():
            raise BadFile("it has no foreground")
        corner, size = [], []
        for axis, multiple in enumerate(np.broadcast_to(self.multiple, len(old_size))):
            others = tuple(other for other in range(len(old_size)) if other != axis)
            filled = np.flatnonzero(is_filled.any(others))
            start, end = filled[0] - self.margin, filled[-1] + 1 + self.margin
            if self.stay_inside:
                start, end = max(start, 0), min(end, old_size[axis])
            extra = (start - end) % multiple
            corner.append(int(start - extra // 2))
            size.append(int(end - start + extra))
        require_room((*data.values.shape[:2], *size))
        data.values = placed(data.values, tuple(-start for start in corner), tuple(size))
        data.undo.append(lambda later, filter: placed(later.values, tuple(corner), old_size))


@dataclass(frozen=True, kw_only=True)
class Restore(Step):
    """Takes the result back to the grid of the original file."""

    kind: ClassVar[str] = "restore"

    filter: Literal["same", "nearest"] = "same"

    def apply(self, data: Data) -> None:
        for undo in reversed(data.undo):
            data.values = undo(data, None if self.filter == "same" else self.filter)


def _affine(data: Data) -> Array:
    if data.affine is None:
        raise BadFile("an array has no spacing or orientation. Give a path or a nibabel image")
    return data.affine

"""The geometry of images, which are [rows, height, width, channels]."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import ClassVar, Literal

import numpy as np

from ..data import Array, Data, require_room
from ..errors import BadFile
from ..extras import library
from ..interpolation import resized_grid
from ..step import Side, SideOrNone, Step

_OPENCV_FILTERS = {
    "nearest": "INTER_NEAREST",
    "bilinear": "INTER_LINEAR",
    "bicubic": "INTER_CUBIC",
    "area": "INTER_AREA",
    "lanczos": "INTER_LANCZOS4",
}


@dataclass(frozen=True, kw_only=True)
class Resizing(Step):
    library: Literal["pillow", "opencv"] = "pillow"
    filter: Literal["nearest", "bilinear", "bicubic", "area", "lanczos"] = "bilinear"

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        raise NotImplementedError

    def apply(self, data: Data) -> None:
        count, old_height, old_width, channels = data.values.shape
        height, width = (max(side, 1) for side in self.size_for(old_height, old_width))
        require_room((count, height, width, channels))
        resized = np.empty((count, height, width, channels), data.values.dtype)
        for row, image in enumerate(data.values):
            resized[row] = self._resized(image, (width, height)).reshape(resized.shape[1:])
        across, down = width / old_width, height / old_height
        data.values, data.input_size = resized, (width, height)
        data.scale = (data.scale[0] * across, data.scale[1] * down)
        data.offset = (data.offset[0] * across, data.offset[1] * down)
        data.undo.append(
            lambda later, filter: resized_grid(
                later.values, (old_height, old_width), filter or "linear"
            )
        )

    def _resized(self, image: Array, size: tuple[int, int]) -> Array:
        image = image[..., 0] if image.shape[2] == 1 else image
        if self.library == "opencv":
            cv2 = library("cv2")
            return cv2.resize(image, size, interpolation=getattr(cv2, _OPENCV_FILTERS[self.filter]))
        pillow = library("PIL.Image")
        method = pillow.Resampling["BOX" if self.filter == "area" else self.filter.upper()]
        return np.asarray(pillow.fromarray(image).resize(size, method))


@dataclass(frozen=True, kw_only=True)
class Resize(Resizing):
    """Resizes each image."""

    kind: ClassVar[str] = "resize"

    height: Side
    width: Side
    fit: Literal["stretch", "cover", "inside", "inside_either_way"] = "stretch"
    rounding: Literal["down", "half_up", "half_even"] = "half_up"

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        box = (self.height, self.width)
        if self.fit == "stretch":
            return box
        if self.fit == "inside_either_way" and (height > width) != (self.height > self.width):
            box = (self.width, self.height)
        choose = max if self.fit == "cover" else min
        ratio = choose(Fraction(box[0], height), Fraction(box[1], width))
        return self._rounded(height, ratio), self._rounded(width, ratio)

    def _rounded(self, side: int, ratio: Fraction) -> int:
        if self.rounding == "down":
            return math.floor(side * ratio)
        # The frameworks that round to the nearest do so in floats, which decides the exact halves.
        scaled = side * float(ratio)
        return int(scaled + 0.5) if self.rounding == "half_up" else round(scaled)


@dataclass(frozen=True, kw_only=True)
class ResizeToHeight(Resizing):
    """Resizes a line of text to a height, with a width that follows its aspect."""

    kind: ClassVar[str] = "resize_to_height"

    height: Side
    min_width: SideOrNone = 0
    max_width: SideOrNone = 0
    multiple: Side = 1

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        wanted = max(math.ceil(self.height / height * width), self.min_width)
        wanted = min(wanted, self.max_width or wanted)
        return self.height, round(wanted / self.multiple) * self.multiple


@dataclass(frozen=True, kw_only=True)
class Crop(Step):
    """Cuts the centre out of each image, or three or ten views."""

    kind: ClassVar[str] = "crop"

    height: Side
    width: Side
    views: Literal[1, 3, 10] = 1
    rounding: Literal["down", "half_even"] = "down"
    """Of the centre's offset."""
    odd_padding: Literal["after", "before"] = "after"
    """Where the odd row or column of zeros goes, for an image that is too small."""

    def apply(self, data: Data) -> None:
        images = data.values
        require_room((self.views, len(images), self.height, self.width, images.shape[3]))
        lacks = [max(self.height - images.shape[1], 0), max(self.width - images.shape[2], 0)]
        before = [(lack + (self.odd_padding == "before")) // 2 for lack in lacks]
        if any(lacks):
            borders = [(first, lack - first) for first, lack in zip(before, lacks, strict=True)]
            images = np.pad(images, [(0, 0), *borders, (0, 0)])
        corners = self._corners(images.shape[1] - self.height, images.shape[2] - self.width)
        views = []
        for top, left in corners:
            view = images[:, top : top + self.height, left : left + self.width]
            views += [view, view[:, :, ::-1]] if self.views == 10 else [view]

        top, left = corners[0][0] - before[0], corners[0][1] - before[1]
        size = data.values.shape[1:3]
        data.undo.append(lambda later, filter: placed(later.values, (top, left), size))
        data.values, data.input_size = np.concatenate(views), (self.width, self.height)
        data.offset = (data.offset[0] - left, data.offset[1] - top)

    def _corners(self, spare_rows: int, spare_columns: int) -> list[tuple[int, int]]:
        if self.views == 10:
            y, x = spare_rows // 4, spare_columns // 4
            return [(0, 0), (0, 4 * x), (4 * y, 0), (4 * y, 4 * x), (2 * y, 2 * x)]
        y, x = spare_rows // 2, spare_columns // 2
        if self.views == 3:
            if spare_rows and spare_columns:
                raise BadFile("three views need an image whose short side is the crop's")
            return [(0, 0), (2 * y, 2 * x), (y, x)]
        if self.rounding == "half_even":
            return [(round(spare_rows / 2), round(spare_columns / 2))]
        return [(y, x)]


@dataclass(frozen=True, kw_only=True)
class CropShare(Step):
    """Cuts the centre out of each image, with sides that are shares of its short side."""

    kind: ClassVar[str] = "crop_share"

    height: float
    width: float

    def apply(self, data: Data) -> None:
        short = min(data.values.shape[1:3])
        height, width = (max(int(share * short), 1) for share in (self.height, self.width))
        Crop(height=height, width=width, odd_padding="before").apply(data)


@dataclass(frozen=True, kw_only=True)
class Pad(Step):
    """Fills each image up to a size, at its right and bottom or on all sides."""

    kind: ClassVar[str] = "pad"
    keeps_size: ClassVar[bool] = True

    height: SideOrNone = 0
    width: SideOrNone = 0
    multiple: Side = 1
    value: list[float] = field(default_factory=lambda: [0.0])
    centred: bool = False
    """With a `resize` that fits inside, this makes YOLO's letterbox."""

    def apply(self, data: Data) -> None:
        count, old_height, old_width, channels = data.values.shape
        height, width = (
            math.ceil(max(sides) / self.multiple) * self.multiple
            for sides in ((old_height, self.height), (old_width, self.width))
        )
        require_room((count, height, width, channels))
        is_byte = all(value in range(256) for value in self.value)
        padded = np.empty((count, height, width, channels), data.values.dtype if is_byte else "f4")
        top, left = (
            ((height - old_height) // 2, (width - old_width) // 2) if self.centred else (0, 0)
        )
        rows, columns = slice(top, top + old_height), slice(left, left + old_width)
        padded[:, rows, columns] = data.values
        padded[:, : rows.start] = padded[:, rows.stop :] = self.value
        padded[:, :, : columns.start] = padded[:, :, columns.stop :] = self.value
        data.values, data.input_size = padded, (width, height)
        data.offset = (data.offset[0] + left, data.offset[1] + top)
        data.padded_columns += width - columns.stop
        data.undo.append(lambda later, filter: later.values[..., rows, columns])


@dataclass(frozen=True, kw_only=True)
class Mirror(Step):
    """Adds a copy of each image with left and right swapped."""

    kind: ClassVar[str] = "mirror"
    keeps_size: ClassVar[bool] = True

    def apply(self, data: Data) -> None:
        require_room((2, *data.values.shape))
        data.values = np.concatenate([data.values, data.values[:, :, ::-1]])


def placed(result: Array, corner: tuple[int, ...], size: tuple[int, ...]) -> Array:
    """A result of [rows, channels, ...] in a grid of zeros, with what sticks out cut off."""
    inside, outside = [slice(None)] * 2, [slice(None)] * 2
    for start, length, room in zip(corner, result.shape[2:], size, strict=True):
        low, high = max(start, 0), min(start + length, room)
        inside.append(slice(low - start, high - start))
        outside.append(slice(low, high))
    whole = np.zeros((*result.shape[:2], *size), result.dtype)
    whole[tuple(outside)] = result[tuple(inside)]
    return whole

"""Reads an image as [1, height, width, channels] of bytes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ..data import Array, Data
from ..errors import BadFile
from ..extras import library
from ..picture import Alpha, Depth, NoImage, Picture, is_path, is_plain, is_rgb_array
from ..step import Decoder

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".ppm", ".pgm", ".gif"),
)


@dataclass(frozen=True, kw_only=True)
class DecodeImage(Decoder):
    """Decodes an image."""

    kind: ClassVar[str] = "decode_image"
    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES

    library: Literal["pillow", "opencv"] = "pillow"
    color: Literal["rgb", "grey"] = "rgb"
    upright: bool = True
    """Whether to turn it as its EXIF tag says."""
    alpha: Alpha = "drop"
    depth: Depth = "scale"
    """How more than 8 bits become 8."""
    pages: Literal["first", "refuse"] = "first"
    """What to do with a file of several pages or frames."""

    def __post_init__(self) -> None:
        if self.library == "opencv" and (self.alpha, self.depth) != ("drop", "scale"):
            raise ValueError("has an alpha or a depth that only the library pillow takes")

    def apply(self, data: Data) -> None:
        if self.color == "rgb" and is_rgb_array(data.source):
            # The caller may fill the same array with its next frame, while this one waits.
            image = np.array(data.source, order="C")
        elif self.library == "pillow":
            image = self._with_pillow(data, "RGB" if self.color == "rgb" else "L")
        else:
            image = self._with_opencv(data)
        data.values = image.reshape(1, *image.shape[:2], -1)
        data.input_size = data.original_size = (image.shape[1], image.shape[0])

    def _with_pillow(self, data: Data, mode: str) -> Array:
        picture = Picture.open(data, data.source, 3 if self.color == "rgb" else 1, self.upright)
        # The caller of a Pillow image has chosen its page.
        if self.pages == "refuse" and picture.pages > 1 and is_path(data.source):
            raise BadFile(
                f"it has {picture.pages} pages or frames, and the model takes one. Save each as a "
                "file of its own"
            )
        picture.note_pages(data.notes)
        return picture.converted(mode, self.alpha, self.depth, data.notes)

    def _with_opencv(self, data: Data) -> Array:
        cv2, is_grey = library("cv2"), self.color == "grey"
        if not is_path(data.source):
            rgb = self._with_pillow(data, "RGB")
            return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) if is_grey else rgb
        # OpenCV does not tell what it leaves out of a file. Pillow does, for the formats it knows.
        with suppress(NoImage):
            if not is_plain(data, 1 if is_grey else 3):
                self._with_pillow(data, "RGB")
        flags = cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR
        flags |= 0 if self.upright else cv2.IMREAD_IGNORE_ORIENTATION
        content = np.fromfile(data.source, np.uint8)
        image = cv2.imdecode(content, flags) if content.size else None
        if image is None:
            raise BadFile("it is no image, or is damaged")
        return image if is_grey else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)

"""Reads an image as [1, height, width, channels] of bytes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..data import Array, Data
from ..errors import BadFile
from ..extras import library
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

    def apply(self, data: Data) -> None:
        source = data.source
        if self.upright and hasattr(source, "getexif"):
            source = library("PIL.ImageOps").exif_transpose(source)
        decode = self._with_pillow if self.library == "pillow" else self._with_opencv
        image = decode(source)
        data.values = image.reshape(1, *image.shape[:2], -1)
        data.width, data.original_size = image.shape[1], (image.shape[1], image.shape[0])

    def _with_pillow(self, source: Any) -> Array:
        if is_path(source):
            image = open_image(source, self.upright)
        else:
            image = library("PIL.Image").fromarray(as_pixels(source))
        return np.asarray(with_8_bits(image).convert("RGB" if self.color == "rgb" else "L"))

    def _with_opencv(self, source: Any) -> Array:
        cv2, is_grey = library("cv2"), self.color == "grey"
        if not is_path(source):
            pixels = as_pixels(source)
            rgb = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels[..., :3]
            return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) if is_grey else rgb
        flags = cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR
        flags |= 0 if self.upright else cv2.IMREAD_IGNORE_ORIENTATION
        content = np.fromfile(source, np.uint8)
        image = cv2.imdecode(content, flags) if content.size else None
        if image is None:
            raise BadFile("it is no image, or is damaged")
        return image if is_grey else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def is_path(source: Any) -> bool:
    return isinstance(source, str | PathLike)


def open_image(path: str | PathLike[str], upright: bool) -> Any:
    pillow = library("PIL.Image")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with pillow.open(Path(path)) as image:
                return library("PIL.ImageOps").exif_transpose(image) if upright else image.copy()
        except pillow.UnidentifiedImageError:
            raise BadFile("it is no image, or is damaged") from None


def with_8_bits(image: Any) -> Any:
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255.
        pixels = (np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8)
        return library("PIL.Image").fromarray(pixels)
    if image.mode in ("I", "F"):
        raise BadFile("its pixels have 32 bits, and no known range")
    return image


def as_pixels(source: Any) -> Array:
    """The bytes of an array or a Pillow image, as [height, width] or with 3 or 4 channels."""
    pixels = np.asarray(
        with_8_bits(source).convert("RGB") if hasattr(source, "convert") else source
    )
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype != np.uint8 or not is_image or not pixels.size:
        raise BadFile(
            f"an image is uint8 as [height, width, RGB], not {pixels.dtype} {list(pixels.shape)}"
        )
    return np.ascontiguousarray(pixels)

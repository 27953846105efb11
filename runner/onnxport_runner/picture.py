"""Opens an image with Pillow, and brings its depth, transparency and pages down to plain bytes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .data import Array, Data
from .errors import BadFile, DoesNotFit
from .extras import library

Alpha = Literal["drop", "blend"]
Depth = Literal["scale", "fit", "clip"]

_NEARLY_WHITE = 224
_SENSOR_BITS = (8, 10, 12)
"""What cameras and scanners store in 16 bits. Shown as 16, these are nearly black."""
_DARK_BITS = 14
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101
"""A TIFF tag, and its flags for an image that is no page."""
_BITS, _PHOTOMETRIC, _PLANAR_CONFIGURATION = 258, 262, 284
"""Further tags of a TIFF."""


class NoImage(BadFile):
    """Pillow cannot decode the file."""


@dataclass(frozen=True)
class Picture:
    image: Any
    """The one page that was decoded, as a Pillow image."""
    page: int
    pages: int
    has_16_bits: bool
    """Of colours with 16 bits, Pillow keeps only the upper 8."""
    is_negative: bool
    """Of a TIFF in which 0 is white, Pillow inverts 8 bits and not 16."""

    @classmethod
    def open(cls, data: Data, source: Any, channels: int, upright: bool) -> Picture:
        """Decode a path, an array or a Pillow image, unless it is beyond `data.limit`."""
        with _opened(source) as image:
            return cls._decoded(data, image, channels, upright)

    @classmethod
    def _decoded(cls, data: Data, image: Any, channels: int, upright: bool) -> Picture:
        _require_within_limit(data, image, channels)
        has_16_bits, page, pages = _has_16_bits(image), image.tell(), _count_pages(image)
        tags = getattr(image, "tag_v2", {})
        if tags.get(_PLANAR_CONFIGURATION) == 2 and tags.get(_BITS, ())[:2] == (16, 16):
            raise BadFile("its 16-bit colours lie in separate planes. Save it with 8 bits")
        is_negative = has_16_bits and tags.get(_PHOTOMETRIC) == 0
        image = library("PIL.ImageOps").exif_transpose(image) if upright else image.copy()
        return cls(image, page, pages, has_16_bits, is_negative)

    def note_pages(self, notes: list[str]) -> None:
        if self.pages > 1:
            notes.append(
                f"It has {self.pages} pages or frames, and the answer is about number "
                f"{self.page + 1} alone."
            )

    def converted(self, mode: str, alpha: Alpha, depth: Depth, notes: list[str]) -> Array:
        """Return the bytes in that Pillow mode, and note where they are not what a viewer shows."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns as it drops a palette's transparency.
            image = _without_alpha(self._with_8_bits(depth, notes), alpha, notes)
            return np.asarray(image.convert(mode))

    def _with_8_bits(self, depth: Depth, notes: list[str]) -> Any:
        is_deep_grey = self.image.mode.startswith(("I", "F"))
        if is_deep_grey and depth == "clip":
            values = np.asarray(self.image)
            if values.max() > 255 or values.min() < 0 or self.image.mode == "F":
                notes.append(
                    f"Its values from {values.min():g} to {values.max():g} were cut to whole "
                    "numbers from 0 to 255, as the model's framework does. Save it with 8 bits."
                )
            return library("PIL.Image").fromarray(values.clip(0, 255).astype(np.uint8))
        if not self.has_16_bits:
            if is_deep_grey:
                raise BadFile(
                    "its pixels are signed or have 32 bits, and so no known range. Save it with 8 "
                    "bits, or 16 without a sign"
                )
            return self.image

        values = np.asarray(self.image if is_deep_grey else self.image.convert("RGB"))
        if self.is_negative and depth == "fit":
            values = 2**16 - 1 - values
        elif self.is_negative:
            notes.append("In it 0 is white, so the model saw its negative. Save it with 8 bits.")
        # Colours that use only their lower 8 bits arrive as black.
        has_values = values.any() or not is_deep_grey
        used = int(values.max()).bit_length() + (0 if is_deep_grey else 8)
        bits = next((bits for bits in _SENSOR_BITS if used <= bits), None)
        if bits and depth == "fit" and has_values:
            if not is_deep_grey:
                raise BadFile(f"its colours use only {bits} of their 16 bits. Save it with 8 bits")
            notes.append(f"It uses only {bits} of its 16 bits, so {2**bits - 1} counted as white.")
            return library("PIL.Image").fromarray((values >> (bits - 8)).astype(np.uint8))
        if used <= _DARK_BITS and has_values:
            notes.append(
                f"It uses only {used} of its 16 bits, so the model saw it "
                f"{'nearly black' if bits else 'dark'}. Save it with 8 bits."
            )
        if not is_deep_grey:
            return self.image
        return library("PIL.Image").fromarray((values / 257).round().astype(np.uint8))


def is_plain(data: Data, channels: int) -> bool:
    """Tell from a file's header that it is one opaque image of 8 bits, and so needs no note."""
    with _opened(data.source) as image:
        _require_within_limit(data, image, channels)
        is_bytes = image.mode in ("RGB", "L") and not _has_16_bits(image)
        return is_bytes and not image.has_transparency_data and _count_pages(image) == 1


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    pillow = library("PIL.Image")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not is_path(source):
            yield source if hasattr(source, "convert") else pillow.fromarray(_bytes(source))
            return
        with Path(source).open("rb") as stream:
            try:
                yield pillow.open(stream)
            except pillow.DecompressionBombError:
                most = 2 * pillow.MAX_IMAGE_PIXELS
                raise BadFile(f"it has more than {most:,} pixels. Make it smaller") from None
            except pillow.UnidentifiedImageError:
                raise NoImage("it is no image, or is damaged") from None
            except OSError as error:
                raise NoImage(str(error)) from error


def _require_within_limit(data: Data, image: Any, channels: int) -> None:
    if data.limit and image.width * image.height * channels > data.limit.values:
        raise DoesNotFit(f"it has {image.width} x {image.height} pixels, and {data.limit.words}")


def is_rgb_array(source: Any) -> bool:
    is_bytes = isinstance(source, np.ndarray) and source.dtype == np.uint8
    return is_bytes and source.shape[2:] == (3,) and source.size > 0


def is_path(source: Any) -> bool:
    return isinstance(source, str | PathLike)


def _bytes(source: Any) -> Array:
    """Return an array as [height, width], or with 3 or 4 channels."""
    pixels = np.asarray(source)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype != np.uint8 or not is_image or not pixels.size:
        raise BadFile(
            f"an image is uint8 as [height, width, RGB], not {pixels.dtype} {list(pixels.shape)}"
        )
    return np.ascontiguousarray(pixels)


def _has_16_bits(image: Any) -> bool:
    """Pillow's mode does not tell for colours. The arguments of its decoder do, until it ran."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return True
    for *_, arguments in (getattr(image, "tile", None) or [])[:1]:
        layout, *others = arguments if isinstance(arguments, tuple) else [arguments]
        is_deep_ppm = image.format == "PPM" and others == [65535]
        return is_deep_ppm or str(layout).endswith((";16B", ";16L", ";16N"))
    return False


def _count_pages(image: Any) -> int:
    """Count pages and frames, but not a phone's depth map, a TIFF's previews or layers."""
    count: int = 1 if image.format in ("MPO", "PSD") else getattr(image, "n_frames", 1)
    if count == 1 or image.format != "TIFF":
        return count
    current, pages = image.tell(), 0
    for index in range(count):
        image.seek(index)
        pages += not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK
    image.seek(current)
    return pages


def _without_alpha(image: Any, alpha: Alpha, notes: list[str]) -> Any:
    if not image.has_transparency_data:
        return image
    rgba = image.convert("RGBA")
    least, most = rgba.getchannel("A").getextrema()
    if least == 255:
        return image
    seen = _on_background(rgba, "white")
    if most and min(low for low, _ in seen.getextrema()) >= _NEARLY_WHITE:
        seen = _on_background(rgba, "black")  # White ink would vanish.
    if alpha == "blend":
        notes += [] if most else ["It is wholly transparent, so the model saw a white image."]
        return seen
    if library("PIL.ImageChops").difference(seen, rgba.convert("RGB")).getbbox():
        notes.append(
            "Its transparency was dropped, so the model saw the colours that it hides. Put it on "
            "a background."
        )
    return image


def _on_background(rgba: Any, color: str) -> Any:
    background = library("PIL.Image").new("RGB", rgba.size, color)
    background.paste(rgba, mask=rgba)
    return background

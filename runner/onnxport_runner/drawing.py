"""Draws an answer on its image, on the middle frame of its video, or on a slice of its volume."""

from __future__ import annotations

from typing import Any

import numpy as np

from .data import Array, Data
from .detecting.drawing import MASK_OPACITY, color_of, with_boxes
from .extras import library
from .lines import summary
from .pipeline import Pipeline
from .steps.videos import SampleFrames

_OUTLINE = (255, 64, 32)
_NARROWEST = 320


def drawn_answer(pipeline: Pipeline, data: Data) -> Any:
    """Return a Pillow image of the input with its answer."""
    pillow, answer = library("PIL.Image"), data.answer or {}
    pixels, labels = _background(pipeline, data, answer.get("mask"))
    if "boxes" in answer:
        return with_boxes(pixels, answer["boxes"])
    image = pillow.fromarray(pixels if labels is None else _tinted(pixels, labels))
    pen = library("PIL.ImageDraw").Draw(image)
    for polygon in answer.get("polygons", ()):
        pen.line([*polygon, *polygon[:2]], _OUTLINE, width=max(image.width // 400, 1))
    return _captioned(image, summary(answer)) if answer.keys() & {"label", "text"} else image


def _background(pipeline: Pipeline, data: Data, mask: Array | None) -> tuple[Array, Array | None]:
    """RGB bytes, and the labels of the mask at those pixels."""
    raw = Data(data.source)
    pipeline.steps[0].apply(raw)
    if raw.frame_count:
        SampleFrames().apply(raw)
    if raw.affine is None:
        pixels, labels = raw.values[0], _labels(mask, 2)
    else:
        pixels = np.moveaxis(raw.values[0], 0, -1)
        pixels = pixels.swapaxes(0, 1) if raw.is_width_first else pixels
        labels = _labels(mask, pixels.ndim - 1)
        if pixels.ndim == 4:
            index = pixels.shape[2] // 2 if labels is None else (labels > 0).sum((0, 1)).argmax()
            pixels = np.rot90(pixels[:, :, index])
            labels = None if labels is None else np.rot90(labels[:, :, index])
        low, high = np.nanpercentile(pixels, [0.5, 99.5])
        pixels = np.nan_to_num((pixels - low) / ((high - low) or 1)).clip(0, 1) * 255
    pixels = pixels if pixels.shape[2] == 3 else pixels[..., :1].repeat(3, 2)
    return pixels.astype(np.uint8), labels


def _labels(mask: Array | None, rank: int) -> Array | None:
    """Of overlapping channels, the last one shows."""
    if mask is None:
        return None
    whole = np.rint(mask).clip(0).astype(int)
    return whole if mask.ndim == rank else ((whole > 0) * np.arange(1, mask.shape[-1] + 1)).max(-1)


def _tinted(pixels: Array, labels: Array) -> Array:
    colors = np.array([color_of(label) for label in range(256)])
    opacity = (labels[..., None] > 0) * MASK_OPACITY
    return (pixels * (1 - opacity) + colors[labels % 256] * opacity).astype(np.uint8)


def _captioned(image: Any, text: str) -> Any:
    """The caption gets a strip of its own, since it would hide a line of text."""
    width = max(image.width, _NARROWEST)
    font_size = max(width // 32, 14)
    canvas = library("PIL.Image").new("RGB", (width, image.height + 2 * font_size))
    canvas.paste(image)
    corner = (font_size // 2, image.height + font_size // 2)
    library("PIL.ImageDraw").Draw(canvas).text(corner, text, "white", font_size=font_size)
    return canvas

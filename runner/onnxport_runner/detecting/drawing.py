"""Draws detections on their image: boxes, upright or turned, with masks and keypoints."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..data import Answer, Array
from ..extras import library

MASK_OPACITY = 0.45
_SURE = 0.5
"""A keypoint with a lower third value is one that the model does not see."""
_PERSON = 17
_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
"""Chains through COCO's keypoints of a person: the head, the arms, the legs and the two sides."""


def color_of(index: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep the hues of neighbouring classes far apart.
    return tuple(map(int, colorsys.hsv_to_rgb(index * 0.618 % 1, 1, 255)))


def with_boxes(pixels: Array, boxes: Sequence[Answer]) -> Any:
    """Return a Pillow image of RGB bytes with the detections, the best on top."""
    pixels = pixels.copy()
    for found in reversed(boxes):
        if "mask" in found:
            inside, tint = pixels[found["mask"]], np.array(color_of(found["index"]))
            pixels[found["mask"]] = inside + (tint - inside) * MASK_OPACITY
    image = library("PIL.Image").fromarray(pixels)
    pen, width = library("PIL.ImageDraw").Draw(image), max(max(image.size) // 400, 1)
    font = library("PIL.ImageFont").load_default(max(max(image.size) // 60, 10))
    for found in reversed(boxes):
        left, top, right, bottom = found["box"]
        upright = [(left, top), (right, top), (right, bottom), (left, bottom)]
        corners, color = list(map(tuple, found.get("corners", upright))), color_of(found["index"])
        pen.line([*corners, *corners[:2]], color, width, joint="curve")
        _draw_keypoints(pen, found.get("keypoints", ()), color, width)
        text = f"{found['label']} {found['score']:.2f}".replace("\n", " ")
        *_, text_width, text_height = font.getbbox(text)
        x, y = max(min(left, image.width - text_width), 0), max(top - text_height, 0)
        pen.rectangle((x, y, x + text_width, y + text_height), color)
        pen.text((x, y), text, "black" if color[1] > 127 else "white", font)
    return image


def _draw_keypoints(
    pen: Any, points: Sequence[Sequence[float]], color: tuple[int, ...], width: int
) -> None:
    seen = {n: (x, y) for n, (x, y, *sure) in enumerate(points) if not sure or sure[0] >= _SURE}
    for chain in _LIMBS if len(points) == _PERSON else ():
        for start, end in pairwise(chain):
            if start in seen and end in seen:
                pen.line([seen[start], seen[end]], color, width)
    radius = 2 * width
    for x, y in seen.values():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), "white", color)

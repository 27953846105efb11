"""The steps of detectors that give a fixed number of boxes, each with its scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..data import Data
from ..step import Index, Side
from .answers import Answering
from .images import Resizing


@dataclass(frozen=True, kw_only=True)
class ResizeShortSide(Resizing):
    """Resizes each image so that its short side has a length, unless the other gets too long."""

    kind: ClassVar[str] = "resize_short_side"

    short: Side
    longest: Side
    multiple: Side = 1
    """Each side is then rounded down to one of it."""

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        exact = (
            self.longest * short / long if long / short * self.short > self.longest else self.short
        )
        sides = (
            (short, long) if round(exact) == short else (round(exact), int(exact * long / short))
        )
        sides = (sides[0] - sides[0] % self.multiple, sides[1] - sides[1] % self.multiple)
        return sides[::-1] if width < height else sides


@dataclass(frozen=True, kw_only=True)
class Boxes(Answering):
    """Answers with the boxes that score above a threshold, the best first, in pixels."""

    kind: ClassVar[str] = "boxes"

    labels: list[str]
    """A further class at the end stands for no object."""
    threshold: float = 0.5
    boxes_output: Index = 1
    """It has each box's centre and size, as shares of the image."""

    def apply(self, data: Data) -> None:
        scores = data.values[0, :, : len(self.labels)]
        centres, sizes = np.split(list(data.outputs.values())[self.boxes_output][0], 2, axis=1)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (2 * data.original_size)
        is_found = scores > self.threshold
        if data.values.shape[2] > len(self.labels):
            is_found &= np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        boxes = [
            {"label": self.labels[n], "score": float(scores[box, n]), "box": corners[box].tolist()}
            for box, n in np.argwhere(is_found).tolist()
        ]
        data.answer = {"boxes": sorted(boxes, key=lambda box: -box["score"])}

"""The answers of text recognizers and text detectors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import numpy as np

from ..data import Array, Data
from ..errors import BadFile
from ..extras import library
from ..settings import Between
from ..step import Index, SideOrNone
from .answers import Answering

Share = Annotated[float, Between(0, 1)]


@dataclass(frozen=True, kw_only=True)
class DecodeText(Answering):
    """Answers with the likeliest character at each position."""

    kind: ClassVar[str] = "decode_text"

    method: Literal["ctc", "attention"]
    ignore: list[Index] = field(default_factory=list)
    blank: Index | None = None
    end: Index | None = None
    dictionary: list[str]

    def apply(self, data: Data) -> None:
        (probabilities,) = data.values
        if probabilities.shape[1] > len(self.dictionary):
            raise BadFile(f"its dictionary is too short for {probabilities.shape[1]} classes")
        if self.method == "ctc":
            valid_share = (data.input_size[0] - data.padded_columns) / data.input_size[0]
            probabilities = probabilities[: math.ceil(len(probabilities) * valid_share)]
        text, scores, previous = "", [], self.blank
        for row in probabilities:
            best = int(row.argmax())
            is_repeat, previous = self.method == "ctc" and best == previous, best
            if is_repeat or best in self.ignore:
                continue
            if best == self.end:
                break
            text += self.dictionary[best]
            scores.append(float(row[best]))
        data.answer = {"text": text, "score": sum(scores) / max(len(scores), 1)}


@dataclass(frozen=True, kw_only=True)
class TextRegions(Answering):
    """Answers with the outlines in a map of probabilities, widened as DBNet has them."""

    kind: ClassVar[str] = "text_regions"

    shape: Literal["polygon", "rectangle"] = "polygon"
    threshold: Share = 0.3
    min_score: Share = 0.3
    min_side: SideOrNone = 5
    widen: Annotated[float, Between(0, 100)] = 1.5
    simplify: Share = 0.01
    max_outlines: Index = 3001

    def apply(self, data: Data) -> None:
        cv2 = library("cv2")
        (probabilities,) = data.values.astype(np.float32, copy=False)
        is_text = (probabilities > self.threshold).astype(np.uint8)
        outlines, _ = cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        polygons, scores = [], []
        for outline in outlines[: self.max_outlines]:
            tolerance = self.simplify * cv2.arcLength(outline, True)
            corners = cv2.approxPolyDP(outline, tolerance, True)[:, 0]
            if len(corners) < 4 or (score := _mean_inside(probabilities, corners)) < self.min_score:
                continue
            if (region := self._region(corners)) is not None:
                polygons.append((region / np.array(data.scale)).ravel().tolist())
                scores.append(score)
        data.answer = {"polygons": polygons, "scores": scores}

    def _region(self, corners: Array) -> Array | None:
        cv2, pyclipper = library("cv2"), library("pyclipper")
        perimeter = np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).sum()
        widening = pyclipper.PyclipperOffset()
        widening.AddPath(corners.tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
        paths = widening.Execute(cv2.contourArea(corners) * self.widen / perimeter)
        # An outline that falls into unlike pieces, or gains a hole, is left out.
        if len({len(path) for path in paths}) != 1:
            return None
        widened = np.array(paths[0], np.float32)
        if self.shape == "polygon":
            return widened if len(widened) >= 4 else None
        rectangle = cv2.minAreaRect(widened)
        return cv2.boxPoints(rectangle) if min(rectangle[1]) >= self.min_side else None


def _mean_inside(probabilities: Array, corners: Array) -> float:
    cv2 = library("cv2")
    left, top, width, height = cv2.boundingRect(corners)
    is_inside = np.zeros((height, width), np.uint8)
    cv2.fillPoly(is_inside, [corners - (left, top)], 1)
    return cv2.mean(probabilities[top : top + height, left : left + width], is_inside)[0]

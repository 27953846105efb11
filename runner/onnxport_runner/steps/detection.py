"""The steps of detectors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import numpy as np

from ..data import Answer, Array, Data
from ..detecting import detections, masks
from ..detecting.detections import Detections
from ..detecting.suppression import kept_oriented, kept_upright
from ..errors import BadFile
from ..settings import Between
from ..step import Count, Index, Side, adjustable
from .answers import Answering
from .images import Resizing

Share = Annotated[float, Between(0, 1)]
AROUND = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) / 2
"""The corners of a box in turn, as shares of its width and height from its centre."""
_FINAL = {
    **{"score": "scores", "index": "classes", "box": "boxes", "oriented": "oriented"},
    **{"corners": "corners", "keypoints": "keypoints", "mask": "masks"},
}
"""The output of an end-to-end file that each key of a box comes from."""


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
    """A class past their end has its index for a label."""
    threshold: Share = field(default=0.5, metadata=adjustable("the score that a box must exceed"))
    iou: Share | None = field(
        default=None,
        metadata=adjustable("drop a box that overlaps a better one of its class by more than this"),
    )
    max_boxes: Count | None = field(
        default=None, metadata=adjustable("the most boxes for an image")
    )
    layout: Literal["queries", "anchors", "rows", "lists", "final"] = "queries"
    """How the network returns its candidates. See `detecting.detections`. A file that gives the
    final ones has done all of this step but the labels."""
    form: Literal["shares", "centre", "corners"] = "shares"
    """A box is its centre and size as shares of the image, those in the pixels of the network's
    input, or its corners there."""
    clip: bool = False
    """Whether upright boxes and keypoints are held inside the image."""
    oriented: bool = False
    """Whether the last of a candidate's further values is its angle, in radians."""
    keypoints: list[Count] = field(default_factory=list)
    """If the further values are keypoints: their number, and how many values each has."""
    boxes_output: Index = 1
    """For queries and lists."""
    classes_output: Index = 2
    """For lists."""
    keypoints_output: Index | None = None
    """For lists."""
    masks_output: Index | None = None
    """For lists, the masks. Otherwise the prototypes, which the further values weigh."""

    def __post_init__(self) -> None:
        if len(self.keypoints) not in (0, 2) or self.keypoints[1:] == [1]:
            raise ValueError("has keypoints that are not their number and two or more values")
        if self.oriented and self.form != "centre":
            raise ValueError("has oriented boxes, which need the form centre")
        if self.form == "shares" and (self.keypoints or self.masks_output is not None):
            raise ValueError("has keypoints or masks, which need boxes in pixels")

    def apply(self, data: Data) -> None:
        if self.layout == "final":
            data.answer = {"boxes": self._final(data.outputs)}
            return
        found = self._read(data).best_first()
        if self.form != "corners" and not self.oriented:
            found = found.with_corners()
        if self.iou is not None:
            suppress = kept_oriented if self.oriented else kept_upright
            found = found[suppress(found, self.iou, self.max_boxes)]
        found = found[: self.max_boxes]
        columns = {"score": found.scores, "index": found.classes, **self._places(found, data)}
        boxes = [
            {"label": self._label(values[1]), **dict(zip(columns, values, strict=True))}
            for values in zip(*(column.tolist() for column in columns.values()), strict=True)
        ]
        data.answer = {"boxes": self._with_masks(boxes, found, data)}

    def _final(self, outputs: dict[str, Array]) -> list[Answer]:
        """Read the outputs of a file that was exported with `--end-to-end`."""
        boxes = []
        for row in range(outputs["counts"][0]):
            own = {key: outputs[name][0, row] for key, name in _FINAL.items() if name in outputs}
            plain = {key: v > 0 if key == "mask" else v.tolist() for key, v in own.items()}
            boxes.append({"label": self._label(int(own["index"])), **plain})
        return boxes

    def _read(self, data: Data) -> Detections:
        values, outputs, count = data.values, list(data.outputs.values()), len(self.labels)
        if np.isnan(values.max(initial=0)):
            raise BadFile("the scores are not numbers")
        if self.layout == "anchors":
            return detections.from_anchors(values[0], count, self.threshold)
        if self.layout == "rows":
            return detections.from_rows(values[0], self.threshold)
        boxes = outputs[self.boxes_output]
        if self.layout == "queries":
            return detections.from_queries(values[0], boxes[0], count, self.threshold)
        further = [] if self.keypoints_output is None else [outputs[self.keypoints_output]]
        classes = outputs[self.classes_output]
        return detections.from_lists(values, boxes, classes, further, self.threshold)

    def _label(self, index: int) -> str | int:
        return self.labels[index] if 0 <= index < len(self.labels) else index

    def _places(self, found: Detections, data: Data) -> dict[str, Array]:
        """Return the boxes and their keypoints in the pixels of the decoded image."""
        if self.oriented:
            centres = (found.boxes[:, :2] - data.offset) / data.scale
            return _turned(centres, found.boxes[:, 2:] / data.scale, found.further[:, -1])
        places = {"box": self._mapped_back(found.boxes.reshape(-1, 2, 2), data).reshape(-1, 4)}
        if self.keypoints:
            points = found.further.reshape(len(found.scores), *self.keypoints)
            parts = [self._mapped_back(points[..., :2], data), points[..., 2:]]
            places["keypoints"] = np.concatenate(parts, axis=2)
        return places

    def _mapped_back(self, points: Array, data: Data) -> Array:
        if self.form == "shares":
            points = points * data.original_size
        else:
            points = (points - data.offset) / data.scale
        return points.clip(0, data.original_size) if self.clip else points

    def _with_masks(self, boxes: list[Answer], found: Detections, data: Data) -> list[Answer]:
        """Add its mask to each box. One that its prototypes give no mask is no detection."""
        if self.masks_output is None:
            return boxes
        output, masked = list(data.outputs.values())[self.masks_output], []
        for row, box in enumerate(boxes):
            if self.layout == "lists":
                patch = masks.from_probabilities(output[found.positions[row]])
            else:
                weights, corners = found.further[row], found.boxes[row]
                patch = masks.from_prototypes(output[0], weights, corners, data.input_size)
            if self.layout == "lists" or patch.values.any():
                masked.append(box | {"mask": masks.in_the_image(patch, data)})
        return masked


def _turned(centres: Array, sizes: Array, angles: Array) -> dict[str, Array]:
    """Describe oriented boxes by themselves, by their corners, and by the upright box around."""
    cos, sin = np.cos(angles), np.sin(angles)
    turns = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    corners = centres[:, None] + (AROUND * sizes[:, None]) @ turns
    return {
        "box": np.hstack([corners.min(1), corners.max(1)]),
        "oriented": np.hstack([centres, sizes, angles[:, None]]),
        "corners": corners,
    }

"""The annotated objects of an image, and their overlaps with what a detector finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxport.comparing.detections import Findings, Mask
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks.image_files import Size
from onnxport.spec import Array

_HEAD = [0.026, 0.025, 0.025, 0.035, 0.035]
_LIMBS = [0.079, 0.072, 0.062, 0.107, 0.087, 0.089]
PERSON_SIGMAS = np.concatenate([_HEAD, np.repeat(_LIMBS, 2)])
"""How far COCO's annotators place each of a person's 17 keypoints apart."""


@dataclass(frozen=True, slots=True)
class Thing:
    label: int
    """The data's own number for its class."""
    box: Array
    """Two corners, in pixels."""
    area: float
    polygons: Sequence[Array] = ()
    runs: Mapping[str, Any] | None = None
    """Its mask in COCO's run-length encoding, in place of polygons."""
    keypoints: Array | None = None
    """Rows of x, y and a visibility, which is 0 for a point that is not annotated."""
    is_crowd: bool = False

    def has(self, kind: str) -> bool:
        if kind == "keypoints":
            return self.keypoints is not None and bool((self.keypoints[:, 2] > 0).any())
        return kind == "boxes" or bool(self.polygons or self.runs)

    def mask(self, size: Size) -> Mask:
        """Draw its mask with COCO's own program, whose edge pixels no other has."""
        from pycocotools import mask as coco

        width, height = size
        if self.runs:
            is_packed = isinstance(self.runs["counts"], str)
            runs = self.runs if is_packed else coco.frPyObjects(self.runs, height, width)
        else:
            outlines = [points.ravel().tolist() for points in self.polygons or [self._corners]]
            runs = coco.merge(coco.frPyObjects(outlines, height, width))
        return Mask.of(coco.decode(runs).view(bool))

    @property
    def _corners(self) -> Array:
        return self.box[[[0, 1], [2, 1], [2, 3], [0, 3]]]

    @property
    def oriented(self) -> Array:
        """The centre, the size and the angle of the smallest rectangle around it."""
        import shapely

        points = np.concatenate(self.polygons or [self._corners])
        corners = shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(points)))
        first, second, third = corners[np.minimum(range(3), len(corners) - 1)]
        (dx, dy), across = second - first, np.hypot(*third - second)
        return np.array([*(first + third) / 2, np.hypot(dx, dy), across, np.arctan2(dy, dx)])

    def keypoint_similarity(self, points: Array, sigmas: Array) -> Array:
        """Return COCO's similarity of its keypoints to those of each detection."""
        if self.keypoints is not None and self.has("keypoints"):
            is_known = self.keypoints[:, 2] > 0
            apart, sigmas = (points - self.keypoints[:, :2])[:, is_known], sigmas[is_known]
        else:  # Anywhere near its box will do.
            sides = self.box[2:] - self.box[:2]
            apart = points - points.clip(self.box[:2] - sides, self.box[2:] + sides)
        spreads = 8 * sigmas**2 * (self.area + np.spacing(1))
        return np.exp(-np.square(apart).sum(2) / spreads).mean(1)


@dataclass(frozen=True, slots=True)
class Scene:
    size: Size
    things: Sequence[Thing]

    def as_findings(self, is_oriented: bool, with_masks: bool) -> Findings:
        return Findings(
            np.array([thing.label for thing in self.things], int),
            np.ones(len(self.things)),
            np.array([thing.oriented if is_oriented else thing.box for thing in self.things]),
            np.empty(0),
            [thing.mask(self.size) for thing in self.things if with_masks],
        )


@dataclass(frozen=True)
class Annotations:
    examples: list[Example]
    """The truth of each is a `Scene`."""
    names: dict[int, str] = field(default_factory=dict)
    sigmas: Array | None = None

    @property
    def things(self) -> list[Thing]:
        return [thing for example in self.examples for thing in example.truth.things]

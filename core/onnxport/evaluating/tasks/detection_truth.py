"""The annotated objects of an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from onnxport.evaluating.task import Example
from onnxport.spec import Array


@dataclass(frozen=True)
class Thing:
    label: int
    """The data's own number for its class."""
    box: Array
    """Two corners, in pixels."""
    outline: Array | None = None
    """Rows of x and y, if it is annotated with one polygon."""
    is_crowd: bool = False

    @classmethod
    def inside(cls, outline: Array, label: int = 0, is_crowd: bool = False) -> Thing:
        return cls(label, np.concatenate([outline.min(0), outline.max(0)]), outline, is_crowd)

    @property
    def corners(self) -> Array:
        return self.box[[[0, 1], [2, 1], [2, 3], [0, 3]]] if self.outline is None else self.outline

    @property
    def oriented(self) -> Array:
        """The centre, the size and the angle of the smallest rectangle around its few corners."""
        rectangles = []
        for start, end in combinations(self.corners, 2):
            angle = np.arctan2(*(end - start)[::-1])
            axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            along = self.corners @ axes.T
            centre = (along.min(0) + along.max(0)) / 2 @ axes
            rectangles.append(np.array([*centre, *np.ptp(along, axis=0), angle]))
        return min(rectangles, key=lambda rectangle: rectangle[2] * rectangle[3])


@dataclass(frozen=True)
class Annotations:
    examples: Sequence[Example]
    """The truth of each is a list of `Thing`."""
    names: Mapping[int, str]
    """Empty if the data does not name its classes."""
    numbers_are_indices: bool
    """YOLO's numbers are those that a model is trained to give. COCO's need not be."""

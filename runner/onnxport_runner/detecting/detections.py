"""The detections in one image, and the layouts in which networks return them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data import Array
from ..errors import BadFile


@dataclass(frozen=True)
class Detections:
    """Each array has a row for each detection."""

    boxes: Array
    """Four numbers, in the network's own form."""
    scores: Array
    classes: Array
    further: Array
    """What else the network says about it: an angle, keypoints, or the weights of its mask."""
    positions: Array
    """Its place among the network's candidates."""

    def __getitem__(self, rows: Array | slice) -> Detections:
        return Detections(*(array[rows] for array in vars(self).values()))

    def best_first(self) -> Detections:
        return self[np.argsort(-self.scores, kind="stable")]

    def with_corners(self) -> Detections:
        """Turn each box's centre and size into its left, top, right and bottom."""
        centres, halves = self.boxes[:, :2], self.boxes[:, 2:] / 2
        return replace(self, boxes=np.hstack([centres - halves, centres + halves]))


def from_queries(scores: Array, boxes: Array, classes: int, threshold: float) -> Detections:
    """Read scores of [queries, classes]. One query may be found as several classes.

    If the scores have a further class, for no object, only a query's best class counts.
    """
    own = scores[:, :classes]
    is_found = own > threshold
    if scores.shape[1] > classes:
        is_found &= np.arange(own.shape[1]) == own.argmax(1)[:, None]
    queries, found = np.nonzero(is_found)
    return Detections(boxes[queries], own[queries, found], found, boxes[queries, :0], queries)


def from_anchors(table: Array, classes: int, threshold: float) -> Detections:
    """Read a column for each anchor: its box, its score for each class, and further values."""
    if table.ndim != 2 or len(table) < 4 + classes or not classes:
        raise BadFile(f"the shape {list(table.shape)} is not a box and a score for each label")
    best = table[4 : 4 + classes].max(0)
    anchors = np.flatnonzero(best > threshold)
    boxes, scores, further = np.split(table[:, anchors].T, [4, 4 + classes], axis=1)
    return Detections(boxes, best[anchors], scores.argmax(1), further, anchors)


def from_rows(table: Array, threshold: float) -> Detections:
    """Read a row for each candidate: its box, its score, its class, and further values."""
    if table.ndim != 2 or table.shape[1] < 6:
        raise BadFile(f"the shape {list(table.shape)} is not rows of a box, a score and a class")
    rows = np.flatnonzero(table[:, 4] > threshold)
    found = table[rows]
    return Detections(
        found[:, :4], found[:, 4], np.rint(found[:, 5]).astype(int), found[:, 6:], rows
    )


def from_lists(
    scores: Array, boxes: Array, classes: Array, further: Sequence[Array], threshold: float
) -> Detections:
    """Read outputs that each have a row for each candidate, and no batch axis."""
    columns = [array.reshape(len(scores), np.prod(array.shape[1:], dtype=int)) for array in further]
    table = np.hstack([boxes, scores[:, None], classes[:, None], *columns], dtype=np.float32)
    return from_rows(table, threshold)

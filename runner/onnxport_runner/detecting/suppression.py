"""Non-maximum suppression: drops the boxes that overlap a better one of their class."""

from __future__ import annotations

import numpy as np

from ..data import Array
from .detections import Detections

MOST_CANDIDATES = 30_000
CLASS_SPACING = 7680
"""Each class is moved aside by a multiple of this, so that one pass serves all. It is the distance
that YOLO uses, so the rounding of float32 then decides a close call as it does there."""
_PAIRS_AT_ONCE = 2**20
TINY = 1e-7


def kept_upright(found: Detections, iou: float, top: int | None) -> Array:
    """Return the rows that stay, of boxes that are given by their corners and the best first.

    A box that was dropped drops no other.
    """
    boxes = _spaced(found, found.boxes)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    left, kept = np.arange(len(boxes)), list[int]()
    while left.size and len(kept) != top:
        best, left = left[0], left[1:]
        kept.append(best)
        others = boxes[left]
        sides = np.minimum(others[:, 2:], boxes[best, 2:]) - np.maximum(
            others[:, :2], boxes[best, :2]
        )
        common = np.maximum(sides, 0).prod(1)
        left = left[~(common / (areas[best] + areas[left] - common) > iou)]
    return np.array(kept, int)


def kept_oriented(found: Detections, iou: float, top: int | None) -> Array:
    """Return the rows that stay, of boxes that are given by centre, size and angle, the best first.

    Any better box drops one, even if it was dropped itself. That is Fast NMS (Bolya et al., 2019).
    """
    centres = _spaced(found, found.boxes[:, :2])
    boxes = np.hstack(
        [centres, found.boxes[: len(centres), 2:], found.further[: len(centres), -1:]]
    )
    count, kept = len(boxes), list[int]()
    for start in range(0, count, step := max(_PAIRS_AT_ONCE // max(count, 1), 1)):
        rows = np.arange(start, min(start + step, count))
        overlaps = gaussian_iou(boxes[rows], boxes[: rows[-1]])
        is_better = np.arange(rows[-1]) < rows[:, None]
        kept += rows[~((overlaps > iou) & is_better).any(1)].tolist()
        if top and len(kept) >= top:
            break
    return np.array(kept[:top], int)


def gaussian_iou(these: Array, those: Array) -> Array:
    """Return ProbIoU (Llerena et al., 2021) for each pair of rows of x, y, width, height, angle.

    It is 1 less the Hellinger distance of the Gaussians that have the boxes' means and covariances.
    """
    (xx, yy, xy), other = _covariances(these[:, None]), _covariances(those[None])
    areas = these[:, None, 2:4].prod(2) * those[None, :, 2:4].prod(2) / 144
    xx, yy, xy = xx + other[0], yy + other[1], xy + other[2]
    determinant = xx * yy - xy**2
    dx, dy = (these[:, None, axis] - those[None, :, axis] for axis in (0, 1))
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (4 * (determinant + TINY))
    unlike = np.log(determinant / (4 * np.abs(areas) + TINY) + TINY) / 2
    return 1 - np.sqrt(1 - np.exp(-np.maximum(apart + unlike, TINY)) + TINY)


def _covariances(boxes: Array) -> tuple[Array, Array, Array]:
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    return (
        along * cos**2 + across * sin**2,
        along * sin**2 + across * cos**2,
        (along - across) * cos * sin,
    )


def _spaced(found: Detections, points: Array) -> Array:
    points, classes = points[:MOST_CANDIDATES], found.classes[:MOST_CANDIDATES, None]
    spacing = max(CLASS_SPACING, float(np.ptp(points)) + 1 if points.size else 0)
    return points.astype(np.float32) + (classes * spacing).astype(np.float32)

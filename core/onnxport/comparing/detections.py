"""What a detector finds in one image, and how closely two such findings agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport._runner.detecting.suppression import gaussian_iou
from onnxport.comparing.average_precision import Matches
from onnxport.spec import Array

_KEYPOINT_SPREAD = 0.1
"""The spread of the similarity of two keypoints, as a share of the side of a square as large as the
box. COCO's lie between 0.04 for an eye and 0.16 for a hip."""
_SAME_VISIBILITY = 0.25
_TINY = 1e-12


@dataclass(frozen=True)
class _Mask:
    """The rectangle of a mask outside which it is empty."""

    values: Array
    top: int
    left: int

    @classmethod
    def of(cls, whole: Array) -> _Mask:
        rows = np.flatnonzero(whole.any(1))
        if not rows.size:
            return cls(np.zeros((0, 0), bool), 0, 0)
        band = whole[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(band.any(0))
        return cls(band[:, columns[0] : columns[-1] + 1].copy(), int(rows[0]), int(columns[0]))

    @property
    def box(self) -> list[int]:
        height, width = self.values.shape
        return [self.left, self.top, self.left + width, self.top + height]

    def inside(self, left: int, top: int, right: int, bottom: int) -> Array:
        return self.values[top - self.top : bottom - self.top, left - self.left : right - self.left]


@dataclass(frozen=True)
class Findings:
    """The detections in one image, the best first."""

    classes: Array
    scores: Array
    boxes: Array
    """Rows of two corners, or of a centre, a size and an angle."""
    keypoints: Array
    masks: Sequence[_Mask]

    @classmethod
    def of(cls, answer: Sequence[Mapping[str, Any]]) -> Findings:
        """Read the answer of the `boxes` step."""
        return cls(
            np.array([box["index"] for box in answer], int),
            np.array([box["score"] for box in answer]),
            np.array([box.get("oriented", box["box"]) for box in answer]),
            np.array([box["keypoints"] for box in answer if "keypoints" in box]),
            [_Mask.of(box["mask"]) for box in answer if "mask" in box],
        )

    def above(self, threshold: float) -> Findings:
        count = int((self.scores > threshold).sum())
        return Findings(*(column[:count] for column in vars(self).values()))

    def overlaps(self, truth: Findings, kind: str, is_crowd: Array | bool = False) -> Array:
        """Compare "boxes", "masks" or "keypoints": a row for each here, a column for each true.

        The overlap with a crowd is the share of the detection that lies in it.
        """
        if not (len(self.scores) and len(truth.scores)):
            return np.zeros((len(self.scores), len(truth.scores)))
        with np.errstate(all="ignore"):
            if kind == "keypoints":
                overlaps = _of_keypoints(self, truth)
            else:
                overlaps = (_of_masks if kind == "masks" else _of_boxes)(self, truth, is_crowd)
        return np.nan_to_num(overlaps).clip(0, 1)

    def matches(self, truth: Findings, kind: str) -> Matches:
        return Matches.of(truth.classes, self.classes, self.scores, self.overlaps(truth, kind))


def _common(these: Array, those: Array) -> Array:
    """Return the two corners of what each pair of boxes has in common."""
    starts = np.maximum(these[:, None, :2], those[:, :2])
    return np.concatenate([starts, np.minimum(these[:, None, 2:], those[:, 2:])], axis=2)


def _areas(boxes: Array) -> Array:
    is_oriented = boxes.shape[-1] == 5
    sides = boxes[..., 2:4] if is_oriented else boxes[..., 2:] - boxes[..., :2]
    return sides.clip(0).prod(-1)


def _of_boxes(found: Findings, truth: Findings, is_crowd: Array | bool) -> Array:
    if truth.boxes.shape[1] == 5:
        return gaussian_iou(found.boxes, truth.boxes)
    common = _areas(_common(found.boxes, truth.boxes))
    either = _areas(found.boxes)[:, None] + np.where(is_crowd, 0, _areas(truth.boxes) - common)
    # Clipping may leave a box no area. Then only its place tells whether it is the same.
    is_near = np.abs(found.boxes[:, None] - truth.boxes).max(2) < 1
    return np.where(either == 0, is_near, common / either)


def _of_masks(found: Findings, truth: Findings, is_crowd: Array | bool) -> Array:
    shared = _common(*(np.array([mask.box for mask in each.masks]) for each in (found, truth)))
    common = np.zeros(shared.shape[:2])
    for row, column in zip(*np.nonzero(_areas(shared)), strict=True):
        one, other = (
            m.inside(*shared[row, column]) for m in (found.masks[row], truth.masks[column])
        )
        common[row, column] = np.count_nonzero(one & other)
    own, true = (np.array([mask.values.sum() for mask in each.masks]) for each in (found, truth))
    either = own[:, None] + np.where(is_crowd, 0, true - common)
    return np.where(either == 0, _of_boxes(found, truth, is_crowd), common / either)


def _of_keypoints(found: Findings, truth: Findings) -> Array:
    """Return COCO's keypoint similarity, in which a point counts as much as it is visible."""
    own, true = found.keypoints[:, None], truth.keypoints[None]
    squares = np.square(own[..., :2] - true[..., :2]).sum(-1)
    areas = np.maximum(_areas(truth.boxes), 1)[:, None]
    similarity = np.exp(-squares / (2 * _KEYPOINT_SPREAD**2 * areas))
    if true.shape[-1] == 2:
        return similarity.mean(-1)
    seen, truly_seen = own[..., 2].clip(0, 1), true[..., 2].clip(0, 1)
    similarity *= np.abs(seen - truly_seen) <= _SAME_VISIBILITY
    return np.average(similarity, -1, np.maximum(seen, truly_seen) + _TINY)


def disagreement(images: Iterable[tuple[Findings, Findings]], kinds: Sequence[str]) -> float:
    """Return how far the detections of each side are from the nearest of the other, from 0 to 1.

    Unlike mAP it moves smoothly, and means something on one image. A detection counts by its score.
    """
    lost, total = 0.0, 1.0  # So that a lone weak box cannot be all that counts.
    for truth, found in images:
        apart = sum(1 - found.overlaps(truth, kind) for kind in kinds)
        gaps = np.abs(found.scores[:, None] - truth.scores)
        gaps[found.classes[:, None] != truth.classes] = 1
        for scores, costs in (
            (found.scores, gaps + found.scores[:, None] * apart),
            (truth.scores, (gaps + truth.scores * apart).T),
        ):
            lost += np.minimum(costs.min(1, initial=np.inf), scores).sum()
            total += scores.sum()
    return float(lost / total)

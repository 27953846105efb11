"""Mean average precision at overlaps from 0.5 to 0.95, as COCO defines it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.spec import Array

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """Which detections of one image are right."""

    true_classes: Array
    classes: Array
    scores: Array
    is_right: Array
    """For each detection, whether it is right at each overlap."""

    @classmethod
    def of(cls, true_classes: Array, classes: Array, scores: Array, overlaps: Array) -> Matches:
        """Give each detection, the best first, the free object of its class that it overlaps most.

        `overlaps` has a row for each detection and a column for each true object.
        """
        overlaps = np.where(classes[:, None] == true_classes, np.nan_to_num(overlaps), 0)
        is_right = np.zeros((len(scores), len(_OVERLAPS)), bool)
        is_free = np.ones((len(_OVERLAPS), len(true_classes)), bool)
        order = np.argsort(-scores, kind="stable")
        for row in order[overlaps.max(1, initial=0)[order] >= _OVERLAPS[0]]:
            offered = is_free * overlaps[row]
            is_right[row] = offered.max(1) >= _OVERLAPS
            is_free[is_right[row], offered.argmax(1)[is_right[row]]] = False
        return cls(true_classes, classes, scores, is_right)


def mean_average_precision(images: Sequence[Matches]) -> float:
    """Return the mean over the classes that have true objects, of which there must be one."""
    true_classes, classes, scores, is_right = (
        np.concatenate(column) for column in zip(*(vars(i).values() for i in images), strict=True)
    )
    order = np.argsort(-scores, kind="stable")
    classes, is_right = classes[order], is_right[order]
    each = [
        _average_precision(column, count)
        for label, count in zip(*np.unique(true_classes, return_counts=True), strict=True)
        for column in is_right[classes == label].T
    ]
    return float(np.mean(each))


def _average_precision(is_right: Array, objects: int) -> float:
    """Return the mean over the recalls of the best precision at that recall or a higher one."""
    found = np.cumsum(is_right)
    precisions = np.append(found / np.arange(1, len(found) + 1), 0)
    best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(best_from_here[np.searchsorted(found / objects, _RECALLS)].mean())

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
    """Of the objects that must be found."""
    classes: Array
    scores: Array
    is_right: Array
    """For each detection, whether it is right at each overlap."""
    is_excused: Array
    """Likewise, whether it found only an optional object, and so is neither right nor wrong."""

    @classmethod
    def of(
        cls,
        true_classes: Array,
        classes: Array,
        scores: Array,
        overlaps: Array,
        is_optional: Array | bool = False,
        is_crowd: Array | bool = False,
    ) -> Matches:
        """Give each detection, the best first, the free object of its class that it overlaps most.

        `overlaps` has a row for each detection and a column for each true object. An optional
        object is taken only where no other fits. A crowd is optional, and always stays free.
        """
        overlaps = np.where(classes[:, None] == true_classes, np.nan_to_num(overlaps), 0)
        is_single = ~np.broadcast_to(is_crowd, true_classes.shape)
        is_needed = is_single & np.logical_not(is_optional)
        is_right, is_excused = np.zeros((2, len(scores), len(_OVERLAPS)), bool)
        is_free = np.ones((len(_OVERLAPS), len(true_classes)), bool)
        order = np.argsort(-scores, kind="stable")
        for row in order[overlaps.max(1, initial=0)[order] >= _OVERLAPS[0]]:
            fits = is_free & (overlaps[row] >= _OVERLAPS[:, None])
            offered = fits * (overlaps[row] + is_needed)
            # Of two that fit equally well, COCO takes the later.
            best, has_one = -1 - offered[:, ::-1].argmax(1), fits.any(1)
            is_right[row], is_excused[row] = has_one & is_needed[best], has_one & ~is_needed[best]
            is_taken = has_one & is_single[best]
            is_free[is_taken, best[is_taken]] = False
        return cls(true_classes[is_needed], classes, scores, is_right, is_excused)


@dataclass(frozen=True)
class _Curve:
    """The detections of one class, the best first."""

    true_images: Array
    """The image of each true object."""
    images: Array
    """The image of each detection."""
    ranks: Array
    """Of the few detections that matched at any overlap. Precision peaks only at those."""
    is_right: Array
    """A row for each overlap, and a column for each of `ranks`."""
    is_excused: Array

    def average_precisions(self, counts: Array) -> Array:
        """Return the mean over the recalls of the best precision at that recall or a higher one."""
        if not (objects := counts[self.true_images].sum()):
            return np.full(len(_OVERLAPS), np.nan)
        weights = counts[self.images]
        own, judged = weights[self.ranks], weights.cumsum()[self.ranks]
        found = (self.is_right * own).cumsum(1)
        if self.is_excused.any():
            judged = judged - (self.is_excused * own).cumsum(1)
        precisions = np.zeros((len(_OVERLAPS), len(own) + 1))
        np.divide(found, np.maximum(judged, 1), out=precisions[:, :-1])
        best_from_here = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]
        reached = np.array([recalls.searchsorted(_RECALLS) for recalls in found / objects])
        return np.take_along_axis(best_from_here, reached, 1).mean(1)


class Curves:
    """The matches of many images, sorted once so that any resample of them is quick to score."""

    def __init__(self, images: Sequence[Matches]) -> None:
        true_classes, classes, scores, is_right, is_excused = (
            np.concatenate(column)
            for column in zip(*(vars(i).values() for i in images), strict=True)
        )
        numbers = np.arange(len(images))
        true_owners = numbers.repeat([len(image.true_classes) for image in images])
        owners = numbers.repeat([len(image.classes) for image in images])
        order = np.lexsort((-scores, classes))
        self.classes, self.objects = np.unique(true_classes, return_counts=True)
        """The classes that have true objects, and how many."""
        bounds = classes[order].searchsorted([self.classes, self.classes + 1])
        self._curves = []
        for label, start, end in zip(self.classes, *bounds, strict=True):
            rows = order[start:end]
            ranks = np.flatnonzero((is_right[rows] | is_excused[rows]).any(1))
            verdicts = (table[rows[ranks]].T.copy() for table in (is_right, is_excused))
            self._curves.append(
                _Curve(true_owners[true_classes == label], owners[rows], ranks, *verdicts)
            )

    def average_precisions(self, counts: Array) -> Array:
        """Return a row for each class and a column for each overlap, with NaN for no objects.

        Each image counts as often as `counts` says.
        """
        each = [curve.average_precisions(counts) for curve in self._curves]
        return np.reshape(each, (-1, len(_OVERLAPS)))


def mean_average_precision(images: Sequence[Matches]) -> float:
    """Return the mean over the classes that have true objects, of which there must be one."""
    return float(Curves(images).average_precisions(np.ones(len(images), int)).mean())

"""Compares two lists of detections, in any order, since rounding may swap two close scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Box = Mapping[str, Any]

_PLACES = ("box", "oriented", "corners", "keypoints")
_OF_A_COORDINATE = 1e-4
_OF_A_MASK = 0.005
"""Moving a mask of 100 by 100 pixels by one pixel changes four times that."""


@dataclass(frozen=True)
class Closeness:
    """How close two detections must be to count as one."""

    score: float = 1e-4
    pixels: float = 0.01

    def unmatched(self, got: Sequence[Box], wanted: Sequence[Box]) -> tuple[list[Box], list[Box]]:
        """Return those of each list that have no partner in the other."""
        spare, lacking = list(got), []
        for box in wanted:
            partners = (n for n, other in enumerate(spare) if not self.difference(other, box))
            if (partner := next(partners, None)) is None:
                lacking.append(box)
            else:
                del spare[partner]
        return spare, lacking

    def is_among(self, box: Box, others: Sequence[Box]) -> bool:
        return any(not self.difference(other, box) for other in others)

    def difference(self, got: Box, wanted: Box) -> str:
        """Return the first key of `wanted` under which the two differ, or else ""."""
        for key in ("label", "index"):
            if key in wanted and got.get(key) != wanted[key]:
                return key
        if not abs(got["score"] - wanted["score"]) <= self.score:
            return "score"
        for key in _PLACES:
            if key in wanted and not self._is_same_place(key, got.get(key, ()), wanted[key]):
                return key
        if "mask" in wanted and not _is_same_mask(got.get("mask", ()), wanted["mask"]):
            return "mask"
        return ""

    def _is_same_place(self, key: str, got: Any, wanted: Any) -> bool:
        left, right = np.asarray(got, float), np.asarray(wanted, float)
        limits = np.full(right.shape, self.pixels + _OF_A_COORDINATE * np.abs(right).max())
        if key == "keypoints":
            limits[:, 2:] = self.score
        return left.shape == right.shape and bool((np.abs(left - right) <= limits).all())


def share_unmatched(got: Sequence[Box], wanted: Sequence[Box]) -> float:
    return max(map(len, Closeness().unmatched(got, wanted))) / max(len(got), len(wanted), 1)


def in_words(
    got: Sequence[Box], wanted: Sequence[Box], closeness: Closeness, other: str = "the framework"
) -> str:
    """Describe the first detection that has no partner. `wanted` are those of `other`."""
    spare, lacking = closeness.unmatched(got, wanted)
    if not (spare and lacking):
        whose = f"{other} lacks" if spare else f"it lacks {other}'s"
        first = _named((spare or lacking)[0])
        return f"it has {len(got)} boxes for {len(wanted)}, and {whose} {first}"
    nearest = min(spare, key=lambda box: np.abs(np.subtract(box["box"], lacking[0]["box"])).max())
    key = closeness.difference(nearest, lacking[0])
    return f"its {_named(nearest)} is {other}'s {_named(lacking[0])} with another {key}"


def _named(box: Box) -> str:
    return f"{box.get('label')} ({box['score']:.4f}) at {np.round(box['box'], 2).tolist()}"


def _is_same_mask(got: Any, wanted: Any) -> bool:
    if np.shape(got) != np.shape(wanted):
        return False
    return bool(np.count_nonzero(got != wanted) <= _OF_A_MASK * np.count_nonzero(wanted))

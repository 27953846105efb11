"""Measures how far two answers are apart, and whether rounding alone explains that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from onnxport._runner import data, pipeline
from onnxport.answers import boxes
from onnxport.comparing import measures
from onnxport.spec import Array

Answer = Mapping[str, Any]

_NUMBERS = 1e-4
"""The allowed error, as a share of the largest number. `Ties` may excuse more."""
_PIXELS = 0.01
_FINDINGS = ("text", "polygons", "entities", "boxes")
_SAME_REGION = 0.5
"""The overlap from which two regions count as one, as in the benchmarks of text detection."""
ROUNDING_MARGIN = 4
"""Rounding explains a difference of up to so many times what it is seen to change by itself."""
_TIE_SHIFT = 1e-6
_ON_AN_OUTLINE = 1e-3
"""Of a pixel. Positions in a large image are only so exact in float32."""
_LARGE_OUTPUT = 2**22
_NOISE_OF_A_SCORE = 1e-3
"""At most. The noise of a detector's outputs is that of its coordinates, which are far larger."""


class Differs(Exception):
    """The file's steps do not give what the framework does. The message says where and how."""


@dataclass(frozen=True)
class Difference:
    key: str
    share: float
    """How much of the answer differs, from 0 to 1."""
    text: str


def differences(own: Answer, reference: Answer) -> list[Difference]:
    """Return a difference for each key under which the runner's answer is not the reference's."""
    found = []
    for key, wanted in reference.items():
        if key not in own:
            found.append(Difference(key, 1.0, f"the answer has no {key}"))
        elif share := _SHARES.get(key, _share_unlike)(own[key], wanted):
            found.append(Difference(key, share, _words(key, share, own[key], wanted)))
    return found


def is_empty(answer: Answer) -> bool:
    """Return whether the answer has no finding, such as a text or a box.

    Two empty answers agree, whatever the last step would have made of a finding.
    """
    has_empty_mask = "mask" in answer and not np.any(answer["mask"])
    return has_empty_mask or any(not len(answer[key]) for key in _FINDINGS if key in answer)


def _words(key: str, share: float, got: Any, wanted: Any) -> str:
    if isinstance(wanted, str | int | float | None):
        return f"{key} is {got!r}, and the framework's is {wanted!r}"
    if key == "boxes":
        return boxes.in_words(got, wanted, boxes.Closeness())
    if key == "mask" and np.shape(got) != np.shape(wanted):
        return f"mask has the shape {list(np.shape(got))}, not {list(np.shape(wanted))}"
    return f"{share * 100:.3g}% of the {key} differs"


def _share_unlike(got: Any, wanted: Any) -> float:
    """Return how much of two values differs, from 0 to 1."""
    if isinstance(wanted, Mapping):
        is_mapping = isinstance(got, Mapping)
        return max((d.share for d in differences(got, wanted)), default=0.0) if is_mapping else 1.0
    if isinstance(wanted, str | None) or isinstance(got, str | None):
        return float(got != wanted)
    if isinstance(wanted, list | tuple) and not (len(wanted) and len(got)):
        return float(len(wanted) != len(got))
    if isinstance(wanted, list | tuple) and not all(isinstance(n, int | float) for n in wanted):
        pairs = zip(got, wanted, strict=False)
        return (
            float(np.mean([_share_unlike(*pair) for pair in pairs]))
            if len(got) == len(wanted)
            else 1.0
        )
    left, right = np.asarray(got), np.asarray(wanted)
    if left.shape != right.shape or not right.size:
        return float(left.shape != right.shape)
    if "f" not in (left.dtype.kind, right.dtype.kind):
        return float(np.mean(left != right))
    limit = _NUMBERS * float(np.abs(right[np.isfinite(right)]).max(initial=0))
    return 1 - float(np.mean(np.isclose(left, right, rtol=0, atol=limit, equal_nan=True)))


def _share_of_text(got: str, wanted: str) -> float:
    return 1 - SequenceMatcher(None, got, wanted, autojunk=False).ratio()


def _share_of_polygons(got: Sequence[Any], wanted: Sequence[Any]) -> float:
    """Return the share of polygons without a match, in any order and from any corner."""
    if not (got and wanted):
        return float(bool(got or wanted))
    bounds, matched = _boxes(got), 0
    for polygon, box in zip(wanted, _boxes(wanted), strict=True):
        near = np.flatnonzero(np.abs(bounds - box).max(1) <= _PIXELS).tolist()
        matched += any(_has_the_same_corners(got[index], polygon) for index in near)
    return 1 - matched / max(len(got), len(wanted))


def _has_the_same_corners(one: Any, other: Any) -> bool:
    gaps = np.abs(np.reshape(one, (-1, 1, 2)) - np.reshape(other, (1, -1, 2))).max(2)
    return bool(max(gaps.min(0).max(), gaps.min(1).max()) <= _PIXELS)


def _boxes(polygons: Sequence[Any]) -> Array:
    corners = (np.reshape(polygon, (-1, 2)) for polygon in polygons)
    return np.array([[*points.min(0), *points.max(0)] for points in corners], float)


_SHARES: dict[str, Callable[[Any, Any], float]] = {
    "text": _share_of_text,
    "polygons": _share_of_polygons,
    "boxes": boxes.share_unmatched,
}


def task_measure(answer: Answer) -> tuple[str, Callable[[Answer, Answer], float]] | None:
    """Return the name and the function of the measure that suits such answers. 1 is the best."""
    return next((_MEASURES[key] for key in _MEASURES if key in answer), None)


def _dice(expected: Answer, actual: Answer) -> float:
    """Return the mean Dice score of two masks, or r2 if they hold floats.

    Masks of 0 and 1 may have channels, and then each counts as a label of its own.
    """
    left, right = expected["mask"], actual["mask"]
    if left.dtype.kind == "f":
        rows = [measures.Pair(left.reshape(-1, 1), right.reshape(-1, 1))]
        return measures.agreement("r2", rows) or 0.0
    if expected.get("has_channels"):
        planes = zip(np.moveaxis(left, -1, 0), np.moveaxis(right, -1, 0), strict=True)
        return measures.mean_dice((one > 0, other > 0) for one, other in planes)
    labels = np.setdiff1d(np.union1d(left, right), [0])
    return measures.mean_dice((left == label, right == label) for label in labels)


def _found_again(expected: Answer, actual: Answer) -> float:
    """Return the F1 of the regions, matched by their bounding boxes."""
    if not (expected["polygons"] and actual["polygons"]):
        return float(expected["polygons"] == actual["polygons"])
    left, right = _boxes(expected["polygons"])[:, None], _boxes(actual["polygons"])[None]
    sides = np.minimum(left[..., 2:], right[..., 2:]) - np.maximum(left[..., :2], right[..., :2])
    common = sides.clip(0).prod(-1)
    areas = sum((each[..., 2:] - each[..., :2]).prod(-1) for each in (left, right))
    is_same = common >= _SAME_REGION * (areas - common)
    return float((is_same.any(0).sum() + is_same.any(1).sum()) / sum(is_same.shape))


_MEASURES: dict[str, tuple[str, Callable[[Answer, Answer], float]]] = {
    "index": ("top1", lambda one, other: float(one["index"] == other["index"])),
    "embedding": ("cosine", lambda a, b: measures.cosine(a["embedding"], b["embedding"])[0]),
    "text": ("characters", lambda one, other: 1 - _share_of_text(one["text"], other["text"])),
    "answer": ("characters", lambda one, other: 1 - _share_of_text(one["answer"], other["answer"])),
    "polygons": ("regions", _found_again),
    "mask": ("dice", _dice),
}


@dataclass(frozen=True)
class Ties:
    """Tells whether rounding alone explains how an answer differs from the framework's."""

    steps: pipeline.Pipeline
    state: data.Data
    """The state just after the network ran."""
    noise: float
    """How far the file's outputs were seen to be from the model's."""

    def unexplained(self, own: Answer, reference: Answer) -> list[Difference]:
        """Return the differences that are larger than what rounding does to the answer."""
        if "boxes" in own and "boxes" in reference:
            return self._unexplained_boxes(own["boxes"], reference["boxes"])
        if "mask" in own and own["mask"].shape == np.shape(reference.get("mask", ())):
            is_tied = self._between_neighbours(own["mask"])
            reference = {**reference, "mask": np.where(is_tied, own["mask"], reference["mask"])}
        found = differences(own, reference)
        moved = (
            [d for other in self._with_noise() for d in differences(other, own)] if found else []
        )
        return [
            difference
            for difference in found
            if all(
                difference.share > ROUNDING_MARGIN * d.share
                for d in moved
                if d.key == difference.key
            )
        ]

    def _unexplained_boxes(
        self, got: Sequence[boxes.Box], wanted: Sequence[boxes.Box]
    ) -> list[Difference]:
        """Excuse, one by one, each box that rounding alone makes come or go."""
        is_shares = self.steps.steps[-1].to_dict().get("form") == "shares"
        enlarged = max(self.state.original_size) if is_shares else 1 / min(self.state.scale)
        noise, strict = min(self.noise, _NOISE_OF_A_SCORE), boxes.Closeness()
        close = boxes.Closeness(
            strict.score + ROUNDING_MARGIN * noise,
            strict.pixels + ROUNDING_MARGIN * self.noise * enlarged,
        )
        spare, lacking = close.unmatched(got, wanted)
        if any("mask" in box for box in lacking):
            spare, lacking = close.unmatched(got, self._with_own_ties(wanted, close))
        for other in replace(self, noise=noise)._with_noise() if spare or lacking else ():
            spare = [box for box in spare if close.is_among(_place_of(box), other["boxes"])]
            lacking = [box for box in lacking if not close.is_among(box, other["boxes"])]
            # One whose mask alone differs stands in both lists, and both are excused together.
            if not lacking and all(close.is_among(_place_of(box), wanted) for box in spare):
                spare = spare[: max(len(got) - len(wanted), 0)]
        share = max(len(spare), len(lacking)) / max(len(got), len(wanted), 1)
        return [Difference("boxes", share, boxes.in_words(got, wanted, close))] if share else []

    def _with_own_ties(
        self, wanted: Sequence[boxes.Box], close: boxes.Closeness
    ) -> list[boxes.Box]:
        """Give each mask the steps' own value where a pixel lies exactly on its outline."""
        low, own, high = (
            self.steps.finish(replace(self.state, tie_shift=shift))["boxes"]
            for shift in (-_ON_AN_OUTLINE, 0.0, _ON_AN_OUTLINE)
        )

        def settled(box: boxes.Box) -> boxes.Box:
            for more, found, fewer in zip(low, own, high, strict=True):
                is_alike = np.shape(found.get("mask", 0)) == np.shape(box.get("mask", 0)) != ()
                if is_alike and not close.difference(found, _place_of(box)):
                    is_tied = more["mask"] != fewer["mask"]
                    return {**box, "mask": np.where(is_tied, found["mask"], box["mask"])}
            return box

        return list(map(settled, wanted))

    def _between_neighbours(self, mask: Array) -> Array:
        """Mark the elements of a mask that lie exactly between two cells which differ.

        They may be half of all those on an outline, so they are excused one by one. By their number
        alone they would also excuse a mask that is shifted.
        """
        is_tied = np.zeros(mask.shape, bool)
        if any(step.to_dict().get("filter") == "nearest" for step in self.steps.steps):
            rank = self.state.values.ndim - 2
            for shift in itertools.product((-_TIE_SHIFT, _TIE_SHIFT), repeat=rank):
                is_tied |= self.steps.finish(replace(self.state, tie_shift=shift))["mask"] != mask
        return is_tied

    def _with_noise(self) -> Iterator[Answer]:
        """Yield the answers that result if the network's output moves by its rounding noise."""
        output, rng = self.state.values, np.random.default_rng(0)
        if output.dtype.kind != "f":
            return
        reach = 2 * self.noise + 4 * np.spacing(np.abs(output))
        for _ in range(2 if output.size > _LARGE_OUTPUT else 8):
            moves = reach * (2 * rng.random(output.shape, np.float32) - 1)
            for values in (output + moves, output - moves):
                yield self.steps.finish(replace(self.state, values=values))


def _place_of(box: boxes.Box) -> boxes.Box:
    return {key: value for key, value in box.items() if key != "mask"}

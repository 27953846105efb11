"""Dice and IoU of masks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import data, network, pipeline, step
from onnxport._runner.steps.masks import Argmax, LookUp
from onnxport._support import context
from onnxport.errors import InputError, listing
from onnxport.evaluating import classes
from onnxport.evaluating.examples import counted, some
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.evaluating.tasks import image_files
from onnxport.evaluating.tasks.mask_files import WHITE, MaskFile, is_volume
from onnxport.evaluating.tasks.mask_folders import MaskedData, masked_data_in
from onnxport.spec import Array

_BACKGROUND = {"background", "bg", "clearlabel", "unlabeled", "unlabelled", "none", "0"}
_VOID = {"ignore", "void"}
_MAKING_LABELS = ("argmax", "threshold", "one_hot", "look_up")
_VOXELS_AT_ONCE = 2**20
_BY_NUMBER = "The model does not name its classes. They are taken to be numbered as in the masks."
_RENAME = "Give --labels a file with the data's name for each of the model's classes, in order."


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    return Segmentation(masked_data_in(path, steps), steps, classes.names_in(metadata))


class Segmentation(Task[Array]):
    """An outcome has a column for each class, and counts its right, marked and true pixels."""

    metrics = (Metric("dice"), Metric("iou"))

    def __init__(self, found: MaskedData, steps: pipeline.Pipeline, names: Sequence[str]) -> None:
        self._notes, self._present = list(found.notes), set[int]()
        self.examples = some(self._examples(found, steps), found.pairs[0].mask)
        turning = [one for one in steps.steps if one.kind in _MAKING_LABELS]
        self._last = turning[-1] if turning else None
        # A table makes labels of its own from the channels that the names are for.
        self._names = [] if isinstance(self._last, LookUp) else list(names)
        self._is_named = bool(found.regions)
        self._classes, self._void = self._classes_of(found.regions)
        self._indices: list[int] = []
        count, images = len(self._classes), counted(self.examples, steps)
        noun = "volume" if is_volume(found.pairs[0].mask) else "image"
        self.description = (
            f"{images.replace('input', noun)} with masks of {count} class{'es' * (count > 1)}"
        )

    def _examples(self, found: MaskedData, steps: pipeline.Pipeline) -> Iterator[Example]:
        """Read each mask once, since only all together show what a value such as 255 means."""
        displaced = []
        for number, pair in enumerate(found.pairs):
            context.progress(context.Advance.of("Reading the masks", number, len(found.pairs)))
            mask = MaskFile(pair.mask, pair.images[0])
            labels = mask.labels()
            self._present.update(np.unique(labels).tolist())
            source: Any = pair.images if len(pair.images) > 1 else pair.images[0]
            if steps.steps[0].kind == "decode_image":
                size = labels.shape[1], labels.shape[0]
                source, _ = image_files.as_annotated(pair.images[0], steps, size)
            displaced += [pair.mask.name] * mask.is_displaced
            yield Example(pair.name, source, mask)
        if displaced:
            self._notes.append(
                f"By their headers, {len(displaced)} of the masks lie elsewhere than their images. "
                f"They are compared voxel by voxel: {listing(displaced, 3)}."
            )

    def _classes_of(
        self, regions: Mapping[str, list[int]]
    ) -> tuple[dict[str, list[int]], list[int]]:
        """Return the values of each class but the background, and the values that do not count."""
        present, named = self._present, {value for values in regions.values() for value in values}
        void = [v for name, own in regions.items() if classes.folded(name) in _VOID for v in own]
        if WHITE in present - named and present <= {0, WHITE} and named <= {0, 1}:
            name = next((name for name, values in regions.items() if values == [1]), str(WHITE))
            self._is_named = bool(regions) and name != str(WHITE)
            return {name: [WHITE]}, []
        if WHITE in present - named and len(self._names) <= WHITE:
            void.append(WHITE)
            self._notes.append(f"Pixels with the value {WHITE} are not scored.")
        if regions and (nameless := present - named - {0, *void}):
            raise InputError(
                f"The masks hold the values {listing(sorted(nameless))}, and the data names only "
                f"{listing(f'{name} {values}' for name, values in regions.items())}.",
                "Name each value.",
            )
        zero = (
            self._names[0] if len(self._names) > 1 and self._last_is("argmax", "one_hot") else "0"
        )
        has_zero = not (_is_background(zero) or classes.are_unnamed({0: zero}))
        own = regions or {str(value): [value] for value in sorted(present)}
        kept = {
            name: values
            for name, values in own.items()
            if present.intersection(values).difference(void)
            and (values != [0] or (not _is_background(name) if regions else has_zero))
        }
        if not kept:
            raise InputError(
                "The masks hold only background.", "Check that they are the right ones."
            )
        return kept, void

    def _last_is(self, *kinds: str) -> bool:
        return self._last is not None and self._last.kind in kinds

    def steps_for(self, steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
        own = super().steps_for(steps, calls)
        own[-1:-1] = [Argmax()] * self._last_is("one_hot")
        first = next((n for n, one in enumerate(own) if isinstance(one, Argmax)), None)
        return own if first is None else [*own[:first], _Counting(), *own[first + 1 :]]

    def _match(self, channels: int, count: int) -> list[int]:
        """Return the model's label for each class, or its channel if its masks may overlap."""
        names, overlap = self._names, channels > 1
        if self._last_is("threshold") and not overlap:
            names, count = ["background", *names] if len(names) == 1 else names, 2
        count = channels if overlap else count or len(names)
        gives = set(range(count or 2**16))
        if isinstance(self._last, LookUp) and not overlap:
            gives = {int(value) for value in self._last.table[0]}
        is_named = not classes.are_unnamed(dict(enumerate(names)))
        values = [own[0] for own in self._classes.values() if len(own) == 1]
        if is_named and self._is_named:
            found = classes.by_name(self._classes, names)
            indices = [found[name] for name in self._classes if name in found]
        elif overlap and not (names and _is_background(names[0]) and is_named):
            indices = []
        else:
            indices = [1] if values == [WHITE] and count in (0, 2) else values
        if len(indices) == len(self._classes) and gives.issuperset(indices):
            if self._is_named and not is_named and len(gives) > 2:
                self._notes.append(_BY_NUMBER)
            return indices
        own = [
            f"{name!r} {values}" if self._is_named else name
            for name, values in self._classes.items()
        ]
        has = listing((f"{n} {names[n]!r}" if n < len(names) else n for n in sorted(gives)), 10)
        raise InputError(
            f"The masks' classes do not match the model's: {listing(own, 10)}.\n"
            f"The model has {'masks that may overlap' if overlap else 'the classes'}: {has}.",
            'Give the values of each in a dataset.json, like {"labels": {"core": [2, 3]}}. '
            * overlap
            + (_RENAME if is_named or overlap else "Number the masks as the model does."),
        )

    def outcome(self, example: Example, answer: data.Answer | None) -> Array:
        truth = example.truth.labels().squeeze()
        tally = np.zeros((3, len(self._classes)), np.int64)
        true = _histogram(truth)
        true[self._void] = 0
        tally[2] = [true[values].sum() for values in self._classes.values()]
        if answer is None:
            return tally
        marked = answer["mask"].squeeze()
        _require_labels(marked, truth, example)
        channels = marked.shape[-1] if marked.ndim > truth.ndim else 1
        self._indices = self._indices or self._match(channels, answer.get("classes", 0))
        for n, (index, values) in enumerate(
            zip(self._indices, self._classes.values(), strict=True)
        ):
            under = _histogram(truth[marked[..., index] > 0 if channels > 1 else marked == index])
            under[self._void] = 0
            tally[:2, n] = under[values].sum(), under.sum()
        return tally

    def figures(self, outcomes: Sequence[Array], counts: Array) -> dict[str, float]:
        tallies, _, each = _table(outcomes)
        weights = counts * ~np.isnan(each)
        right, marked, true = np.tensordot(counts, tallies, 1)
        if not weights.any():
            return {"dice": np.nan, "iou": np.nan}
        overlaps = right[true > 0] / (marked + true - right)[true > 0]
        dice = np.average(np.nan_to_num(each), weights=weights)
        return {"dice": float(dice), "iou": float(overlaps.mean())}

    def by_class(self, outcomes: Sequence[Array]) -> dict[str, tuple[float, int]]:
        _, dice, _ = _table(outcomes)
        return {
            self._name_of(n): (float(np.nanmean(column)), int(count))
            for n, column in enumerate(dice.T)
            if (count := np.isfinite(column).sum())
        }

    def _name_of(self, position: int) -> str:
        name = list(self._classes)[position]
        if self._is_named or not self._indices or not self._names:
            return name
        index = self._indices[position] if len(self._names) > 1 else 0
        return self._names[index] if index < len(self._names) else name

    def notes(self, outcomes: Sequence[Array]) -> list[str]:
        empty = int(np.isnan(_table(outcomes)[2]).sum())
        note = f"{empty:,} of the masks are empty. What is marked there lowers iou, and not dice."
        return self._notes + [note] * bool(empty)

    def in_words(self, outcome: Array) -> str:
        if outcome[2].any():
            return f"Dice {self.quality(outcome):.3f}"
        return "something marked" if outcome[1].any() else "nothing marked"

    def quality(self, outcome: Array) -> float:
        return (
            float(np.nanmean(_dice(outcome))) if outcome[2].any() else float(not outcome[1].any())
        )


@dataclass(frozen=True, kw_only=True)
class _Counting(Argmax):
    """Also tells among how many classes it chose."""

    def apply(self, data: data.Data) -> None:
        data.marks["classes"] = data.values.shape[1]
        super().apply(data)


def _is_background(name: str) -> bool:
    return classes.folded(name) in _BACKGROUND | _VOID


def _require_labels(marked: Array, truth: Array, example: Example) -> None:
    if marked.shape[: truth.ndim] != truth.shape or marked.ndim > truth.ndim + 1:
        raise InputError(
            f"{example.truth.path} has the shape {list(truth.shape)}, and the model's mask for "
            f"{example.name} has {list(marked.shape)}.",
            "Give one label for each pixel of the image.",
        )
    if marked.dtype.kind == "f" and (marked % 1).any():
        raise InputError(
            "The model gives an image of values, not of classes, so it has no Dice.",
            "If it segments, export it with a last step that takes the argmax or a threshold.",
        )


def _histogram(labels: Array) -> Array:
    """Count each value, in parts, since `bincount` copies what it counts into 64 bits."""
    flat, counts = labels.ravel("K"), np.zeros(2**16, np.int64)
    for start in range(0, len(flat), _VOXELS_AT_ONCE):
        part = np.bincount(flat[start : start + _VOXELS_AT_ONCE])
        counts[: len(part)] += part
    return counts


def _dice(tallies: Array) -> Array:
    """Return NaN for a class that the true mask lacks."""
    right, marked, true = np.moveaxis(tallies, -2, 0)
    return 2 * right / np.where(true, marked + true, np.nan)


@remembering
def _table(outcomes: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Return the outcomes as one array, the Dice of each class in each, and each one's mean."""
    dice = _dice(tallies := np.stack(list(outcomes)))
    present = np.isfinite(dice).sum(1)
    return tallies, dice, np.nansum(dice, 1) / np.where(present, present, np.nan)

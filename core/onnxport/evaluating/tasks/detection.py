"""Mean average precision of boxes, as COCO defines it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxport._runner import data, network, pipeline, step
from onnxport._runner.steps.detection import Boxes
from onnxport.comparing.average_precision import Curves, Matches
from onnxport.comparing.detections import Findings
from onnxport.errors import InputError, listing
from onnxport.evaluating import classes
from onnxport.evaluating.examples import counted
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.evaluating.tasks import detection_coco, detection_yolo, image_files
from onnxport.evaluating.tasks.detection_truth import Annotations, Thing
from onnxport.spec import Array

_LOW_THRESHOLD = 0.001
_MOST_OF_A_CLASS = 100
"""COCO scores no more detections of one class in one image."""


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    return Detection(_annotations_in(path, steps), steps, classes.names_in(metadata))


def _annotations_in(path: Path, steps: pipeline.Pipeline) -> Annotations:
    keypoints = cast(Boxes, steps.steps[-1]).keypoints
    if path.is_dir():
        if not (file := detection_yolo.find_yaml(path)) and (
            found := detection_yolo.read_folder(path, steps, keypoints)
        ):
            return found
        path = file or image_files.find_json(path, "instances") or path
    if path.is_file() and path.suffix.lower() in detection_yolo.YAML:
        return detection_yolo.read_yaml(path, steps, keypoints)
    if path.is_file() and path.suffix.lower() == ".json":
        return detection_coco.read_coco(image_files.read_json(path), path, steps)
    raise InputError(
        f"The model finds boxes, and {path} has no annotations of boxes.",
        "Name COCO's JSON, YOLO's data.yaml, or a folder with images/ and labels/.",
    )


class Detection(Task[Matches]):
    metrics = (Metric("mAP50-95"), Metric("mAP50"))

    def __init__(self, found: Annotations, steps: pipeline.Pipeline, names: Sequence[str]) -> None:
        self._step = cast(Boxes, steps.steps[-1])
        # A file that finds its boxes by itself has the threshold in its call.
        self._threshold = getattr(steps.inference, "threshold", self._step.threshold)
        self.settings = {"threshold": min(self._threshold, _LOW_THRESHOLD)}
        self.examples, objects = found.examples, Counter[int]()
        for example in found.examples:
            objects.update(thing.label for thing in example.truth if not thing.is_crowd)
            if self._step.oriented:
                _require_rotated(example)
        if not objects:
            raise InputError(
                f"The {counted(found.examples, steps)} have no annotated object.",
                "For YOLO, each images/NAME.jpg needs its labels/NAME.txt.",
            )
        self._indices, note = _matched(found, objects, names or self._step.labels)
        self._names = {
            i: found.names.get(n) or _name(n, self._step) for n, i in self._indices.items()
        }
        self._notes = [note] * bool(note)
        if self._step.keypoints or self._step.masks_output is not None:
            more = "keypoints" if self._step.keypoints else "masks"
            self._notes.append(f"Only the boxes are scored, not the {more}.")
        total, count = objects.total(), len(objects)
        self.description = (
            f"{counted(found.examples, steps)} with {total:,} object{'s' * (total > 1)} "
            f"in {count:,} class{'es' * (count > 1)}"
        )

    def steps_for(self, steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
        *before, last = super().steps_for(steps, calls)
        # The masks of hundreds of weak detections would take most of the time.
        return [*before, replace(cast(Boxes, last), masks_output=None)]

    def outcome(self, example: Example, answer: data.Answer | None) -> Matches:
        seen, kept = Counter[int](), []
        for box in answer["boxes"] if answer else ():
            seen[index := box["index"]] += 1
            if index in self._names and seen[index] <= _MOST_OF_A_CLASS:
                kept.append({key: value for key, value in box.items() if key != "mask"})
        things: list[Thing] = [thing for thing in example.truth if thing.label in self._indices]
        boxes = [thing.oriented if self._step.oriented else thing.box for thing in things]
        labels = np.array([self._indices[thing.label] for thing in things], int)
        truth = Findings(labels, np.ones(len(things)), np.array(boxes), np.empty(0), [])
        found, is_crowd = Findings.of(kept), np.array([thing.is_crowd for thing in things], bool)
        overlaps = found.overlaps(truth, "boxes", is_crowd)
        return Matches.of(labels, found.classes, found.scores, overlaps, is_crowd=is_crowd)

    def figures(self, outcomes: Sequence[Matches], counts: Array) -> dict[str, float]:
        each = _curves(outcomes).average_precisions(counts)
        if not len(each := each[~np.isnan(each[:, 0])]):
            return {metric.name: np.nan for metric in self.metrics}
        return {"mAP50-95": float(each.mean()), "mAP50": float(each[:, 0].mean())}

    def by_class(self, outcomes: Sequence[Matches]) -> dict[str, tuple[float, int]]:
        curves = _curves(outcomes)
        each = curves.average_precisions(np.ones(len(outcomes), int)).mean(1)
        return {
            self._names[index]: (float(value), int(objects))
            for index, value, objects in zip(curves.classes, each, curves.objects, strict=True)
        }

    def notes(self, outcomes: Sequence[Matches]) -> list[str]:
        return self._notes

    def _tally(self, outcome: Matches) -> tuple[Array, Array, int]:
        """Count the right and the false boxes at each overlap, as a user of the file sees them."""
        is_shown = outcome.scores > self._threshold
        right, excused = outcome.is_right[is_shown].sum(0), outcome.is_excused[is_shown].sum(0)
        return right, is_shown.sum() - right - excused, len(outcome.true_classes)

    def in_words(self, outcome: Matches) -> str:
        right, false, objects = self._tally(outcome)
        return f"{right[0]} of {objects} found, {false[0]} false"

    def truth_in_words(self, example: Example) -> str:
        labels = Counter(self._indices[t.label] for t in example.truth if not t.is_crowd)
        return (
            listing(f"{n} {self._names[index]}" for index, n in labels.most_common()) or "nothing"
        )

    def quality(self, outcome: Matches) -> float:
        """Return the mean F1 over the overlaps."""
        right, false, objects = self._tally(outcome)
        total = right + false + objects
        return float(np.where(total, 2 * right / np.maximum(total, 1), 1).mean())


_curves = remembering(Curves)


def _name(index: int, boxes: Boxes) -> str:
    return boxes.labels[index] if index < len(boxes.labels) else str(index)


def _require_rotated(example: Example) -> None:
    if any(t.is_crowd or t.outline is None or len(t.outline) != 4 for t in example.truth):
        raise InputError(
            f"The model finds rotated boxes, and {example.name} has an object that is not one.",
            "Annotate each with four corners: class x1 y1 x2 y2 x3 y3 x4 y4.",
        )


def _matched(
    found: Annotations, used: Collection[int], names: Sequence[str]
) -> tuple[dict[int, int], str]:
    """Return the model's class for each of the data's, and a note if it rests on a convention."""
    own, is_named = found.names, not classes.are_unnamed(dict(enumerate(names)))
    labels, by_name = {own.get(n, "") for n in used}, classes.by_name(set(own.values()), names)
    if labels <= by_name.keys() or (is_named and not classes.are_unnamed(own)):
        # A category without objects need not be one of the model's.
        by_name |= classes.matched(labels, names, len(names))[0]
        return {number: by_name[name] for number, name in own.items() if name in by_name}, ""
    who = "The data does not name its" if is_named else "The model does not name its"
    if not found.numbers_are_indices and len(own) == len(names):
        note = f"{who} classes. The categories are taken to be the model's, in the order of ids."
        return {number: index for index, number in enumerate(sorted(own))}, note
    if min(used) < 0 or (names and max(used) >= len(names)):
        numbers = listing((f"{n} {own.get(n, '')}".strip() for n in sorted(used)[::-1]), 10)
        raise InputError(
            f"The data's classes do not match the model's: {numbers}.\n"
            f"The model has {len(names)} classes, from 0: {classes.shown(names)}.",
            "Name the classes on both sides: in the annotations, and with --labels.",
        )
    note = f"{who} classes, so each number in the annotations is taken as the model's index."
    return {number: number for number in own or range(max(len(names), max(used) + 1))}, note

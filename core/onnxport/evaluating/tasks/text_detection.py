"""H-mean of text regions, by ICDAR 2015's protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import data, pipeline
from onnxport._runner.extras import library
from onnxport.errors import InputError
from onnxport.evaluating.examples import counted
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.evaluating.tasks import detection_coco, image_files
from onnxport.evaluating.tasks.detection_truth import Thing
from onnxport.evaluating.tasks.image_files import numbers
from onnxport.evaluating.tasks.text_annotations import has_data_list, read_data_list
from onnxport.spec import Array

_THRESHOLDS = np.arange(0.3, 0.9, 0.1)
"""The figure is that of the best of these, the last of which is 0.9."""
_OVERLAP = 0.5
_UNITS_PER_PIXEL, _FARTHEST = 2**16, 2**24
"""Clipper takes integers, and ends the process if one is too large."""
_INSTANCE = '{"polygon": [x1, y1, x2, y2, ...], "ignore": false}'


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    file = image_files.find_json(path, "textdet") if path.is_dir() else path
    if not file or file.suffix.lower() != ".json":
        raise InputError(
            f"The model finds text regions, and {path} has no annotations of those.",
            "Name a file such as textdet_test.json, or COCO's JSON with polygons.",
        )
    if not has_data_list(document := image_files.read_json(file)):
        return TextDetection(detection_coco.read_coco(document, file, steps).examples, steps)

    def regions(image: Path, entry: Any) -> tuple[Any, list[Thing]]:
        size = int(entry.get("width") or 0), int(entry.get("height") or 0)
        source, _ = image_files.as_annotated(image, steps, size if all(size) else None)
        return source, list(map(_region, entry["instances"]))

    return TextDetection(read_data_list(document, file, _INSTANCE, regions), steps)


def _region(instance: Any) -> Thing:
    is_ignored = bool(instance.get("ignore"))
    if "polygon" not in instance and "bbox" in instance:
        return Thing(0, numbers(instance["bbox"], 4), is_crowd=is_ignored)
    return Thing.inside(numbers(instance["polygon"], -1, 2), is_crowd=is_ignored)


class TextDetection(Task[Array]):
    """An outcome has the numbers of right, found and true regions, at each threshold."""

    metrics = (Metric("hmean"), Metric("precision"), Metric("recall"))

    def __init__(self, found: Sequence[Example], steps: pipeline.Pipeline) -> None:
        count = sum(not region.is_crowd for example in found for region in example.truth)
        if not count:
            raise InputError(f"The {counted(found, steps)} have no annotated text.")
        self.examples = found
        self.description = f"{counted(found, steps)} with {count:,} text{'s' * (count > 1)}"

    def outcome(self, example: Example, answer: data.Answer | None) -> Array:
        found = [Thing.inside(np.reshape(p, (-1, 2))) for p in answer["polygons"]] if answer else []
        scores = np.array(answer["scores"] if answer else [], np.float32)
        true: list[Thing] = example.truth
        is_ignored = np.array([region.is_crowd for region in true], bool)
        common = np.reshape([_shared(a, b) for a in true for b in found], (len(true), len(found)))
        own, truly = (np.array([_area(region) for region in each]) for each in (found, true))
        counts = ~(common[is_ignored] > _OVERLAP * own).any(0)
        fits = (common > _OVERLAP * (truly[:, None] + own - common))[~is_ignored]
        rows = []
        for threshold in _THRESHOLDS:
            is_kept = counts & (scores >= threshold)
            rows.append([_pairs(fits[:, is_kept]), is_kept.sum(), len(fits)])
        return np.array(rows, np.int32)

    def figures(self, outcomes: Sequence[Array], counts: Array) -> dict[str, float]:
        totals = np.tensordot(counts, _stacked(outcomes), 1)
        right, found, true = totals[_hmeans(totals).argmax()].tolist()
        if not true:
            return {metric.name: np.nan for metric in self.metrics}
        hmean = 2 * right / (found + true)
        return {"hmean": hmean, "precision": right / max(found, 1), "recall": right / true}

    def notes(self, outcomes: Sequence[Array]) -> list[str]:
        best = _hmeans(_stacked(outcomes).sum(0)).argmax()
        note = (
            f"hmean is best, and given, for the regions that score {_THRESHOLDS[best]:.1f} or more."
        )
        return [note] * bool(best)

    def in_words(self, outcome: Array) -> str:
        right, found, true = outcome[0].tolist()
        return f"{right} of {true} found, {found - right} false"

    def truth_in_words(self, example: Example) -> str:
        count = sum(not region.is_crowd for region in example.truth)
        return f"{count} text{'s' * (count != 1)}"

    def quality(self, outcome: Array) -> float:
        return float(_hmeans(outcome)[0]) if outcome[0].any() else 1.0


_stacked = remembering(np.stack)


def _hmeans(totals: Array) -> Array:
    return 2 * totals[:, 0] / np.maximum(totals[:, 1] + totals[:, 2], 1)


def _pairs(fits: Array) -> int:
    """Give each true region in turn the first free one that fits it, and count the pairs."""
    is_free = np.ones(fits.shape[1], bool)
    for row in fits:
        is_free[np.flatnonzero(row & is_free)[:1]] = False
    return int((~is_free).sum())


def _area(region: Thing) -> float:
    """An outline may cross itself, and then the plain formula would subtract a part."""
    return _shared(region, region)


def _shared(one: Thing, other: Thing) -> float:
    """Return the area that two regions have in common."""
    if (np.minimum(one.box[2:], other.box[2:]) <= np.maximum(one.box[:2], other.box[:2])).any():
        return 0.0
    clipper = library("pyclipper")
    clipping = clipper.Pyclipper()
    try:
        for region, role in ((one, clipper.PT_SUBJECT), (other, clipper.PT_CLIP)):
            points = region.corners.clip(-_FARTHEST, _FARTHEST) * _UNITS_PER_PIXEL
            clipping.AddPath(points.round().astype(np.int64).tolist(), role)
    except clipper.ClipperException:  # Its corners lie on one line.
        return 0.0
    parts = clipping.Execute(clipper.CT_INTERSECTION, clipper.PFT_NONZERO, clipper.PFT_NONZERO)
    return sum(map(clipper.Area, parts)) / _UNITS_PER_PIXEL**2

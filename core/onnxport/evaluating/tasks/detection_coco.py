"""Reads COCO's JSON: images, categories, and annotations with boxes, masks and keypoints."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import pipeline
from onnxport.errors import InputError, listing
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks import image_files
from onnxport.evaluating.tasks.detection_truth import Annotations, Scene, Thing
from onnxport.evaluating.tasks.image_files import Size, blaming, numbers
from onnxport.spec import Array

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "stuff_")
_FORM = "COCO's JSON, with images, annotations and categories"
_ANNOTATION = 'like {"image_id": 1, "category_id": 1, "bbox": [x, y, width, height]}'
_FARTHEST = 4
"""How many times the image's size a polygon may lie outside. Drawing it takes memory to match."""


def find_coco(folder: Path, wants_keypoints: bool = False) -> Path | None:
    """Return the JSON of the held-out part, in the folder or in its usual subfolders."""
    part = image_files.held_out(folder)
    places = [part, image_files.entry(part, "annotations"), folder]
    for place in filter(None, [*places, image_files.entry(folder, "annotations")]):
        found = [p for p in image_files.entries_of(place) if p.suffix.lower() == ".json"]
        found = image_files.held_out_files([p for p in found if not p.name.startswith(_OTHER_TASKS)])
        found = [p for p in found if ("keypoints" in p.name) == wants_keypoints] or found
        if len(found) > 1:
            names = listing(path.name for path in found)
            raise InputError(f"{place} has several annotation files: {names}.", "Name one of them.")
        if found:
            return found[0]
    return None


def read_coco(document: Any, path: Path, steps: pipeline.Pipeline) -> Annotations:
    with blaming(path, _FORM):
        entries = list(document["annotations"])
        names = {int(each["id"]): str(each["name"]) for each in document["categories"]}
        # COCO ranks equal scores by the ids of their images.
        images = sorted(document["images"], key=lambda image: image["id"])
        if len({image["id"] for image in images}) < len(images):
            raise ValueError("two images have the same id")
        listed = [str(image.get("file_name") or _name_in_url(image)) for image in images]
        sizes = [(int(image.get("width") or 0), int(image.get("height") or 0)) for image in images]
    examples, paths = {}, image_files.locate(listed, path)
    for image, name, file, stated in zip(images, listed, paths, sizes, strict=True):
        source, size = image_files.as_annotated(file, steps, stated if all(stated) else None)
        examples[image["id"]] = Example(name, source, Scene(size, []))
    for number, entry in enumerate(entries, 1):
        with blaming(f"Annotation {number} of {path}", _ANNOTATION):
            for key, known in (("image_id", examples), ("category_id", names)):
                if entry[key] not in known:
                    raise ValueError(f"its {key} {entry[key]!r} is not listed")
            scene = examples[entry["image_id"]].truth
            scene.things.append(_thing(entry, scene.size))
    return Annotations(list(examples.values()), names)


def _name_in_url(image: dict[str, Any]) -> str:
    if "coco_url" not in image:
        raise KeyError("file_name")
    return "/".join(image["coco_url"].split("/")[-2:])


def _thing(entry: dict[str, Any], size: Size) -> Thing:
    corner, sides = numbers(entry["bbox"], 2, 2)
    if (sides < 0).any():
        raise ValueError("its box has a negative size")
    outline, points = entry.get("segmentation") or [], entry.get("keypoints")
    return Thing(
        int(entry["category_id"]),
        np.concatenate([corner, corner + sides]),
        float(entry.get("area") or sides.prod()),
        [] if isinstance(outline, dict) else _polygons(outline, size),
        _runs(outline, size) if isinstance(outline, dict) else None,
        numbers(points, -1, 3) if points else None,
        bool(int(entry.get("iscrowd") or 0)),
    )


def _polygons(outline: list[Any], size: Size) -> list[Array]:
    parts = [numbers(p, -1, 2) for p in (outline if np.ndim(outline[:1]) > 1 else [outline]) if p]
    if any(np.abs(part).max() > _FARTHEST * max(size) for part in parts):
        raise ValueError("its polygon lies far outside the image")
    return [part for part in parts if len(part) > 2]


def _runs(outline: dict[str, Any], size: Size) -> dict[str, Any]:
    """Check a run-length encoding, which native code will trust."""
    (width, height), counts = size, outline["counts"]
    if list(outline["size"]) != [height, width]:
        raise ValueError(f"its mask has the size {outline['size']}, not [{height}, {width}]")
    lengths = _unpacked(counts) if isinstance(counts, str) else numbers(counts, -1)
    if lengths.sum() != width * height or lengths.min() < 0:
        raise ValueError("the runs of its mask do not fill the image")
    return {"size": [height, width], "counts": counts}


def _unpacked(text: str) -> Array:
    """Read run lengths from their text: signed digits of base 32, most of them as differences."""
    if not re.fullmatch("([P-o]{0,6}[0-O])+", text):
        raise ValueError("the runs of its mask are damaged")
    digits = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    is_last = digits < 32
    starts = np.flatnonzero(np.r_[True, is_last[:-1]])
    places = np.arange(len(digits)) - starts[is_last.cumsum() - is_last]
    signed = digits % 32 - 32 * (is_last & (digits >= 16))
    lengths = np.add.reduceat(signed * 32**places, starts)
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths

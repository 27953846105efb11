"""Reads COCO's JSON: images, categories, and annotations with boxes and outlines."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import pipeline
from onnxport._support import context
from onnxport.evaluating.examples import some
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks import image_files
from onnxport.evaluating.tasks.detection_truth import Annotations, Thing
from onnxport.evaluating.tasks.image_files import Size, blaming, numbers

_FORM = "COCO's JSON, with images, annotations and categories"
_ANNOTATION = 'like {"image_id": 1, "category_id": 1, "bbox": [x, y, width, height]}'
_MOST_SHARE = 1.1
"""Of the image's size, as far as an annotated box may reach."""
_FEW = 0.1


def read_coco(document: Any, path: Path, steps: pipeline.Pipeline) -> Annotations:
    with blaming(path, _FORM):
        entries = list(document["annotations"])
        names = {int(each["id"]): str(each["name"]) for each in document["categories"]}
        # COCO ranks equal scores by the ids of their images.
        images = sorted(document["images"], key=lambda image: image["id"])
        if len({str(image["id"]) for image in images}) < len(images):
            raise ValueError("two images have the same id")
        listed = [str(image.get("file_name") or _name_in_url(image)) for image in images]
        sizes = [(int(image.get("width") or 0), int(image.get("height") or 0)) for image in images]
    of_image: dict[str, list[int]] = {str(image["id"]): [] for image in images}
    for position, entry in enumerate(entries):
        with blaming(f"Annotation {position + 1} of {path}", _ANNOTATION):
            image, category = str(entry["image_id"]), int(entry["category_id"])
            if image not in of_image:
                raise ValueError(f"its image_id {image} is not listed")
            if category not in names:
                raise ValueError(f"its category_id {category} is not listed")
            of_image[image].append(position)

    boxes = Counter[str]()

    def example(name: str, file: Path, size: Size, positions: list[int]) -> Example:
        things = []
        for position in positions:
            with blaming(f"Annotation {position + 1} of {path}", _ANNOTATION):
                things.append(_thing(entries[position]))
        source, size = image_files.as_annotated(file, steps, size if all(size) else None)
        for thing in things:
            boxes["all"] += 1
            boxes["shares of the image's size"] += bool(thing.box.max() <= _MOST_SHARE)
            boxes["two corners"] += bool((thing.box[2:] > np.multiply(size, _MOST_SHARE)).any())
        return Example(name, source, things)

    found = map(example, listed, image_files.locate(listed, path), sizes, of_image.values())
    examples, count = some(found, path), boxes.pop("all", 0)
    # A script that converts to COCO often keeps the boxes as they were.
    for form in (form for form, odd in boxes.items() if odd > _FEW * count):
        context.notice(
            f"Of the {count:,} boxes in {path.name}, {boxes[form]:,} look like {form}. They are "
            "read as COCO has them: x, y, width and height in pixels."
        )
    return Annotations(examples, names, numbers_are_indices=False)


def _name_in_url(image: dict[str, Any]) -> str:
    if "coco_url" not in image:
        raise KeyError("file_name")
    return "/".join(image["coco_url"].split("/")[-2:])


def _thing(entry: dict[str, Any]) -> Thing:
    corner, sides = numbers(entry["bbox"], 2, 2)
    if (sides < 0).any():
        raise ValueError("its box has a negative size")
    parts = entry.get("segmentation")
    has_outline = isinstance(parts, list) and len(parts) == 1 and len(parts[0]) >= 6
    return Thing(
        int(entry["category_id"]),
        np.concatenate([corner, corner + sides]),
        numbers(entry["segmentation"], -1, 2) if has_outline else None,
        bool(int(entry.get("iscrowd") or 0)),
    )

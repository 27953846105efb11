"""Finds the images of annotated data, and shows each to the model as its annotator saw it."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from onnxport._runner import files, pipeline
from onnxport.errors import InputError, brief, listing
from onnxport.evaluating.tables import lines_in
from onnxport.spec import Array

Size = tuple[int, int]
"""A width and a height."""

_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "stuff_", "person_keypoints_")
_HELD_OUT = (r"val(id|idation)?\d*", r"test(ing)?\d*")
_ORIENTATION = 274
_QUARTER_TURNS = (5, 6, 7, 8)
_NAMES_TRIED = 50


def entries_of(folder: Path) -> list[Path]:
    """List a folder without its hidden files. What is no folder has no entries."""
    try:
        return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    except OSError:
        return []


def entry(folder: Path, *patterns: str) -> Path | None:
    """Return the entry whose name fits the earliest of these patterns, in any case."""
    present = entries_of(folder)
    fitting = (p for each in patterns for p in present if re.fullmatch(each, p.name, re.I))
    return next(fitting, None)


def held_out(folder: Path) -> Path:
    """Return the folder's validation part, or else its test part, or else itself."""
    part = entry(folder, *_HELD_OUT)
    return part if part and part.is_dir() else folder


def _held_out_files(candidates: Sequence[Path]) -> list[Path]:
    """Keep the files that are named for validation, or else for testing, or else all."""
    for part in _HELD_OUT:
        word = re.compile(rf"(?<![a-z]){part}(?![a-z])", re.I)
        if named := [path for path in candidates if word.search(path.stem)]:
            return named
    return list(candidates)


def find_json(folder: Path, prefix: str) -> Path | None:
    """Return the annotations of the held-out part, in the folder or in its usual subfolders.

    Among several, those whose name starts with `prefix` are meant.
    """
    part = held_out(folder)
    places = (part, entry(part, "annotations"), folder, entry(folder, "annotations"))
    for place in filter(None, places):
        found = [path for path in entries_of(place) if path.suffix.lower() == ".json"]
        found = [path for path in found if not path.name.startswith(_OTHER_TASKS)]
        found = _held_out_files([p for p in found if p.name.lower().startswith(prefix)] or found)
        if len(found) > 1:
            names = listing(path.name for path in found)
            raise InputError(f"{place} has several annotation files: {names}.", "Name one of them.")
        if found:
            return found[0]
    return None


def files_below(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    try:
        return [path for path in files.walk(folder, set()) if path.name.lower().endswith(suffixes)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads("\n".join(lines_in(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}", "Write it again.") from error


@contextmanager
def blaming(where: object, form: str) -> Iterator[None]:
    """Turn the error of an entry that has another shape than `form` into a short one."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else brief(error, 120)
        fault = fault.removeprefix("ValueError: ").rstrip(".")
        raise InputError(f"{where} cannot be read: {fault}.", f"It should be {form}.") from error


def numbers(values: Any, *shape: int) -> Array:
    found = np.array(values, float).reshape(shape)
    if not np.isfinite(found).all():
        raise ValueError("a coordinate is no number")
    return found


def locate(listed: Sequence[str], listing_file: Path) -> list[Path]:
    """Find the images that a file lists, in the folders beside it or beside its own."""
    here, words = listing_file.absolute().parent, listing_file.stem.split("_")
    parts = ["_".join(words[n:]) for n in range(len(words))] + words[:1]
    inside = [f"{start}{part}" for part in parts for start in ("", "images/", "imgs/")]
    inside += ["", "images", "imgs", "data"]
    roots = [top / name for top in (here, here.parent) for name in inside]
    names = [name.replace("\\", "/") for name in listed]
    forms = [names, [name.rpartition("/")[2] for name in names]]
    # Without their folders, two images may have one name.
    forms = forms[: 1 + (len(set(forms[1])) == len(set(names)))]
    root, names = max(
        ((root, form) for form in forms for root in roots if root.is_dir()),
        key=lambda way: sum(_is_file(way[0] / name) for name in way[1][:_NAMES_TRIED]),
    )
    paths = [root / name for name in names]
    if missing := [name for name, path in zip(listed, paths, strict=True) if not _is_file(path)]:
        raise InputError(
            f"{len(missing)} of the {len(paths)} files that {listing_file} lists are missing: "
            f"{listing(missing, 3)}.",
            f"Put them in {root}, or take them off the list.",
        )
    return paths


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # A name that is too long, or has a null character.
        return False


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is no image, or is damaged.", "Replace or remove it.") from error


@dataclass(frozen=True)
class Turned:
    """A photograph whose EXIF tag the annotations and the model treat differently."""

    path: Path
    upright: bool

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        with Image.open(self.path) as image:
            shown = (ImageOps.exif_transpose(image) if self.upright else None) or image
            return np.asarray(shown.convert("RGB"))


def as_annotated(
    path: Path, steps: pipeline.Pipeline, size: Size | None = None
) -> tuple[Path | Turned, Size]:
    """Return what the runner must take to answer in the annotations' pixels, and their size.

    `size` is what the annotations state. Without it, they are of the image as a viewer shows it.
    """
    with opened(path) as image:
        # To find a tag at the end of a PNG, Pillow would decode it.
        has_tags = image.format != "PNG" or "exif" in image.info
        stored, turn = image.size, image.getexif().get(_ORIENTATION, 1) if has_tags else 1
    shown = stored[::-1] if turn in _QUARTER_TURNS else stored
    if size not in (None, stored, shown):
        raise InputError(
            f"{path} has {shown[0]} x {shown[1]} pixels, and its annotations are for "
            f"{size[0]} x {size[1]}.",
            "Use the images at the size that was annotated.",
        )
    model_turns = getattr(steps.steps[0], "upright", False)
    is_upright = size is None or (size == shown if shown != stored else model_turns)
    is_same = turn not in range(2, 9) or is_upright == model_turns
    return path if is_same else Turned(path, is_upright), size or shown

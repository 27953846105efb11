"""Reads YOLO's annotations: a text file for each image, with a line for each object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import pipeline
from onnxport._support import context
from onnxport._support.files.labels import read_labels
from onnxport._support.files.reading import read_settings
from onnxport.errors import InputError, listing
from onnxport.evaluating.examples import some
from onnxport.evaluating.tables import lines_in
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks import image_files
from onnxport.evaluating.tasks.detection_truth import Annotations, Thing
from onnxport.evaluating.tasks.image_files import Size, blaming, entry, held_out, numbers
from onnxport.spec import Array

YAML = (".yaml", ".yml")
_NAME_FILES = (r"classes\.txt", r".*\.names", r"_darknet\.labels")
_LINE = (
    "a class's number, and then a box's centre and size or a polygon's corners, as shares of the "
    "image's size. Keypoints need kpt_shape in the data.yaml"
)
_SLACK = 0.01


def find_yaml(folder: Path) -> Path | None:
    if usual := entry(folder, r"data(set)?\.ya?ml"):
        return usual
    found = [path for path in image_files.entries_of(folder) if path.suffix.lower() in YAML]
    found = [path for path in found if "names" in read_settings(path)]
    if len(found) > 1:
        names = listing(path.name for path in found)
        raise InputError(f"{folder} has several lists of data: {names}.", "Name one of them.")
    return found[0] if found else None


def read_yaml(path: Path, steps: pipeline.Pipeline, keypoints: Sequence[int]) -> Annotations:
    settings = read_settings(path)
    if not (parts := settings.get("val") or settings.get("test")):
        raise InputError(f"{path} has no val.", "Add a line such as: val: images/val")
    parts = parts if isinstance(parts, list) else [parts]
    places = [_place(str(part), str(settings.get("path") or ""), path) for part in parts]
    return _read(places, path, steps, keypoints)


def read_folder(
    folder: Path, steps: pipeline.Pipeline, keypoints: Sequence[int]
) -> Annotations | None:
    """Read a folder of images/ and labels/, or one in images/. Return None if it has no labels."""
    part = held_out(folder.absolute())
    images = held_out(entry(part, "images") or part)
    labels = _labels_for(images)
    stems = {p.stem for p in image_files.files_below(labels, (".txt",))} if labels.is_dir() else ()
    # Among the images, a text file may be only a licence.
    beside = (image.stem for image in image_files.files_below(images, steps.suffixes))
    if not stems or (labels == images and not any(stem in stems for stem in beside)):
        return None
    # The names lie beside images/, or one folder up if that is in a part such as val/.
    top = next((p.parent for p in (images, *images.parents) if p.name.lower() == "images"), images)
    is_part = top.name.lower().startswith(("train", "val", "test"))
    around = [labels, top, *([top.parent] if is_part else [])]
    described = [*map(find_yaml, around), *(entry(place, *_NAME_FILES) for place in around)]
    return _read([images], next(filter(None, described), None), steps, keypoints)


def _place(part: str, root: str, path: Path) -> Path:
    """Find a part of the data. Its stated root is often that of another machine."""
    here, (part, root) = path.absolute().parent, (p.replace("\\", "/") for p in (part, root))
    roots = [here / root, Path(root or here), here / "datasets" / root, here]
    tried = [top / name for name in (part, part.removeprefix("../")) for top in roots]
    if found := next((place for place in tried if place.exists()), None):
        return found
    raise InputError(f"{path} names {tried[0]}, which does not exist.", "Correct its path or val.")


def _labels_for(images: Path) -> Path:
    """Return the folder that has labels in place of the last images, or else the same one."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images" and (labels := entry(folder.parent, "labels")):
            return labels / images.relative_to(folder)
    return images


def _pairs(place: Path, steps: pipeline.Pipeline) -> list[tuple[Path, Path | None]]:
    """Pair each image of a folder or a list with its label file, if it has one."""
    if place.is_dir():
        images = image_files.files_below(place, steps.suffixes)
    else:
        listed = [line.strip() for line in lines_in(place) if line.strip()]
        images = image_files.locate(listed, place)
    folders = {folder: _labels_for(folder) for folder in {image.parent for image in images}}
    searched = [_labels_for(place)] if place.is_dir() else set(folders.values())
    labels = {
        path.with_suffix(""): path
        for folder in searched
        if folder.is_dir()
        for path in image_files.files_below(folder, (".txt",))
    }
    pairs = [(image, labels.get(folders[image.parent] / image.stem)) for image in images]
    spare = set(labels.values()).difference(label for _, label in pairs)
    spare = {path for path in spare if not path.name.lower().startswith(("classes.", "readme"))}
    if spare and place.is_dir():
        raise InputError(
            f"{len(spare)} label files have no image in {place}: "
            f"{listing(sorted(path.name for path in spare), 3)}.",
            "Add the images, or remove those files.",
        )
    return pairs


def _read(
    places: list[Path], described: Path | None, steps: pipeline.Pipeline, keypoints: Sequence[int]
) -> Annotations:
    is_yaml = described is not None and described.suffix.lower() in YAML
    settings: dict[str, Any] = read_settings(described) if described and is_yaml else {}
    has_names = described is not None and (not is_yaml or "names" in settings)
    names = read_labels(described) if described and has_names else {}
    names = names if isinstance(names, dict) else dict(enumerate(names))
    with blaming(described, "like kpt_shape: [17, 3]"):
        stated = numbers(settings.get("kpt_shape") or [], -1, 2).astype(int).tolist()
    # A line with keypoints looks like one with a polygon, but for its length.
    shapes = stated or [[count, values] for count in keypoints[:1] for values in (3, 2)]
    pairs = [(place, *pair) for place in places for pair in _pairs(place, steps)]
    if bare := sum(label is None for *_, label in pairs):
        context.notice(f"{bare:,} of the images have no label file, and count as without objects.")
    labelled = (label for *_, label in pairs if label and shapes)
    widths = {len(row) for label in labelled for row in _rows(label).values()}
    has_keypoints = any(widths == {5 + count * values} for count, values in shapes)

    def examples() -> Iterator[Example]:
        for place, image, label in pairs:
            source, size = image_files.as_annotated(image, steps)
            things = []
            for number, row in _rows(label).items() if label else ():
                with blaming(f"{label}, line {number},", _LINE):
                    things.append(thing := _thing(row[:5] if has_keypoints else row, size))
                    if names and thing.label not in names:
                        raise ValueError(f"{described} has no name for its class {thing.label}")
            name = image.relative_to(place).as_posix() if place.is_dir() else image.name
            yield Example(name, source, things)

    return Annotations(some(examples(), places[0]), names, numbers_are_indices=True)


def _rows(path: Path) -> dict[int, Array]:
    """Read the numbers of each line, by the line's number. A repeated line counts once."""
    rows: dict[bytes, tuple[int, Array]] = {}
    for number, line in enumerate(lines_in(path), 1):
        with blaming(f"{path}, line {number},", _LINE):
            if len(row := numbers(line.split(), -1)):
                rows.setdefault(row.tobytes(), (number, row))
    return dict(rows.values())


def _thing(row: Array, size: Size) -> Thing:
    label, values = row[0], row[1:]
    if label < 0 or label % 1 or len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has the class {label:g} and {len(values)} further numbers")
    if values.min() < -_SLACK or values.max() > 1 + _SLACK:
        raise ValueError("its coordinates are not between 0 and 1")
    points = values.reshape(-1, 2) * size
    if len(points) > 2:
        return Thing.inside(points, int(label))
    centre, sides = points
    return Thing(int(label), np.concatenate([centre - sides / 2, centre + sides / 2]))

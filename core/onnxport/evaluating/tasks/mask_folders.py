"""Pairs images with their masks, and finds the names of the masks' values."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport._runner import pipeline
from onnxport._support.files.labels import read_labels
from onnxport.errors import InputError, listing
from onnxport.evaluating.tasks import image_files
from onnxport.evaluating.tasks.image_files import blaming, entry, files_below, held_out
from onnxport.evaluating.tasks.mask_files import is_volume

_FOLDERS = (
    *((f"images{part}", f"labels{part}") for part in ("Val?", "Ts", "Tr")),
    ("images?|imgs?|img_dir|JPEGImages", "SegmentationClass"),
    ("images?|imgs?|img_dir", "masks?"),
    ("images?|imgs?|img_dir", "labels?|annotations?|ann_dir"),
)
_OF_A_MASK = re.compile(r"(?i)[_-](mask|seg|segmentation|label|gt)$")
_CHANNEL = re.compile(r"_\d{4}$")
_LIST = 'like {"training": [{"image": "imagesTr/a.nii.gz", "label": "labelsTr/a.nii.gz"}]}'
_NAMES = 'like {"labels": {"0": "background", "1": "liver"}}'
_SEEN = "These are the data's training images. A model that has learnt from them scores too high."


@dataclass(frozen=True)
class Pair:
    name: str
    images: list[Path]
    """One file, or one for each channel."""
    mask: Path


@dataclass
class MaskedData:
    pairs: list[Pair]
    regions: dict[str, list[int]] = field(default_factory=dict)
    """For each name of a class, its values in the masks."""
    notes: list[str] = field(default_factory=list)


def masked_data_in(path: Path, steps: pipeline.Pipeline) -> MaskedData:
    is_json = path.is_file() and path.suffix.lower() == ".json"
    folder, file = (path.parent, path) if is_json else (path, entry(path, r"dataset\.json"))
    document = image_files.read_json(file) if file else {}
    found = _from_list(document, file) if file else None
    if not (found := found or _from_folders(held_out(folder), steps)):
        raise InputError(
            f"The model gives masks, and {path} has no images with masks of the kinds "
            f"{listing(steps.suffixes, 3)}.",
            "Name a folder with images/ and masks/, or with imagesTr/ and labelsTr/, in which "
            "each mask is named like its image.",
        )
    with blaming(file, _NAMES):
        found.regions = _regions(document.get("labels") or {})
    if not found.regions and (listed := entry(folder, r"(classes|class_names|labels)\.txt")):
        names = read_labels(listed)
        found.regions = _regions(names if isinstance(names, dict) else dict(enumerate(names)))
    return found


def _regions(labels: Any) -> dict[str, list[int]]:
    """Read names by value, as the Decathlon has them, or values by name, as nnU-Net has."""
    regions = defaultdict[str, list[int]](list)
    for key, given in labels.items():
        if isinstance(given, str) and str(key).isdigit():
            regions[given].append(int(key))
        else:
            regions[key] += map(int, given if isinstance(given, list) else [given])
    return dict(regions)


def _from_list(document: Any, file: Path) -> MaskedData | None:
    with blaming(file, _LIST):
        for part in ("validation", "test", "testing", "training"):
            entries = document.get(part) or []
            if entries and isinstance(entries[0], dict) and "label" in entries[0]:
                break
        else:
            return None
        images = [e["image"] if isinstance(e["image"], list) else [e["image"]] for e in entries]
        listed = [[*own, one["label"]] for own, one in zip(images, entries, strict=True)]
        names = [name.removeprefix("./") for row in listed for name in row]
    found = iter(zip(names, image_files.locate(names, file), strict=True))
    rows = [[next(found) for _ in row] for row in listed]
    pairs = [Pair(row[0][0], [path for _, path in row[:-1]], row[-1][1]) for row in rows]
    return MaskedData(pairs, notes=[_SEEN] * (part == "training"))


def _from_folders(root: Path, steps: pipeline.Pipeline) -> MaskedData | None:
    for patterns in _FOLDERS:
        images, masks = (entry(root, pattern) for pattern in patterns)
        if images and masks and images.is_dir() and masks.is_dir():
            images, masks = held_out(images), held_out(masks)
            if labelled := files_below(masks, steps.suffixes):
                found = _paired(images, files_below(images, steps.suffixes), masks, labelled)
                found.notes += [_SEEN] * (images.name.lower() == "imagestr")
                return found
    files = files_below(root, steps.suffixes) if root.is_dir() else []
    if labelled := [file for file in files if _OF_A_MASK.search(_key(file, root))]:
        return _paired(root, sorted(set(files) - set(labelled)), root, labelled)
    return None


def _key(file: Path, folder: Path) -> str:
    return re.sub(r"(?i)(\.nii\.gz|\.\w+)$", "", file.relative_to(folder).as_posix())


def _paired(folder: Path, images: Sequence[Path], home: Path, masks: Sequence[Path]) -> MaskedData:
    whole, channels = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    for image in images:
        whole[key := _key(image, folder)].append(image)
        if _CHANNEL.search(key):
            channels[_CHANNEL.sub("", key)].append(image)
    pairs, lone, taken = [], [], dict[Path, Path]()
    for mask in masks:
        key = _key(mask, home)
        named = whole.get(key) or whole.get(_OF_A_MASK.sub("", key)) or []
        own = [file for file in named or channels[key] if is_volume(file) == is_volume(mask)]
        if not own:
            lone.append(mask.name)
            continue
        if len(named) > 1 or taken.setdefault(own[0], mask) != mask:
            alike = listing(named if len(named) > 1 else (taken[own[0]], mask))
            raise InputError(f"It is not clear which of these is meant: {alike}.", "Keep one.")
        pairs.append(Pair(own[0].relative_to(folder).as_posix(), own, mask))
    if lone:
        raise InputError(
            f"{len(lone)} of the {len(masks)} masks have no image in {folder}: {listing(lone, 3)}.",
            "Name each mask like its image, or like that with _mask at the end.",
        )
    spare = len(images) - sum(len(pair.images) for pair in pairs)
    return MaskedData(
        pairs, notes=[f"{spare:,} of the images have no mask and are left out."] * bool(spare)
    )

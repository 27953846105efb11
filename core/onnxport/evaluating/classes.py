"""Finds the model's class for each label of the data, or refuses where that would be a guess."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxport.errors import InputError, listing

_NUMBER = re.compile(r"(\d{1,9})(\.0*)?")
_DECIMAL = re.compile(r"[+-]?\d{1,9}(\.\d*)?")
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_PREFIX = re.compile(r"^(n\d{8}|\d+)[\s._-]+")
_PLACEHOLDER = re.compile(r"(?i)(label|class)?[ _]?(\d+)")
_RENAME = "Rename them, or give --labels a file with the data's name for each class, in order."


def names_in(metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the classes from a file's metadata, as JSON text or as values."""
    names = metadata.get("labels")
    try:
        names = json.loads(names) if isinstance(names, str) else names
    except ValueError:
        return []
    if isinstance(names, Mapping) and names and all(str(key).isdecimal() for key in names):
        by_index = {int(key): name for key, name in names.items()}
        names = [by_index.get(index, index) for index in range(max(by_index) + 1)]
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def names_beside(table: Path) -> Path:
    """Return the file in which a dataset from memory leaves the names of its classes, as JSON."""
    return Path(f"{table}.classes")


def through_names(
    labels: Collection[str], own: Sequence[str], names: Sequence[str], count: int
) -> dict[str, int]:
    """Return the model's class for each index into the data's `own` names, if those settle it.

    A dataset of some of the classes numbers them anew.
    """
    if not all(label.isdecimal() and int(label) < len(own) for label in labels):
        return {}
    called = {label: own[int(label)] for label in labels}
    given, is_unnamed = set(called.values()), are_unnamed(dict(enumerate(names)))
    if is_unnamed:
        found = _by_imagenet_id(given) if count == 1000 else {}
    elif len(own) == count:
        found = by_name(given, names)  # As many classes may just be called otherwise.
    else:
        found, _ = matched(given, names, count, are_folders=True)
    return {label: found[name] for label, name in called.items()} if given <= {*found} else {}


def as_label(given: Any) -> str:
    return str(int(given) if isinstance(given, bool) else given).strip()


def folded(name: str) -> str:
    """Return a name without what file systems and habits change: case, and marks between words."""
    if _DECIMAL.fullmatch(name):  # A spreadsheet writes 01 as 1 or 1.0, and -1 is another number.
        return format(float(name), ".15g")
    return re.sub(r"[\s_'-]+", "", unicodedata.normalize("NFKC", name).casefold())


def are_unnamed(names: Mapping[int, str]) -> bool:
    """Tell whether each name only repeats its index, as LABEL_0 does."""
    return all(
        (found := _PLACEHOLDER.fullmatch(name)) and int(found[2]) == index
        for index, name in names.items()
    )


def matched(
    labels: Collection[str],
    names: Sequence[str],
    count: int,
    are_folders: bool = False,
    are_numbers: bool = False,
) -> tuple[dict[str, int], str]:
    """Return the index for each label, and a sentence for the user if it rests on a convention.

    The model has `count` classes, and `names` is empty if it does not name them. The labels
    `are_numbers` if the data holds them as such, as a tensor does, and not as text.
    """
    named, is_unnamed = by_name(labels, names), are_unnamed(dict(enumerate(names)))
    numbers = {label: int(found[1]) for label in labels if (found := _NUMBER.fullmatch(label))}
    are_indices = len(numbers) == len(labels) and max(numbers.values(), default=0) < count
    if len(named) == len(labels):
        if are_folders or not are_indices or named == numbers:
            return named, ""
        # ImageFolder calls its third class 10, and yields a 2 for it.
        label = min(label for label in labels if named[label] != numbers[label])
        taken = numbers if are_numbers else named
        return taken, (
            f"The model's classes have numbers for names. The label {label} is taken as "
            f"{'an index' if are_numbers else 'a name'}: that of class {taken[label]}, "
            f"{names[taken[label]]!r}."
        )
    if are_indices:
        if are_folders and len(labels) == count and sorted(labels) != sorted(labels, key=float):
            return numbers, (
                "Each folder's number is taken as the index of its class. A model that was trained "
                "on folders in sorted order has 10 before 2: give it that order with --labels."
            )
        return numbers, ""
    is_imagenet = count == 1000 and (is_unnamed or folded(names[0]).startswith("tench"))
    if is_imagenet and len(by_id := _by_imagenet_id(labels)) == len(labels):
        note = "The model does not name its classes. They are taken to be ImageNet's."
        return by_id, note if is_unnamed else ""
    if is_unnamed and are_folders and len(labels) == count:
        order = {label: index for index, label in enumerate(sorted(labels))}
        return order, (
            "The model does not name its classes. They are taken to be the folders in sorted "
            f"order: {listing(f'{index} {label}' for label, index in order.items())}."
        )
    unknown = [n for n in sorted(labels) if n not in named and numbers.get(n, count) >= count]
    unknown = unknown or sorted(set(labels) - set(named))
    has = f"{count} classes without names" if is_unnamed else f"{count} classes: {shown(names)}"
    twice = [name for name in unknown if sum(folded(n) == folded(name) for n in names) > 1]
    raise InputError(
        f"{len(unknown)} of the data's {len(labels)} labels do not match the model's: "
        f"{shown(unknown)}.\nThe model has {has}."
        + (f" Several of them are named {twice[0]}." if twice else ""),
        f"A label is the name of a class, or its index from 0 to {count - 1}. {_RENAME}",
    )


def shown(names: Iterable[str]) -> str:
    return listing((repr(name[:40]) for name in names), 10)


def by_name(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Return the class of each label that names just one, by the strictest reading that fits."""
    readings: Sequence[Callable[[str], Iterable[str]]] = (
        lambda name: [name],
        lambda name: [folded(name)],
        lambda name: [folded(_PREFIX.sub("", name)), *_WORDNET_ID.findall(name)],
        lambda name: [folded(_PREFIX.sub("", name).split(",")[0])],
    )
    found: dict[str, set[int]] = {}
    for reading in readings:
        known = defaultdict[str, set[int]](set)
        for index, name in enumerate(names):
            for form in filter(None, reading(name)):
                known[form].add(index)
        for label in labels:
            # The rest of 1.0 or 2-3 is no name.
            if reading in readings[:2] or any(map(str.isalpha, label)):
                found[label] = found.get(label) or {i for f in reading(label) for i in known[f]}
    return {label: min(indices) for label, indices in found.items() if len(indices) == 1}


def _by_imagenet_id(labels: Collection[str]) -> dict[str, int]:
    ids = Path(__file__).with_name("imagenet_ids.txt").read_text().split()
    indices = {name: index for index, name in enumerate(ids)}
    return {
        label: indices[found[0]]
        for label in labels
        if (found := _WORDNET_ID.match(label)) and found[0] in indices
    }

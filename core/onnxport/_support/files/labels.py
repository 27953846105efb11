"""Reads the names of classes, in the forms in which data sets ship them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxport._support.files.documents import parse_document, read_text
from onnxport.errors import InputError

_NUMBERED = re.compile(r'"?(\d{1,9})"?( *[:,;\t]| )\s*(.+)')
_ID_COLUMN = re.compile(r"((class|label)[ _]?)?(id|index)")
_NAME_COLUMN = re.compile(r"(\w+[ _])?(name|label|class)")
_FORMS = "Write a name on each line, or lines of `id: name`, or a JSON list or mapping of ids."


def read_labels(path: Path) -> list[str] | dict[int, str]:
    """Names for `Model.labels`: one on each line, lines of `id: name`, or a JSON list or mapping.

    Ids may have gaps.
    """
    text = read_text(path).strip()
    if path.suffix.lower() == ".json" or (text[:1], text[-1:]) == ("{", "}"):
        labels = _from_document(parse_document(text, path), path)
    else:
        labels = _from_table(text, path) or _from_lines(
            [line.strip() for line in re.split(r"\r\n?|\n", text)], path
        )
    if not any(labels.values() if isinstance(labels, dict) else labels):
        raise InputError(f"{path} holds no labels.", _FORMS)
    return labels


def _from_table(text: str, path: Path) -> dict[int, str]:
    """Empty unless some row is a header, with a column of ids and one of names."""
    for delimiter in ",;\t":
        try:
            rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
        except csv.Error:
            continue
        for number, row in enumerate(rows):
            titles = [cell.strip().lower() for cell in row]
            ids, names = (
                [column for column, title in enumerate(titles) if pattern.fullmatch(title)]
                for pattern in (_ID_COLUMN, _NAME_COLUMN)
            )
            if ids and names:
                body = (
                    cells + [""] * len(row)
                    for cells in rows[number + 1 :]
                    if "".join(cells).strip()
                )
                pairs = [(cells[ids[0]].strip(), cells[names[-1]].strip()) for cells in body]
                return _by_id([(key.removesuffix(".0"), name) for key, name in pairs], path)
    return {}


def _from_lines(lines: list[str], path: Path) -> list[str] | dict[int, str]:
    filled = [line for line in lines if line.strip(",;")]
    matches = [match for line in filled if (match := _NUMBERED.fullmatch(line))]
    # A name may start with a number too, so a space marks an id only if they count the lines.
    has_spaces = any(match[2] == " " for match in matches)
    is_counting = sorted(int(match[1]) for match in matches) == list(range(len(matches)))
    if len(matches) < len(filled) or (has_spaces and not is_counting):
        return list(map(_unquoted, lines))
    return _by_id([(match[1], _unquoted(match[3])) for match in matches], path)


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that holds a comma."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', name) else name


def _from_document(document: Any, path: Path) -> list[str] | dict[int, str]:
    if isinstance(document, dict):
        return _by_id(list(document.items()), path)
    if not isinstance(document, list):
        raise InputError(f"{path} holds no labels.", _FORMS)
    return [_name(item, path) for item in document]


def _by_id(pairs: list[tuple[Any, Any]], path: Path) -> dict[int, str]:
    labels: dict[int, str] = {}
    for key, name in pairs:
        if not re.fullmatch(r"\d{1,9}", str(key)):
            raise InputError(f"{path} has the key {key!r}, which is no class id.", _FORMS)
        if int(key) in labels:
            raise InputError(f"{path} names the class {key} twice.", "Keep one.")
        labels[int(key)] = _name(name, path)
    return labels


def _name(item: Any, path: Path) -> str:
    """ImageNet's index has a pair for each class, of which the second is the name."""
    name = item[-1] if isinstance(item, list) and item else item
    if not isinstance(name, str | int | float):
        raise InputError(f"{path} has an entry that is no name: {str(item)[:60]}", _FORMS)
    return str(name)


def for_classes(labels: Sequence[str] | Mapping[int, str], count: int) -> list[str]:
    """A name for each class. One that a mapping leaves out is named by its id."""
    if isinstance(labels, Mapping):
        if max(labels) >= count:
            raise InputError(
                f"The labels go up to id {max(labels)}, and the model's classes are 0 to "
                f"{count - 1}.",
                "Give the labels that it was trained with, numbered from 0.",
            )
        return [labels.get(index, str(index)) for index in range(count)]
    if len(labels) != count:
        raise InputError(
            f"There are {len(labels)} labels, and the model has {count} classes.",
            "Give the labels that it was trained with. If some classes have none, such as a "
            "background, write each line as `id: name`.",
        )
    return list(labels)

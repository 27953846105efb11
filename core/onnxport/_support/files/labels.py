"""Reads the names of classes, in the forms in which data sets ship them.

Every form is a table with a row for each class. Its column of whole numbers holds the ids, and its
column of text the names. Without ids, the rows are in the order of the classes. Where several
columns could be either, their titles decide, and then which of them counts from 0. What is still
open after that is an error.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from onnxport._support.files.reading import parse_document, read_text
from onnxport.errors import InputError

_FORMS = "Write a name on each line, or lines of `id: name`, or CSV with the header `id,name`."
_ID_TITLE = re.compile(r"(.* )?(id|index|idx)|(class|label|category)(id|index|idx)")
_NAME_TITLE = re.compile(r".*names?")
_CLASS_TITLE = re.compile(r"(class |true )?(labels?|class(es)?|category|target)")
"""A column with such a title holds ids in some files, and names in others."""
_DELIMITERS = "\t;,:|="
_KEYS_OF_NAMES = ("id2label", "id_to_label", "idx_to_class", "names", "class_names")
_KEYS_OF_IDS = ("class_to_idx", "class_to_id", "label2id", "label_to_id", "label_to_idx")
_KEYS = (*_KEYS_OF_NAMES, *_KEYS_OF_IDS, "labels", "classes", "categories")
"""Where a larger document keeps its classes, as a model's config and YOLO's data.yaml do."""
_KEYS_OF_ID_LISTS = ("ids", "class_ids", "label_ids", "indices")
_CLASS_NAME_TITLE = re.compile(r"((class|label|category|display) ?)?names?")
_IF_ALL_NAMES = " If each whole line is a name, put them in double quotes."


@dataclass(frozen=True)
class _Table:
    rows: dict[str, list[str]]
    """The cells of each class, by its place in the file, such as "line 3"."""
    titles: tuple[str, ...] = ()
    """The header's cells, in lower-case words. Empty without a header."""
    id_column: int | None = None
    """Where the file's syntax puts the id. This decides only if the names are numbers too."""
    delimiter: str = ""
    """Without a header, this also stands inside names, as in `0,tench, Tinca tinca`."""
    needs_ids: bool = False


def _id_in(cell: str) -> int | None:
    """Read a class id. A spreadsheet or NumPy may have written 2 as 2.0, 2,0 or 2.0e+00."""
    text = _unquoted(cell)
    if not re.fullmatch(r"[0-9]{1,9}(\.0+|,0)?|[0-9](\.[0-9]+)?[eE]\+0[0-8]", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _unquoted(cell: str) -> str:
    """Remove the spaces and the double quotes around a cell."""
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def _counts_from(first: int, cells: list[str]) -> bool:
    """Return whether the cells are `first`, `first` + 1 and so on, in any order."""
    return set(map(_id_in, cells)) == set(range(first, first + len(cells)))


def _read_table(path: Path) -> _Table:
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} holds a null character, so it is no plain text.", _FORMS)
    if path.suffix.lower() == ".json":
        return _from_document(parse_document(text, path), path)
    is_literal = re.fullmatch(r"""\s*(\{.*:.*\}|\[\s*["'\[{].*\])\s*""", text, re.DOTALL)
    if is_literal or path.suffix.lower() in (".yaml", ".yml"):
        parse_document(text, path)  # This words the errors, and enforces the limits.
        return _from_document(yaml.load(text.replace("\t", "    "), _AsWritten), path)
    return _from_text(re.sub(r"\r\n?", "\n", text), path)


class _AsWritten(yaml.SafeLoader):
    """Keeps names such as `no`, `007` and `1.10`, which YAML would turn into other values."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


_AsWritten.add_implicit_resolver(
    "tag:yaml.org,2002:int", re.compile(r"^(0|[1-9][0-9]{0,8})$"), list("0123456789")
)


def _from_document(document: Any, path: Path) -> _Table:
    holder = ""
    if isinstance(document, dict):
        holder, document = _classes_in(document)
    if not isinstance(document, dict | list):
        raise InputError(f"{path} holds no list or mapping of labels.", _FORMS)
    is_mapping = isinstance(document, dict)
    keys, items = (
        list(document),
        list(document.values() if isinstance(document, dict) else document),
    )
    titles: tuple[str, ...] = ()
    if items and all(isinstance(item, dict) for item in items):
        pairs = [pair for item in items for pair in item.items()]
        fields = list({name: 0 for name, value in pairs if not isinstance(value, dict | list)})
        items = [[item.get(name) for name in fields] for item in items]
        titles = ("",) * is_mapping + tuple(_in_words(str(name)) for name in fields)
    id_column = None
    if holder in _KEYS_OF_IDS:
        id_column = 1
    elif is_mapping and (holder in _KEYS_OF_NAMES or not any(isinstance(v, int) for v in items)):
        id_column = 0
    rows = {}
    for number, (key, item) in enumerate(zip(keys, items, strict=True), 1):
        cells = [key] * is_mapping + (item if isinstance(item, list) and item else [item])
        if not titles and not all(isinstance(cell, str | int | float) for cell in cells):
            raise InputError(
                f"{path}, entry {number}: {str(cells[-1])[:60]} is no name and no class id.",
                f"Give the labels alone, or under a key such as `names`. {_FORMS}",
            )
        rows[f"entry {number}"] = ["" if cell is None else str(cell) for cell in cells]
    return _Table(rows, titles, id_column, needs_ids=is_mapping)


def _classes_in(document: dict[Any, Any]) -> tuple[str, Any]:
    """Return the key that holds the classes, and its value. One with ids goes before a list."""
    holders = [key for key in _KEYS if isinstance(document.get(key), dict | list)]
    if not holders:
        return "", document
    holder = min(holders, key=lambda key: isinstance(document[key], list))
    classes = document[holder]
    for ids in map(document.get, _KEYS_OF_ID_LISTS):
        if isinstance(ids, list) and isinstance(classes, list) and len(ids) == len(classes):
            return holder, [{"id": n, "name": name} for n, name in zip(ids, classes, strict=True)]
    return holder, classes


def _from_text(text: str, path: Path) -> _Table:
    """Parse plain text or CSV into a table.

    The lines are split only where that shows a header or ids, since names have commas too.
    """
    is_sheet = path.suffix.lower() in (".csv", ".tsv")
    splits = {mark: _split(text, mark) for mark in _DELIMITERS if mark in text}
    for delimiter, rows in splits.items():
        if table := _with_header(rows, delimiter, is_sheet):
            return table
    tables = [table for mark, rows in splits.items() if (table := _with_ids(rows, mark))]
    if tables:
        # In `0: a, 7` both marks give ids. The one that follows a leading id is meant.
        return max(tables, key=lambda t: sum(_id_in(r[0]) is not None for r in t.rows.values()))
    first = text[: len(text) - len(text.lstrip())].count("\n") + 1
    lines = {f"line {n}": line.strip() for n, line in enumerate(text.strip().split("\n"), first)}
    filled = {place: line for place, line in lines.items() if line}
    if table := _with_spaced_ids(filled, path):
        return table
    # An empty line between names may hold the place of a class.
    names = [(place, [line]) for place, line in lines.items()]
    if is_sheet and _is_title(title := _in_words(lines[f"line {first}"])):
        return _Table(dict(names[1:]), (title,))
    return _Table(dict(names))


def _split(text: str, delimiter: str) -> dict[str, list[str]]:
    """Return the cells of each line that is neither empty, a comment, nor Excel's `sep=` line."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter), {}
    try:
        for cells in reader:
            is_remark = cells and re.match(r"# |sep=|sep$", cells[0]) and not _has_id(cells)
            if "".join(cells).strip() and not is_remark:
                rows[f"line {reader.line_num}"] = cells
    except csv.Error:
        return {}
    return rows


def _with_header(rows: dict[str, list[str]], delimiter: str, is_sheet: bool) -> _Table | None:
    """Return the table under a header, or None if there is no header.

    The header is the last row with a known title before the first id. Only a spreadsheet may have a
    header and no ids. In other text, such a line is a name.
    """
    cells = list(rows.values())
    first_id = next((number for number, row in enumerate(cells) if _has_id(row)), 0)
    has_ids = 2 * sum(map(_has_id, cells[first_id:])) > len(cells) - first_id
    for number in reversed(range(first_id if has_ids else min(int(is_sheet), len(cells)))):
        titles = tuple(map(_in_words, cells[number]))
        if len(titles) > 1 and any(map(_is_title, titles)):
            body = list(rows.items())[number + 1 :]
            last = len(titles) - 1
            return _Table({p: _folded(_trimmed(row), last, delimiter) for p, row in body}, titles)
    return None


def _with_ids(rows: dict[str, list[str]], delimiter: str) -> _Table | None:
    """Return the table without a header, if most lines have an id in the same place."""
    rows = {place: _trimmed(cells) for place, cells in rows.items()}
    widths = {len(cells) for cells in rows.values()}
    inner = range(1, min(widths) - 1) if len(widths) == 1 else ()
    for column in (0, -1, *inner):
        with_id = [c for c in rows.values() if len(c) > 1 and _id_in(c[column]) is not None]
        if 2 * len(with_id) <= len(rows) or (column and not _differ([c[0] for c in with_id])):
            continue
        if len(widths) > 1 and column == 0:
            rows = {place: _folded(cells, 1, delimiter) for place, cells in rows.items()}
        elif len(widths) > 1:
            rows = {place: [delimiter.join(c[:-1]), c[-1]] for place, c in rows.items()}
        return _Table(rows, (), 0 if delimiter == ":" else None, delimiter, needs_ids=True)
    return None


def _with_spaced_ids(lines: dict[str, str], path: Path) -> _Table | None:
    """Return the table of lines such as `0 cat` or `cat 0`, or None for other lines.

    A name may start or end with a number too, so a space marks ids only if they count lines.
    """
    gap = r"\s+(?:->?\s+)?"
    for pattern in (rf"(?P<id>[0-9]+){gap}(?P<name>.+)", rf"(?P<name>.*?\S){gap}(?P<id>[0-9]+)"):
        matches = {p: match for p, line in lines.items() if (match := re.fullmatch(pattern, line))}
        ids = [match["id"] for match in matches.values()]
        if len(matches) < len(lines) or not _differ([m["name"] for m in matches.values()]):
            continue
        if _counts_from(0, ids):
            return _Table({p: [m["id"], m["name"]] for p, m in matches.items()}, id_column=0)
        for number, (place, match) in enumerate(matches.items(), 1):
            if _id_in(match["id"]) != number and _counts_from(1, ids):
                raise InputError(
                    f"{path}, {place}: the {match['id']} in {lines[place]!r} may be an id, or part "
                    "of the name.",
                    "Write lines of `id: name` with ids from 0, or put each name in double quotes.",
                )
    return None


def _folded(cells: list[str], last: int, delimiter: str) -> list[str]:
    """Join the cells from position `last` on, or add empty ones up to it."""
    return [*(cells + [""] * last)[:last], delimiter.join(cells[last:])]


def _differ(names: list[str]) -> bool:
    """Return whether the names differ without their numbers, unlike "grade 1" and "grade 2"."""
    return 2 * len(set(names)) > len(names)


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a row."""
    return cells[: max(number for number, cell in enumerate(cells, 1) if cell.strip())]


def _has_id(cells: list[str]) -> bool:
    return any(_id_in(cell) is not None for cell in cells)


def _is_title(words: str) -> bool:
    return any(title.fullmatch(words) for title in (_ID_TITLE, _NAME_TITLE, _CLASS_TITLE))


def _in_words(title: str) -> str:
    """Write `ClassId` and `class_id` alike, as "class id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title))).lower()


def read_labels(path: Path, classes: int | None = None) -> list[str] | dict[int, str]:
    """Read the names for `Model.labels` from a text, CSV, JSON or YAML file.

    The result is a list in the order of the classes, or a mapping by id, which may have gaps.
    Given the number of `classes`, it is a list of that length, and names that do not fit are an
    error.
    """
    table = _read_table(path)
    labels = _Columns(table, path).labels() if table.rows else []
    if not any(labels.values() if isinstance(labels, dict) else labels):
        raise InputError(f"{path} holds no labels.", _FORMS)
    return labels if classes is None else for_classes(labels, classes)


class _Columns:
    """Decides what each column of a table holds. A column goes by its position."""

    def __init__(self, table: _Table, path: Path) -> None:
        self.table, self.path, self.places = table, path, list(table.rows)
        self.cells = [list(column) for column in zip_longest(*table.rows.values(), fillvalue="")]
        self.titles = table.titles or ("",) * len(self.cells)
        filled = [c for c, cells in enumerate(self.cells) if any(map(_unquoted, cells))]
        self.numbers = [c for c in filled if self._holds_numbers(c) and len(filled) > 1]
        self.texts = [c for c in filled if c not in self.numbers]

    def labels(self) -> list[str] | dict[int, str]:
        named = self._name_columns()
        candidates = self._id_columns(named)
        if not candidates:
            if self.table.needs_ids:
                first = ": ".join(self.table.rows[self.places[0]])
                raise self._error(0, f"{first[:60]!r} has no class id.", _FORMS)
            return self._names([c for c in named if not self._is_for_ids(c)])
        column = self._only_ids(candidates)
        names = self._names(named or [c for c in self.numbers if c != column][-1:])
        labels = self._by_id(column, names)
        if any(self._ids(other) != self._ids(column) for other in candidates):
            # The other ids may be those of a model with more classes, which a list does not fit.
            return [labels[index] for index in range(len(labels))]
        return {index: name for index, name in labels.items() if name}

    def _holds_numbers(self, column: int) -> bool:
        """Return whether most cells of the column are whole numbers.

        Most is enough, so that a mistyped id is reported and does not turn ids into names.
        """
        count = sum(index is not None for index in self._ids(column))
        is_titled = _ID_TITLE.fullmatch(self.titles[column])
        return 2 * count > len(self.places) or bool(count and is_titled)

    def _is_for_ids(self, column: int) -> bool:
        """Return whether the header marks the column as ids, or has no title for it like pandas."""
        title = self.titles[column]
        return bool(self.table.titles and (not title or _ID_TITLE.fullmatch(title)))

    def _name_columns(self) -> list[int]:
        """Return the columns that make up the name.

        There are none if all hold numbers, and no title tells them apart.
        """
        if not self.table.titles:
            # ImageNet's index has a synset and then the name.
            return self.texts if self.table.delimiter else self.texts[-1:]
        every = [*self.texts, *self.numbers]
        titled = self._titled(_CLASS_NAME_TITLE, every) + self._titled(_CLASS_TITLE, self.texts)
        if titled := titled or self._titled(_NAME_TITLE, every):
            # A column of groups has fewer different names than one of classes.
            return [max(titled, key=lambda c: (c in self.texts, len(set(self.cells[c])), c))]
        texts = [column for column in self.texts if not _ID_TITLE.fullmatch(self.titles[column])]
        if len(texts) > 1:
            one, other = (_unquoted(self.cells[column][0]) for column in texts[:2])
            raise self._error(
                0,
                f"{one[:40]!r} and {other[:40]!r} could each be the name.",
                "In the header, call the column of names `name`.",
            )
        return texts

    def _id_columns(self, named: list[int]) -> list[int]:
        """Return the columns that may hold the ids."""
        columns = [c for c in self.numbers if c not in named]
        if not self.table.titles:
            return [self.table.id_column] if self.table.id_column in columns else columns
        titled = self._titled(_ID_TITLE, columns)
        if named or not titled:
            titled += self._titled(_CLASS_TITLE, columns)
        # Other numbers, such as how many images each class has, are no ids. pandas titles none.
        return titled or [
            c
            for c in columns
            if not self.titles[c] or any(_counts_from(first, self.cells[c]) for first in (0, 1))
        ]

    def _only_ids(self, columns: list[int]) -> int:
        columns = [c for c in columns if _counts_from(0, self.cells[c])] or columns
        columns = [c for c in columns if len(set(self._ids(c))) == len(self.places)] or columns[:1]
        for other in columns[1:]:
            pairs = zip(self._ids(columns[0]), self._ids(other), strict=True)
            for row, (one, another) in enumerate(pairs):
                if one != another:
                    raise self._error(
                        row,
                        f"{one} and {another} could each be the class id.",
                        "Keep one column of ids, under the header `id,name`. In JSON, put the "
                        "mapping under the key `id2label` or `class_to_idx`.",
                    )
        return columns[0]

    def _by_id(self, column: int, names: list[str]) -> dict[int, str]:
        labels: dict[int, str] = {}
        quoting = "" if self.table.titles or not self.table.delimiter else _IF_ALL_NAMES
        for row, (index, name) in enumerate(zip(self._ids(column), names, strict=True)):
            if index is None:
                cell = _unquoted(self.cells[column][row])
                problem = f"{cell[:60]!r} is no class id" if cell else f"{name[:60]!r} has no id"
                fix = "Give it a whole number from 0, or remove it."
                if row == 0 and quoting:
                    fix += " If it is a header, call the columns `id` and `name`."
                raise self._error(row, f"{problem}.", fix + quoting)
            if index in labels:
                problem = f"class {index} is {name[:40]!r} here, and {labels[index][:40]!r} before."
                raise self._error(row, problem, f"Keep one.{quoting}")
            labels[index] = name
        return labels

    def _ids(self, column: int) -> list[int | None]:
        return list(map(_id_in, self.cells[column]))

    def _names(self, columns: list[int]) -> list[str]:
        rows = zip(*(self.cells[column] for column in columns), strict=True)
        return [_unquoted(self.table.delimiter.join(cells)) for cells in rows]

    def _titled(self, title: re.Pattern[str], columns: list[int]) -> list[int]:
        return [column for column in columns if title.fullmatch(self.titles[column])]

    def _error(self, row: int, problem: str, fix: str) -> InputError:
        return InputError(f"{self.path}, {self.places[row]}: {problem}", fix)


def for_classes(labels: Sequence[str] | Mapping[int, str], count: int) -> list[str]:
    """Return a name for each class. One that a mapping leaves out is named by its id."""
    if isinstance(labels, Mapping):
        if max(labels) >= count:
            raise InputError(
                f"The labels go up to id {max(labels)}, and the model's classes are 0 to "
                f"{count - 1}.",
                "Give the labels that it was trained with, numbered from 0.",
            )
        return [labels.get(index, str(index)) for index in range(count)]
    if len(labels) != count:
        # An empty line may hold the place of a class, or only be empty. The count tells which.
        labels = [name for name in labels if name]
    if len(labels) != count:
        raise InputError(
            f"There are {len(labels)} labels, and the model has {count} classes.",
            "Give the labels that it was trained with. If some classes have none, such as a "
            "background, write each line as `id: name`.",
        )
    return list(labels)

"""Reads the names of classes, in the forms in which data sets ship them.

Every form is a table with a row for each class. Its column of whole numbers holds the ids, and its
column of text the names. Without ids, the rows are in the order of the classes. Where several
columns could be either, their titles decide, and then which of them counts from 0. What is still
open after that is an error.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from onnxport._support.files.label_tables import (
    CLASS_TITLE,
    FORMS,
    ID_TITLE,
    NAME_TITLE,
    Table,
    counts_from,
    id_in,
    plain,
    read_table,
)
from onnxport.errors import InputError

_CLASS_NAME_TITLE = re.compile(r"((class|label|category|display) ?)?names?")
_IF_ALL_NAMES = " If each whole line is a name, put them in double quotes."


def read_labels(path: Path) -> list[str] | dict[int, str]:
    """Read the names for `Model.labels` from a text, CSV, JSON or YAML file.

    The result is a list in the order of the classes, or a mapping by id, which may have gaps.
    """
    table = read_table(path)
    labels = _Columns(table, path).labels() if table.rows else []
    if not any(labels.values() if isinstance(labels, dict) else labels):
        raise InputError(f"{path} holds no labels.", FORMS)
    return labels


class _Columns:
    """Decides what each column of a table holds. A column goes by its position."""

    def __init__(self, table: Table, path: Path) -> None:
        self.table, self.path, self.places = table, path, list(table.rows)
        self.cells = [list(column) for column in zip_longest(*table.rows.values(), fillvalue="")]
        self.titles = table.titles or ("",) * len(self.cells)
        filled = [c for c, cells in enumerate(self.cells) if any(map(plain, cells))]
        self.numbers = [c for c in filled if self._holds_numbers(c) and len(filled) > 1]
        self.texts = [c for c in filled if c not in self.numbers]

    def labels(self) -> list[str] | dict[int, str]:
        named = self._name_columns()
        candidates = self._id_columns(named)
        if not candidates:
            if self.table.needs_ids:
                first = ": ".join(self.table.rows[self.places[0]])
                raise self._error(0, f"{first[:60]!r} has no class id.", FORMS)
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
        is_titled = ID_TITLE.fullmatch(self.titles[column])
        return 2 * count > len(self.places) or bool(count and is_titled)

    def _is_for_ids(self, column: int) -> bool:
        """Return whether the header marks the column as ids, or has no title for it like pandas."""
        title = self.titles[column]
        return bool(self.table.titles and (not title or ID_TITLE.fullmatch(title)))

    def _name_columns(self) -> list[int]:
        """Return the columns that make up the name.

        There are none if all hold numbers, and no title tells them apart.
        """
        if not self.table.titles:
            # ImageNet's index has a synset and then the name.
            return self.texts if self.table.delimiter else self.texts[-1:]
        every = [*self.texts, *self.numbers]
        titled = self._titled(_CLASS_NAME_TITLE, every) + self._titled(CLASS_TITLE, self.texts)
        if titled := titled or self._titled(NAME_TITLE, every):
            # A column of groups has fewer different names than one of classes.
            return [max(titled, key=lambda c: (c in self.texts, len(set(self.cells[c])), c))]
        texts = [column for column in self.texts if not ID_TITLE.fullmatch(self.titles[column])]
        if len(texts) > 1:
            one, other = (plain(self.cells[column][0]) for column in texts[:2])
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
        titled = self._titled(ID_TITLE, columns)
        if named or not titled:
            titled += self._titled(CLASS_TITLE, columns)
        # Other numbers, such as how many images each class has, are no ids. pandas titles none.
        return titled or [
            c
            for c in columns
            if not self.titles[c] or any(counts_from(first, self.cells[c]) for first in (0, 1))
        ]

    def _only_ids(self, columns: list[int]) -> int:
        columns = [c for c in columns if counts_from(0, self.cells[c])] or columns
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
                cell = plain(self.cells[column][row])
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
        return list(map(id_in, self.cells[column]))

    def _names(self, columns: list[int]) -> list[str]:
        rows = zip(*(self.cells[column] for column in columns), strict=True)
        return [plain(self.table.delimiter.join(cells)) for cells in rows]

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

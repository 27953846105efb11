"""Reads the rows of a table or of JSON lines, one at a time."""

from __future__ import annotations

import codecs
import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport._runner import texts
from onnxport._support import context
from onnxport.errors import InputError, listing
from onnxport.evaluating.stored import Stored

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_DELIMITERS = "\t,;|"
_FIRST_LINES = 50
_ID = re.compile(r"(?a)[\w.:/-]*\d[\w.:/-]*")

Columns = Mapping[str, Sequence[str]]
"""For each column, the names under which people keep it, the usual one first."""


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, Any]
    """By the names of `Columns`. Those that are absent are left out."""
    unread: Mapping[str, Any] = field(default_factory=dict)
    """The other cells, by their own titles."""

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.line}"

    def error(self, fault: str, fix: str = "Correct or remove that line.") -> InputError:
        return InputError(f"{self.path}, line {self.line}: {fault}.", fix)


def lines_in(path: Path) -> Iterator[str]:
    """Yield the lines of a text in any of the encodings that editors write, without their ends."""
    context.file_read(path)
    try:
        with path.open("rb") as stream:
            encoding = json.detect_encoding(head := stream.read(4096))
        if "\0" in codecs.getincrementaldecoder(encoding)().decode(head):
            raise UnicodeError
        with path.open(encoding=encoding) as text:
            yield from (line.removesuffix("\n") for line in text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16.", "Save it as UTF-8.") from error


def rows_in(path: Path, columns: Columns, optional: Sequence[str] = ()) -> Iterator[Row]:
    """Yield each row that is not blank. A table without a header has the columns in their order."""
    lines = Stored(lines_in(path))
    read = _from_json if path.suffix.lower() in JSON_SUFFIXES else _from_table
    for row in read(path, lines, columns, optional):
        if empty := [name for name in columns if name not in (*optional, *row.cells)]:
            raise row.error(f"it has no {empty[0]}")
        yield row


def _titles(columns: Columns, optional: Sequence[str], row: Row) -> dict[str, str]:
    """Return for each column the key under which the row has it."""
    own = {str(title).strip().casefold(): title for title in row.cells}
    titles: dict[str, str] = {}
    for name, known in columns.items():
        if found := [own[t] for t in known if t in own and own[t] not in titles.values()]:
            titles[name] = found[0]
        elif name not in optional:
            raise row.error(
                f"it has {listing(row.cells) or 'nothing'}, and no {name}",
                f"Name the columns {' and '.join(n for n in columns if n not in optional)}.",
            )
    return titles


def _from_json(
    path: Path, lines: Sequence[str], columns: Columns, optional: Sequence[str]
) -> Iterator[Row]:
    for number, entry in _json_entries(path, lines):
        row = Row(path, number, entry)
        if not isinstance(entry, dict):
            form = json.dumps(dict.fromkeys((n for n in columns if n not in optional), "..."))
            raise row.error(f"it is not JSON like {form}")
        cells = {name: entry.pop(title) for name, title in _titles(columns, optional, row).items()}
        yield Row(path, number, {name: c for name, c in cells.items() if c is not None}, entry)


def _json_entries(path: Path, lines: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Yield the value of each line, or each item if the whole file is one list."""
    if "".join(lines[:_FIRST_LINES]).lstrip().startswith("["):
        yield from enumerate(_parsed("\n".join(lines)) or [None], 1)
    else:
        yield from ((n, _parsed(line)) for n, line in enumerate(lines, 1) if line.strip())


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _from_table(
    path: Path, lines: Sequence[str], columns: Columns, optional: Sequence[str]
) -> Iterator[Row]:
    first = lines[:_FIRST_LINES]
    csv.field_size_limit(2**31 - 1)
    needed = [title for name in columns if name not in optional for title in columns[name]]
    if headers := [found for title in needed if (found := texts.find_header(first, title))]:
        position, delimiter, header = min(headers, key=lambda found: (found[0], -len(found[2])))
        start, width = position + 1, len(header)
        titles = _titles(columns, optional, Row(path, start, dict.fromkeys(header)))
        if twice := [title for title in titles.values() if header.count(title) > 1]:
            raise InputError(f"{path} has several columns named {twice[0]}.", "Keep one.")
        places = {name: header.index(title) for name, title in titles.items()}
    else:
        delimiter, header = _without_header(path, first, columns, optional)
        start, width, places = 0, len(header), {name: n for n, name in enumerate(header)}
    for number, cells in texts.rows_of(lines, start, delimiter, width):
        row = Row(path, number, {})
        if cells is None:
            raise row.error("a quote is not closed", 'Write a quote inside a text as "".')
        if any(map(str.strip, cells[width:])):
            raise row.error(f"it has {len(cells)} cells, not {width}", "Put the text in quotes.")
        read = {name: cells[n] for name, n in places.items() if n < len(cells)}
        unread = {header[n]: c for n, c in enumerate(cells[:width]) if n not in places.values()}
        yield Row(path, number, read, unread)


def _without_header(
    path: Path, first: Sequence[str], columns: Columns, optional: Sequence[str]
) -> tuple[str, list[str]]:
    """Return the delimiter that gives most rows one cell for each column, and those columns."""
    needed = [name for name in columns if name not in optional]
    for delimiter in _DELIMITERS:
        for names in (needed, list(columns)):
            rows = [cells or [""] for _, cells in texts.rows_of(first, 0, delimiter, len(names))]
            fits = [len(cells) == len(names) for cells in rows]
            if not (all(fits[:1]) and sum(fits) >= 0.8 * len(fits)):
                continue
            if names == needed:
                return delimiter, names
            # One more column is as often an id as it is the first text of a pair.
            if not all(_ID.fullmatch(cells[0].strip()) for cells in rows[1:]):
                context.notice(f"{path} has no header. Its columns are read as {listing(names)}.")
                return delimiter, names
    start = next((line for line in first if line.strip()), "")[:100]
    raise InputError(
        f"{path} has no columns named {' and '.join(needed)}, and starts with {start!r}.",
        "Give them those names in its first line.",
    )

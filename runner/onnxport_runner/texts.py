"""Reads files of texts: one on each line, JSON Lines, or a column of a table."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import BadFile

_TABLES, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".txt", *_JSON_LINES, *_TABLES)
DEFAULT_COLUMN = "text"
_PAIR_COLUMN = "text_pair"
_MARKUP = (".json", ".xml", ".html", ".htm", ".yaml", ".yml", ".rtf", ".pdf", ".srt", ".vtt")
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 10

Text = tuple[str, ...]
"""One text, or a pair."""
Entry = tuple[int, Text | BadFile]
"""The number of a line, with its text or with why it has none."""


def entries_in(path: Path, column: str = DEFAULT_COLUMN) -> list[Entry]:
    """Read each line or row that is not blank. Raises `BadFile` if the whole file is unusable.

    `column` is the column of a table, or the key of a JSON object, that holds the text.
    """
    if (suffix := path.suffix.lower()) in _MARKUP:
        raise BadFile(f"its lines are not texts. Save the texts as {', '.join(TEXT_SUFFIXES)}")
    raw = path.read_bytes()
    try:
        content = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise BadFile("it is not UTF-8. Save it as UTF-8") from error
    content = content.replace("\r\n", "\n").replace("\r", "\n")
    if suffix in _TABLES:
        return _from_table(content, column)
    lines = [(n, line) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    return [
        (n, _from_json(line, column) if suffix in _JSON_LINES else (line,)) for n, line in lines
    ]


def texts_in(path: Path) -> dict[int, Text]:
    """Read the texts by the numbers of their lines. Raises `BadFile` for the first bad line."""
    texts = {}
    for line, text in entries_in(path):
        if isinstance(text, BadFile):
            raise BadFile(f"in line {line}, {text}")
        texts[line] = text
    return texts


def as_text(given: Any, key: str = DEFAULT_COLUMN) -> Text | None:
    if isinstance(given, dict):
        given = [given.get(key), *([given[_PAIR_COLUMN]] if _PAIR_COLUMN in given else [])]
    parts = tuple(given) if isinstance(given, list | tuple) else (given,)
    return parts if len(parts) in (1, 2) and all(isinstance(p, str) for p in parts) else None


def _from_json(line: str, key: str) -> Text | BadFile:
    try:
        text = as_text(json.loads(line), key)
    except (ValueError, RecursionError):
        text = None
    forms = f'"a", ["a", "b"] or {{"{key}": "a", "{_PAIR_COLUMN}": "b"}}'
    return text or BadFile(f"it is not JSON like {forms}")


def _from_table(content: str, column: str) -> list[Entry]:
    """Read the rows below the header, which is the first row that names the column."""
    wanted = column.strip().casefold()
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    for delimiter in sorted(_DELIMITERS, key=content[:1000].count, reverse=True):
        rows = _rows(content, delimiter)
        for _, (_, cells) in zip(range(_MOST_TITLE_ROWS), rows, strict=False):
            header = [cell.strip().casefold() for cell in cells or ()]
            if header.count(wanted) > 1:
                raise BadFile(f"several columns are named {column}. Rename all but one")
            if wanted in header:
                return [(line, _from_row(row, header, wanted)) for line, row in rows]
    first = content.strip().partition("\n")[0][:120]
    raise BadFile(
        f"it has no column named {column}, and starts with {first!r}. Give the column of the "
        "texts that name, or give onnxport-predict its name as --text-column"
    )


def _rows(content: str, delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row that is not blank with its first line, and None if its quotes are wrong."""
    reader = csv.reader(
        io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            yield line, None
            continue
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield line, cells


def _from_row(cells: list[str] | None, header: list[str], column: str) -> Text | BadFile:
    if cells is None:
        return BadFile('a quote is not closed. Write a quote inside a text as ""')
    # A text with a bare delimiter in it moves the cells behind it.
    if any(cells[len(header) :]):
        return BadFile(
            f"it has {len(cells)} cells, and the header {len(header)}. Put the text in quotes"
        )
    row = dict(zip(header, cells, strict=False))
    if not row.get(column, "").strip():
        return BadFile(f"its {column} is empty")
    return (row[column], row[_PAIR_COLUMN]) if row.get(_PAIR_COLUMN) else (row[column],)

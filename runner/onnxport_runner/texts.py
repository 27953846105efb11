"""Reads files of texts: one on each line, JSON Lines, or a column of a table."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .errors import BadFile

_TABLES, _JSON_LINES = (".csv", ".tsv", ".tab", ".psv"), (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".txt", *_JSON_LINES, *_TABLES)
DEFAULT_COLUMN = "text"
_PAIR_COLUMN = "text_pair"
_MARKUP = (".json", ".xml", ".html", ".htm", ".yaml", ".yml", ".rtf", ".pdf", ".srt", ".vtt")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 10

Text = tuple[Any, ...]
"""One text, a pair of texts, or the messages of a conversation."""
Entry = tuple[int, Text | BadFile]
"""The number of a line, with its text or with why it has none."""


def entries_in(path: Path, column: str = DEFAULT_COLUMN) -> list[Entry]:
    """Read each line or row that is not blank. Raises `BadFile` if the whole file is unusable.

    `column` is the column of a table, or the key of a JSON object, that holds the text.
    """
    if (suffix := path.suffix.lower()) in _MARKUP:
        raise BadFile(f"its lines are not texts. Save the texts as {', '.join(TEXT_SUFFIXES)}")
    lines = _lines_of(path)
    # Excel saves a table with tabs as .txt.
    titles = lines[0].casefold().split("\t")
    if suffix in _TABLES or (len(titles) > 1 and column.casefold() in titles):
        return _from_table(lines, column)
    return [
        (number, _from_json(line, column) if suffix in _JSON_LINES else (line,))
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]


def is_other_table(path: Path, column: str = DEFAULT_COLUMN) -> bool:
    """Whether it is a table without that column, as a `labels.csv` among files of texts is."""
    if path.suffix.lower() not in _TABLES:
        return False
    try:
        return find_header(_lines_of(path), column.strip().casefold()) is None
    except (BadFile, OSError):
        return False


def texts_in(path: Path) -> dict[int, Text]:
    """Read the texts by the numbers of their lines. Raises `BadFile` for the first bad line."""
    texts = {}
    for line, text in entries_in(path):
        if isinstance(text, BadFile):
            raise BadFile(f"in line {line}, {text}")
        texts[line] = text
    return texts


def as_text(given: Any, key: str = DEFAULT_COLUMN) -> Text | None:
    if isinstance(given, dict) and key not in given and is_conversation(given.get("messages")):
        given = given["messages"]
    if is_conversation(given):
        return tuple(given)
    if isinstance(given, dict):
        given = [given.get(key), given.get(_PAIR_COLUMN)]
        given = given[:1] if given[1] is None else given
    parts = tuple(given) if isinstance(given, list | tuple) else (given,)
    return parts if len(parts) in (1, 2) and all(isinstance(p, str) for p in parts) else None


def is_conversation(given: Any) -> bool:
    """Tell whether it is a list of messages, each with a role."""
    return isinstance(given, list | tuple) and bool(given) and all(map(is_message, given))


def is_message(given: Any) -> bool:
    return isinstance(given, dict) and isinstance(given.get("role"), str)


def _lines_of(path: Path) -> list[str]:
    raw = path.read_bytes()
    try:
        content = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise BadFile("it is not UTF-8. Save it as UTF-8") from error
    return content.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _from_json(line: str, key: str) -> Text | BadFile:
    try:
        text = as_text(json.loads(line), key)
    except (ValueError, RecursionError):
        text = None
    forms = f'"a", ["a", "b"] or {{"{key}": "a", "{_PAIR_COLUMN}": "b"}}'
    return text or BadFile(f"it is not JSON like {forms}")


def _from_table(lines: list[str], column: str) -> list[Entry]:
    wanted = column.strip().casefold()
    if not (found := find_header(lines, wanted)):
        first = next((line for line in lines if line.strip()), "")[:120]
        raise BadFile(
            f"it has no column named {column}, and starts with {first!r}. Give the column of the "
            "texts that name, or give onnxport-predict its name as --text-column"
        )
    position, delimiter, header = found
    if header.count(wanted) > 1:
        raise BadFile(f"several columns are named {column}. Rename all but one")
    rows = rows_of(lines, position + 1, delimiter, len(header))
    return [(line, _from_row(cells, header, wanted)) for line, cells in rows]


def find_header(lines: Sequence[str], column: str) -> tuple[int, str, list[str]] | None:
    """Return the position, the delimiter and the cells of the line that names the column.

    Lines above it must be narrower, as a title is. Otherwise it is a row that holds that word.
    """
    # One cell may be as long as the file, here and in the rows below.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    widest = dict.fromkeys((_NO_DELIMITER, *_DELIMITERS), 0)
    for position, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        for delimiter in widest:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().casefold() for cell in cells]
            filled = sum(map(bool, header))
            if column in header and (filled > widest[delimiter] or delimiter == _NO_DELIMITER):
                return position, delimiter, header
            widest[delimiter] = max(widest[delimiter], filled)
    return None


def rows_of(
    lines: Sequence[str], start: int, delimiter: str, width: int
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row that is not blank with its first line, and None if its quotes are wrong."""
    # Where the delimiter does not occur in texts, many writers never quote, and a quote is text.
    may_be_unquoted = delimiter in ("\t", _NO_DELIMITER)
    while start < len(lines):
        rest = (f"{lines[position]}\n" for position in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, count = next(reader), reader.line_num
        except csv.Error:
            cells, count = None, 1
        taken = [line.split(delimiter) for line in lines[start : start + count]]
        are_rows = all(len(row) == width for row in taken)
        if may_be_unquoted and are_rows and (cells is None or min(count, width) > 1):
            cells, count = taken[0], 1
        if cells is None or any(map(str.strip, cells)):
            yield start + 1, cells
        start += count


def _from_row(cells: list[str] | None, header: list[str], column: str) -> Text | BadFile:
    if cells is None:
        return BadFile('a quote is not closed. Write a quote inside a text as ""')
    # A text with a bare delimiter in it moves the cells behind it.
    if len(cells) > len(header):
        return BadFile(
            f"it has {len(cells)} cells, and the header {len(header)}. Put the text in quotes"
        )
    row = dict(zip(header, cells, strict=False))
    if not row.get(column, "").strip():
        return BadFile(f"its {column} is empty")
    return (row[column], row[_PAIR_COLUMN]) if row.get(_PAIR_COLUMN) else (row[column],)

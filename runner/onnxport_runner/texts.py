"""Reads files of texts: a text on each line, or JSON Lines for pairs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import BadFile

TEXT_SUFFIXES = (".txt", ".jsonl")
Text = tuple[str, ...]
"""One text, or a pair."""


def texts_in(path: Path) -> dict[int, Text]:
    """By the number of the line. Blank lines are passed over."""
    raw = path.read_bytes()
    try:
        content = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise BadFile("it is not UTF-8") from error
    lines = enumerate(content.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    is_json = path.suffix.lower() == ".jsonl"
    return {n: _from_json(line, n) if is_json else (line,) for n, line in lines if line.strip()}


def as_text(given: Any) -> Text | None:
    if isinstance(given, dict):
        given = [given.get("text"), *([given["text_pair"]] if "text_pair" in given else [])]
    parts = tuple(given) if isinstance(given, list | tuple) else (given,)
    return parts if len(parts) in (1, 2) and all(isinstance(p, str) for p in parts) else None


def _from_json(line: str, number: int) -> Text:
    try:
        text = as_text(json.loads(line))
    except (ValueError, RecursionError):
        text = None
    if text is None:
        forms = '"a", ["a", "b"] or {"text": "a", "text_pair": "b"}'
        raise BadFile(f"line {number} is not JSON like {forms}")
    return text

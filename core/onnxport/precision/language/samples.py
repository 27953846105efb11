"""Reads the user's samples for a language model as one plain text."""

from __future__ import annotations

from pathlib import Path

from onnxport._runner import errors, files, pipeline, texts
from onnxport.errors import InputError

_EXCERPTS, _EXCERPT_CHARACTERS = 64, 8192


def read_text(path: Path, steps: pipeline.Pipeline) -> str:
    """Join the texts and messages of a file or a folder. Of many, take pieces from all over."""
    found, _ = files.find_files([path], steps.takes, [])
    lines: list[str] = []
    for entry in files.each_text(found, texts.DEFAULT_COLUMN):
        if isinstance(entry.text, errors.BadFile):
            raise InputError(f"{entry.path}: {entry.text}", "Give texts, one on each line.")
        lines += (t if isinstance(t, str) else str(t.get("content") or "") for t in entry.text)
    if not (text := "\n".join(lines)).strip():
        raise InputError(f"{path} holds no text.", "Give .txt, .jsonl or .csv files.")
    stride = max(len(text) // _EXCERPTS, _EXCERPT_CHARACTERS)
    return "".join(text[at : at + _EXCERPT_CHARACTERS] for at in range(0, len(text), stride))

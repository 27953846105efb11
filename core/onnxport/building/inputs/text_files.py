"""Turns a file of texts into one small file for each, since a sample is known by its file."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxport._runner import errors, texts
from onnxport.errors import InputError


def each_text_as_a_file(path: Path, folder: Path) -> Iterator[tuple[int, Path]]:
    """Write each text of a file into a file of its own, and yield that with its line number.

    A sample is known by its file. Each holds a JSON list of the text, or of the pair.
    """
    try:
        found = texts.texts_in(path)
    except (errors.BadFile, OSError) as error:
        raise InputError(
            f"The samples in {path} cannot be read: {error}.", "Save the file again, or remove it."
        ) from error
    own = Path(tempfile.mkdtemp(dir=folder))
    for line, text in found.items():
        (file := own / f"{line}.jsonl").write_text(json.dumps(text))
        yield line, file

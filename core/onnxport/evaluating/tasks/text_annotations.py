"""Reads the annotation files of text recognition and text detection, which list `data_list`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxport.evaluating.examples import some
from onnxport.evaluating.task import Example
from onnxport.evaluating.tasks.image_files import blaming, locate


def has_data_list(document: Any) -> bool:
    return isinstance(document, dict) and "data_list" in document


def read_data_list(
    document: Any, path: Path, instance: str, read: Callable[[Path, Any], tuple[Any, Any]]
) -> Sequence[Example]:
    """`read` returns the source and the truth of an entry, whose instances look like `instance`."""
    form = f'like {{"img_path": "a.jpg", "instances": [{instance}]}}'
    with blaming(path, f"a data_list of entries {form}"):
        entries = list(document["data_list"])
        names = [str(entry["img_path"]) for entry in entries]

    def examples() -> Iterator[Example]:
        for name, file, entry in zip(names, locate(names, path), entries, strict=True):
            with blaming(f"The entry for {name} in {path}", form):
                found = Example(name, *read(file, entry))
            yield found

    return some(examples(), path)

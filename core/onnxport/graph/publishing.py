"""Moves a finished model to its place, together with its data file."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxport._support.files import writing
from onnxport.graph.store import data_files

_LARGEST_GRAPH = 2**28
"""Of a model without its weights."""


def publish(source: Path, path: Path, record: bytes, clobber: bool = True) -> None:
    """Copy a model with `record` appended: its data first, then the model that names the data."""
    target = path.resolve()
    new = {target.with_name(file.name): file for file in data_files(source)}
    with _alone_in(target.parent):
        old, before = set(data_files(target)), _identity(target)
        try:
            for destination, file in new.items():
                _copy(file, destination, b"", clobber=True)
            _copy(source, path, record, clobber)
        finally:
            # From the disk, since a signal can come between the replacement and the next line.
            is_replaced = _identity(target) != before
            for file in old - new.keys() if is_replaced else new.keys() - old:
                with suppress(OSError):
                    if not _is_named_by_a_neighbour(file):
                        file.unlink()


def _is_named_by_a_neighbour(data: Path) -> bool:
    """The old model may live on as a copy, or under another name."""
    neighbours = (path for path in data.parent.iterdir() if ".onnx" in path.name.lower())
    small = (p for p in neighbours if p.is_file() and p.stat().st_size < _LARGEST_GRAPH)
    return any(os.fsencode(data.name) in path.read_bytes() for path in small if path.name[0] != ".")


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Or a second run could remove the data file that the first is about to name."""
    with ExitStack() as stack:
        with suppress(OSError, ImportError):  # Windows and some network disks cannot
            import fcntl

            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _copy(source: Path, path: Path, tail: bytes, clobber: bool) -> None:
    with source.open("rb") as reader, writing.replacing(path, clobber) as stream:
        shutil.copyfileobj(reader, stream, 2**20)
        stream.write(tail)

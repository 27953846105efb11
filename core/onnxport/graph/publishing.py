"""Copies a finished model to its destinations, so that all of them are replaced or none."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from onnxport._support.files.replacing import already_exists, replacing_file
from onnxport.errors import InputError
from onnxport.graph.packing import packed_data_files
from onnxport.graph.store import data_files

_LARGEST_GRAPH_BYTES = 2**28
"""A larger file holds its own weights, and so names no data file."""
_LOCK_SECONDS = 600


def publish(
    source: Path,
    record: bytes,
    paths: Sequence[Path],
    side_files: Mapping[Path, bytes] | None = None,
    clobber: bool = True,
) -> None:
    """Write the model with `record` appended to each path, and write the side files.

    Data files go first, under new names that no old model uses. Everything else is written in full
    beside its destination, and only then renamed, the first of `paths` first.
    """
    side_files = side_files or {}
    with ExitStack() as stack:
        # In a fixed order, so that two runs cannot each hold the lock that the other waits for.
        for folder in sorted({path.resolve().parent for path in paths}):
            stack.enter_context(locked(folder))
        for path in () if clobber else (*paths, *side_files):
            if path.exists():
                raise already_exists(path)
        for path in paths:
            stack.enter_context(_with_data_files(source, path.resolve()))
        # The stack renames the files in the reverse of the order in which they are opened.
        for path, contents in side_files.items():
            stream = stack.enter_context(replacing_file(path, clobber))
            stream.write(contents)
            _flush_to_disk(stream)
        for path in reversed(paths):
            stream = stack.enter_context(replacing_file(path, clobber))
            _copy(source, stream)
            stream.write(record)
            _flush_to_disk(stream)


@contextmanager
def _with_data_files(source: Path, target: Path) -> Iterator[None]:
    """Copy the model's data files beside `target`. Afterwards, remove those that are unused."""
    new = {target.with_name(file.name): file for file in packed_data_files(source)}
    old, inode_before = set(data_files(target)), _inode(target)
    for destination, file in new.items():
        # Only a name that holds the hash shows that the file there has the same weights.
        if destination.exists() and file not in data_files(source):
            raise InputError(
                f"{destination} exists.", "Choose another folder, or delete that file."
            )
    try:
        for destination, file in new.items():
            with replacing_file(destination) as stream:
                _copy(file, stream)
        yield
    finally:
        # The disk is asked, since a signal can come between the rename and the next line.
        is_replaced = _inode(target) != inode_before
        for file in old - new.keys() if is_replaced else new.keys() - old:
            with suppress(OSError):
                if not models_naming(file):
                    file.unlink()


def models_naming(data: Path) -> list[Path]:
    """Return the models nearby that name a data file, as a copy of the old model would."""
    neighbours = (path for path in data.parent.iterdir() if ".onnx" in path.name.lower())
    small = (p for p in neighbours if p.is_file() and p.stat().st_size < _LARGEST_GRAPH_BYTES)
    return [p for p in small if p.name[0] != "." and os.fsencode(data.name) in p.read_bytes()]


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder, so that no other run removes a data file that this one is about to name."""
    with ExitStack() as stack:
        # Windows and some network disks have no such lock.
        with suppress(OSError, ImportError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _wait_for_lock(descriptor, folder)
        yield


def _wait_for_lock(descriptor: int, folder: Path) -> None:
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise InputError(
        f"Another process has kept {folder} locked for {_LOCK_SECONDS} s.",
        "Stop it, or choose another folder.",
    )


def _copy(source: Path, stream: IO[bytes]) -> None:
    with source.open("rb") as reader:
        shutil.copyfileobj(reader, stream, 2**20)


def _flush_to_disk(stream: IO[bytes]) -> None:
    """Flush a file, so that a full disk shows before any file is renamed."""
    stream.flush()
    os.fsync(stream.fileno())

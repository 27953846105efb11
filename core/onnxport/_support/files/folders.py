"""Writes a folder so that its path holds the old files or the new ones, and never a mix."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxport._support.files import writing
from onnxport.errors import InputError, listing

_AT_WORKING_DIRECTORY, _EXCHANGE = -100, 2
_CLUTTER = (".DS_Store", "Thumbs.db")


def require_replaceable(folder: Path, may_go: Callable[[Path], bool], clobber: bool) -> None:
    """Raise `InputError` unless the folder can be replaced whole. Nothing is created.

    `may_go` tells which of its entries may be deleted.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the model needs a folder.", "Choose another.")
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    if others := [path.name for path in entries if not (may_go(path) or path.name in _CLUTTER)]:
        raise InputError(
            f"{folder} would be replaced whole, and holds other files: {listing(others, 3)}.",
            "Choose a new folder.",
        )
    if entries and not clobber:
        raise writing.already_exists(folder)
    if folder.resolve() == Path.cwd():
        raise InputError("The working directory cannot be replaced.", "Name a folder in it.")
    writing.require_writable(folder.resolve().with_name(".onnxport-folder"), "--output")


@contextmanager
def replacing(folder: Path, may_go: Callable[[Path], bool], clobber: bool) -> Iterator[Path]:
    """Yield a new folder, which replaces `folder` if the block ends without an error."""
    target = folder.resolve()
    new = target.with_name(f".onnxport-{secrets.token_hex(6)}.tmp")
    try:
        new.mkdir(parents=True)
        yield new
        require_replaceable(folder, may_go, clobber)
        if target.exists():
            shutil.copymode(target, new)
            _exchange(new, target)
        else:
            new.rename(target)
    except OSError as error:
        raise writing.unwritable(folder, error) from error
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _exchange(one: Path, other: Path) -> None:
    """Swap two folders.

    Linux does it in one step. Elsewhere, `other` is missing for a moment.
    """
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _AT_WORKING_DIRECTORY
    if swap and swap(here, os.fsencode(one), here, os.fsencode(other), _EXCHANGE) == 0:
        return
    aside = other.rename(one.with_suffix(".old"))
    try:
        one.rename(other)
    except BaseException:
        aside.rename(other)
        raise
    aside.rename(one)

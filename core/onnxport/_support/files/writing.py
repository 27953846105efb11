"""Writes results so that a path holds the old file or the new one, whole."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onnxport.errors import InputError

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_writable(path: Path, flag: str) -> None:
    """Raise `InputError` unless a file can be written at the path. Nothing is created."""
    try:
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder.", "Give the path of a file.")
        if path.exists() and not path.is_file():
            raise InputError(f"{flag} {path} is not a regular file.", "Choose another path.")
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except RuntimeError as error:
        raise InputError(f"{flag} {path} is a link to itself.", "Choose another path.") from error
    except OSError as error:
        raise unwritable(path, error) from error


def require_distinct(
    outputs: Iterable[Path], inputs: Iterable[Path], user: str = "this run"
) -> None:
    """Raise `InputError` if an output is the same file as an input or as another output."""
    taken = {identity: path for path in inputs for identity in _identities(path)}
    for path in outputs:
        for identity in _identities(path):
            if identity in taken:
                raise InputError(
                    f"Writing {path} would overwrite {taken[identity]}, which {user} also uses.",
                    "Choose another path.",
                )
        taken |= dict.fromkeys(_identities(path), path)


def _identities(path: Path) -> list[object]:
    """Return keys of which two paths share one if any kind of link makes them one file."""
    found: list[object] = [os.path.realpath(path)]
    with suppress(OSError):
        found.append((path.stat().st_dev, path.stat().st_ino))
    return found


@contextmanager
def replacing(path: Path, clobber: bool = True) -> Iterator[IO[bytes]]:
    """Write to a temporary file, which replaces `path` only if the block ends without an error."""
    target = path.resolve()
    partial = target.with_name(f".onnxport-{secrets.token_hex(6)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            with suppress(OSError):
                shutil.copymode(target, partial)
            if not clobber and target.exists():
                raise already_exists(path)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def already_exists(path: Path) -> InputError:
    return InputError(f"{path} exists.", "Choose another path, or pass --clobber to replace it.")


def unwritable(path: Path, error: OSError) -> InputError:
    is_full = error.errno in FULL_DISK
    fix = "Free some space, or choose another path." if is_full else "Choose another path."
    return InputError(f"Cannot write {path}: {error.strerror}.", fix)

"""Replaces outputs safely.

A path holds the old file or folder or the new one, whole. Only what an earlier run left there is
replaced, and never a file of the user's.
"""

from __future__ import annotations

import ctypes
import errno
import hashlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from onnxport.errors import InputError, listing

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_WORKING_DIRECTORY, _EXCHANGE = -100, 2
_CLUTTER = (".DS_Store", "Thumbs.db")
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80", b"\x89HDF", b"GGUF")
_LARGEST_REPORT_BYTES = 2**28
_LONGEST_STAMPED_BYTES = 2**23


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
def replacing_file(path: Path, clobber: bool = True) -> Iterator[IO[bytes]]:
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


def require_replaceable_folder(folder: Path, may_go: Callable[[Path], bool], clobber: bool) -> None:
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
        raise already_exists(folder)
    if folder.resolve() == Path.cwd():
        raise InputError("The working directory cannot be replaced.", "Name a folder in it.")
    require_writable(folder.resolve().with_name(".onnxport-folder"), "--output")


@contextmanager
def replacing_folder(folder: Path, may_go: Callable[[Path], bool], clobber: bool) -> Iterator[Path]:
    """Yield a new folder, which replaces `folder` if the block ends without an error."""
    target = folder.resolve()
    new = target.with_name(f".onnxport-{secrets.token_hex(6)}.tmp")
    try:
        new.mkdir(parents=True)
        yield new
        require_replaceable_folder(folder, may_go, clobber)
        if target.exists():
            shutil.copymode(target, new)
            _exchange(new, target)
        else:
            new.rename(target)
    except OSError as error:
        raise unwritable(folder, error) from error
    finally:
        shutil.rmtree(new, ignore_errors=True)


@contextmanager
def adding_to_folder(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a new folder, and a list for the files of `folder` that are to go.

    If the block ends without an error, the new files take their place: all of them, or none. No
    other entry is touched, since it may be a user's repository or a mounted disk.
    """
    work, removed = folder / f".onnxport-{secrets.token_hex(6)}.tmp", list[Path]()
    try:
        with ExitStack() as undo:
            _make_folder(work, undo)
            try:
                yield work / "new", removed
                _move_in(work, folder, removed)
            finally:
                shutil.rmtree(work, ignore_errors=True)
            undo.pop_all()
    except OSError as error:
        raise unwritable(folder, error) from error
    for path in removed:
        for parent in path.relative_to(folder).parents[:-1]:
            _remove_if_empty(folder / parent)


def _move_in(work: Path, folder: Path, removed: Iterable[Path]) -> None:
    """Rename the old files aside and the new ones into place. After an error, rename all back."""
    new = work / "new"
    moves = [(path, work / str(number)) for number, path in enumerate(removed)]
    moves += [(path, folder / path.relative_to(new)) for path in new.rglob("*") if path.is_file()]
    with ExitStack() as undo:
        for source, target in moves:
            _make_folder(target.parent, undo)
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, f"{target} has appeared")
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir()
            undo.callback(_remove_if_empty, path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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


def require_replaceable_file(
    path: Path, flag: str, what: str, is_ours: Callable[[Path], bool]
) -> None:
    """Raise unless the path is free, or holds an empty file or one that `is_ours`."""
    try:
        if not path.is_file() or not path.stat().st_size or is_ours(path):
            return
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.", "Choose another path."
        ) from error
    raise InputError(
        f"{flag} {path} would overwrite a file that is not {what}.",
        "Choose another path, or delete that file.",
    )


def is_model_file(path: Path) -> bool:
    """Return whether it is an ONNX file of any maker, or by its name the remains of one."""
    if path.resolve().suffix.lower() == ".onnx":
        with path.open("rb") as stream:
            head = stream.read(10)
        is_safetensors = head[4:] == b'\0\0\0\0{"'
        return not (head.startswith(_CHECKPOINT_STARTS) or is_safetensors)
    from onnxport._runner import digest  # In a wheel, this imports NumPy.

    return digest.is_onnx_file(path)


def is_report(path: Path) -> bool:
    """Return whether it is a result that onnxport wrote, as JSON or as a page."""
    content = _content(path)
    if content.lstrip().startswith(b"<!doctype html>"):
        return b"<footer>onnxport " in content[-500:]
    try:
        keys = json.loads(content).keys()
        of_a_run, of_eval = {"plugin", "verified", "failure"}, {"data", "metric", "files"}
        return "format" in keys and (of_a_run <= keys or of_eval <= keys)
    except (ValueError, AttributeError, RecursionError):
        return False


def is_junit_xml(path: Path) -> bool:
    """Return whether it is JUnit XML as a batch writes it: one suite, named in each case."""
    try:
        root = ElementTree.fromstring(_content(path))
    except ElementTree.ParseError:
        return False
    classes = {case.get("classname") for case in root.iter("testcase")}
    return root.tag == "testsuites" and len(root) == 1 and classes <= {root[0].get("name")}


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.stat().st_size <= _LARGEST_REPORT_BYTES else b""


def stamped(text: str) -> str:
    """Return the text below a comment with its hash, as YAML and protobuf write comments."""
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"# Written by onnxport, which replaces it only while it is unedited ({digest}).\n{text}"


def may_become(path: Path, text: str) -> bool:
    """Return whether nothing is lost if the file is replaced by this text, with its stamp."""
    with path.open(encoding="utf-8", errors="replace") as stream:
        old = stream.read(_LONGEST_STAMPED_BYTES)
    return old in (text, stamped(old.partition("\n")[2]))

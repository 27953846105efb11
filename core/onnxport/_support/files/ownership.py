"""Tells what an earlier run left at a path from a file of the user's, which is never replaced."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from onnxport.errors import InputError

_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80", b"\x89HDF", b"GGUF")
_LARGEST_REPORT_BYTES = 2**28


def require_replaceable(path: Path, flag: str, what: str, is_ours: Callable[[Path], bool]) -> None:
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


def is_model(path: Path) -> bool:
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
        return {"format", "plugin", "verified", "failure"} <= json.loads(content).keys()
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

"""Spells paths for other readers: from another folder, or for a native library."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PATH_IN_TEXT = re.compile(r"(?P<key>[\w.#]+=)?(?P<path>.+?)(?P<name>:[\w.]+)?", re.DOTALL)


def rebased(value: Any, old: Path, new: Path, is_path: bool) -> Any:
    """Rewrite the paths in an option's value, from the folder `old` to the folder `new`.

    Text counts as a path where a part of it names a file, as in `net.py:Net` or `key=a.pt`.
    """
    if isinstance(value, list | tuple):
        return [rebased(item, old, new, is_path) for item in value]
    if isinstance(value, Mapping):
        return {key: rebased(item, old, new, is_path) for key, item in value.items()}
    if not isinstance(value, str | Path):
        return value
    text = os.path.expanduser(value) if is_path else str(value)  # noqa: PTH111 (never raises)
    if is_path or isinstance(value, Path):
        return relative(text, old, new)
    parts = _PATH_IN_TEXT.fullmatch(text)
    if old == new or not parts or not _names_a_file(parts["path"], old):
        return text
    return f"{parts['key'] or ''}{relative(parts['path'], old, new)}{parts['name'] or ''}"


def _names_a_file(text: str, folder: Path) -> bool:
    if not text.strip("."):
        return False
    path = folder / text
    if Path(text).name != text:  # written as a path, such as data/train or ./data
        return os.path.exists(path)  # noqa: PTH110 (never raises)
    # A bare word may be a folder's name by chance, so it counts only if that is a package.
    return any(map(os.path.isfile, (path, path / "__init__.py")))


def relative(text: str, old: Path, new: Path) -> str:
    """Return a path from `old` as seen from `new`.

    An absolute path changes only if it is inside `new`.
    """
    path = Path(text)
    if path.is_absolute():
        return path.relative_to(new).as_posix() if path.is_relative_to(new) else text
    return text if old == new else Path(os.path.relpath(old / path, new)).as_posix()


def native_name(path: Path) -> str:
    """Return the path as text that onnx and ONNX Runtime can open.

    They encode a name as UTF-8, even where the locale is ASCII or Latin-1.
    """
    return os.fsencode(path).decode(errors="surrogateescape")

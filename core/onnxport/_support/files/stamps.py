"""A first line by which onnxport knows its own text files, and whether they have been edited."""

from __future__ import annotations

import hashlib
from pathlib import Path

_LONGEST_BYTES = 2**23


def stamped(text: str) -> str:
    """Return the text below a comment with its hash, as YAML and protobuf write comments."""
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"# Written by onnxport, which replaces it only while it is unedited ({digest}).\n{text}"


def may_become(path: Path, text: str) -> bool:
    """Return whether nothing is lost if the file is replaced by this text, with its stamp."""
    with path.open(encoding="utf-8", errors="replace") as stream:
        old = stream.read(_LONGEST_BYTES)
    return old in (text, stamped(old.partition("\n")[2]))

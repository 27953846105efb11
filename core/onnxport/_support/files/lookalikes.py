"""Says what a file is when it is not what its name promises."""

from __future__ import annotations

from pathlib import Path

from onnxport.errors import InputError

AGAIN = "Copy or download it again."


def require_real_file(path: Path, what: str) -> bytes:
    """Return the first bytes of a file, or raise if it is empty, a web page or the like.

    `what` names the expected kind, such as "a checkpoint".
    """
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder, not {what}.", "Name the file in it.")
        with path.open("rb") as stream:
            head = stream.read(512)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if not head:
        raise InputError(f"{path} is empty, not {what}.", AGAIN)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not {what}.", "Run: git lfs pull")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{path} is a web page, not {what}.", "Download the file itself.")
    return head

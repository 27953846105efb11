"""An open checkpoint file, with the hash of the bytes that are loaded from it."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from onnxport._support.files.reading import GET_IT_AGAIN
from onnxport.errors import InputError, OnnxportError, brief


class CheckpointFile:
    """An open checkpoint, with the hash of its bytes.

    Training may save over a checkpoint at any time, so the file is opened once and kept open. A new
    file that is renamed onto the path then changes nothing. A write into this same file does, and
    `require_unchanged` finds it. The file is closed when nothing refers to it any more.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.absolute_path = path.absolute()
        self._stream = path.open("rb", buffering=0)
        weakref.finalize(self, self._stream.close)
        self._status = os.fstat(self._stream.fileno())
        self.size = self._status.st_size
        self.sha256 = self._hash()

    def rewound(self) -> IO[bytes]:
        """Return a buffered reader at the start of the file. Dropping it leaves the file open."""
        self._stream.seek(0)
        return open(self._stream.fileno(), "rb", closefd=False)

    def require_unchanged(self) -> None:
        """Raise unless the open file still holds the bytes that were hashed."""
        status = os.fstat(self._stream.fileno())
        # Renaming the file or changing its mode updates its times too, so the bytes decide.
        if version_of(status) != version_of(self._status) and self._hash() != self.sha256:
            raise changed_while_loading(self.path)

    def require_same_path(self) -> None:
        """Raise unless the path still leads to this file. For loaders that open it by name."""
        if not (self.path.exists() and os.path.samestat(self.path.stat(), self._status)):
            raise changed_while_loading(self.path)

    def _hash(self) -> str:
        self._stream.seek(0)
        return hashlib.file_digest(self._stream, "sha256").hexdigest()


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """Return a value that changes whenever a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed_while_loading(path: Path) -> InputError:
    return InputError(
        f"{path} changed while it was being loaded.",
        "Wait until it is completely written, or export a copy of it.",
    )


@contextmanager
def reading(file: CheckpointFile) -> Iterator[None]:
    """Turn a loader's failure into a short error, and check that the file stayed the same."""
    try:
        yield
    except OnnxportError:
        file.require_unchanged()
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{file.path} refers to code that cannot be imported: {brief(error)}",
            "Name the file that defines the model, or install the missing package.",
        ) from error
    except Exception as error:
        file.require_unchanged()
        raise InputError(
            f"{file.path} is cut short or damaged: {brief(error, 160)}", GET_IT_AGAIN
        ) from error
    file.require_unchanged()

"""Output streams that survive a closed pipe and any character."""

from __future__ import annotations

import errno
import io
import os
import select
import sys
from typing import Any, TextIO

# Windows reports a pipe without a reader as EINVAL.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


def open_output(descriptor: int, encoding: str | None = None, closefd: bool = True) -> TextIO:
    """Open a text stream that takes any character, and drops its output once nobody reads it.

    Without this, `onnxport run ... | head -1` would exit with 1 although the file was written.
    Catching `BrokenPipeError` further up is too late, since rich and typer each exit on it.
    """
    buffer = io.BufferedWriter(_PipeTolerantFile(descriptor, "w", closefd))
    return io.TextIOWrapper(buffer, encoding, errors="backslashreplace", line_buffering=True)


class _PipeTolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            return len(data)


def standard_stream(descriptor: int, stream: TextIO | None) -> TextIO:
    """Return a replacement for stdout or stderr that works even if it is closed or unread."""
    if stream is None or _has_no_reader(descriptor):
        # Child processes and C++ code write to the descriptor directly, so it must be usable too.
        null = os.open(os.devnull, os.O_WRONLY)
        if null == descriptor:
            os.set_inheritable(descriptor, True)
        else:
            os.dup2(null, descriptor)
            os.close(null)
    elif isinstance(stream, io.TextIOWrapper) and stream.isatty():
        # A terminal keeps Python's own stream, which knows how to write to a Windows console.
        stream.reconfigure(errors="backslashreplace")
        return stream
    return open_output(descriptor, stream.encoding if stream else None, closefd=False)


def _has_no_reader(descriptor: int) -> bool:
    if sys.platform != "linux":  # Other systems lack `poll`, or support it only for some files.
        return False
    poller = select.poll()
    poller.register(descriptor, select.POLLERR)
    return bool(poller.poll(0))

"""The command as a whole process, which unlike a library may tune the interpreter."""

from __future__ import annotations

import atexit
import errno
import gc
import io
import logging
import os
import select
import sys
from typing import Any, TextIO

from onnxport.cli.main import main

# Windows reports a pipe without a reader as EINVAL.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


def console() -> None:
    # Importing torch creates a million objects that live until the end. Scanning them for garbage
    # again and again would take a good part of a run.
    gc.set_threshold(100_000, 50, 100)
    # Threads that spin while they wait would take the cores from the exporter's process.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    sys.stdout = _standard_stream(1, sys.stdout)
    sys.stderr = _standard_stream(2, sys.stderr)
    _log_frameworks_to_stderr()
    try:
        main()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            atexit.register(_exit_without_teardown, stop.code or 0)
        raise


def open_output(descriptor: int, encoding: str | None = None, closefd: bool = True) -> TextIO:
    """A text stream that takes any character, and drops its output once nobody reads it.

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


def _standard_stream(descriptor: int, stream: TextIO | None) -> TextIO:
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


def _log_frameworks_to_stderr() -> None:
    """Plugins pass their framework's log to this logger. A run hides stderr unless given `-v`."""
    logger = logging.getLogger("onnxport.frameworks")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def _exit_without_teardown(code: int) -> None:
    """Run the other exit handlers, and end the process before Python frees every object.

    With torch imported, that teardown takes about a second. `gc.freeze()` would save the same
    time, but nanobind, with which Triton is built, then reports each frozen object as a leak.
    As an exit handler, this runs after Python has waited for the remaining threads.
    """
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)

"""The entry point of the `onnxport` program, which unlike a library may tune the interpreter."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import sys
from contextlib import suppress

from onnxport._support.this_process import reuse_large_blocks
from onnxport.cli.main import main
from onnxport.cli.streams import standard_stream

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def console() -> None:
    # Importing torch creates a million objects that live until the end. Scanning them for garbage
    # again and again would take a good part of a run.
    gc.set_threshold(100_000, 50, 100)
    # Threads that spin while they wait would take the cores from the exporter's process.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if sys.argv[1:2] in (["run"], ["verify"]):
        reuse_large_blocks()
    sys.stdout = standard_stream(1, sys.stdout)
    sys.stderr = standard_stream(2, sys.stderr)
    _log_frameworks_to_stderr()
    # The first handler to be registered is the last to run.
    atexit.register(_speed_up_exit)
    main()


def _log_frameworks_to_stderr() -> None:
    """Send the log that plugins pass on to stderr, which a run hides unless given `-v`."""
    logger = logging.getLogger("onnxport.frameworks")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def _speed_up_exit() -> None:
    """Spare the exit a last scan of torch's objects, which would take about a second.

    nanobind, with which Triton is built, then reports each of its frozen objects as a leak. It does
    so after Python has finished, so nothing else is lost by closing stderr here.
    """
    # A frozen file is never closed, so one that a plugin has left open is flushed now.
    for file in [found for found in gc.get_objects() if type(found) in _BUFFERED_FILES]:
        with suppress(OSError, ValueError):
            file.flush()
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

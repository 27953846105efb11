"""The command as a whole process, which unlike a library may tune the interpreter."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys

from onnxport.cli.main import main
from onnxport.cli.streams import standard_stream


def console() -> None:
    # Importing torch creates a million objects that live until the end. Scanning them for garbage
    # again and again would take a good part of a run.
    gc.set_threshold(100_000, 50, 100)
    # Threads that spin while they wait would take the cores from the exporter's process.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    sys.stdout = standard_stream(1, sys.stdout)
    sys.stderr = standard_stream(2, sys.stderr)
    _log_frameworks_to_stderr()
    try:
        main()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            atexit.register(_exit_without_teardown, stop.code or 0)
        raise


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

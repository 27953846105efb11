"""The command as a whole process, which unlike a library may tune the interpreter."""

from __future__ import annotations

import gc
import io
import os
import sys

from onnxport.cli.main import main


def console() -> None:
    # torch's million objects live to the end. Scanning them again and again, and once more at the
    # exit, would take a fifth of a run.
    gc.set_threshold(100_000, 50, 100)
    # Threads that spin while they wait would take the cores from the exporter's process.
    if sys.argv[1:2] != ["bench"]:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    for stream in (sys.stdout, sys.stderr):  # names in any script, on any terminal
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        main()
    finally:
        gc.freeze()

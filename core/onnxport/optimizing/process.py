"""The child process in which the optimizer passes run. It is started again if a pass kills it."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport._support.children import Keeper, Resident
from onnxport.errors import brief

WORKER = "onnxport.optimizing.worker"
"""Named in a string, so that the parent can start the child before it imports onnx itself."""
_LIBRARIES = ("onnxsim", "onnxoptimizer", WORKER)
_TIME_LIMIT_SECONDS = 1800


def start_early(process: Resident) -> None:
    """Start the child before a run imports torch.

    Both processes need onnx, which takes a second to import. So the parent does that first, and
    shares it by a fork.
    """
    if children.can_fork() and "torch" not in sys.modules:
        with suppress(Exception):  # The run reports that when it checks its libraries.
            importlib.import_module("onnx")
    process.start()


def run_pass(process: Resident, function: str, source: Path, destination: Path) -> str | None:
    """Apply the pass MODULE:FUNCTION to a file, and return what went wrong, if anything."""
    work = partial(_apply, function, source.absolute(), destination.absolute())
    try:
        return process.call(work, _TIME_LIMIT_SECONDS)
    except (children.Crashed, children.TimedOut) as error:
        return children.in_words(error)


def import_passes() -> None:
    """Import the optimizers. One that fails does so again in its own pass, which is left out."""
    for name in _LIBRARIES:
        with suppress(Exception):
            importlib.import_module(name)


def _start_up() -> None:
    # onnxsim imports torch if it can, which takes seconds and half a gigabyte.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import_passes()


def _may_fork() -> bool:
    """Tell whether a fork would share onnx and hold no model, or share the passes as in a batch."""
    is_early = "onnx" in sys.modules and "torch" not in sys.modules
    return is_early or all(name in sys.modules for name in _LIBRARIES)


def _apply(function: str, source: Path, destination: Path) -> str | None:
    try:
        importlib.import_module(WORKER).apply(pkgutil.resolve_name(function), source, destination)
    except Exception as error:
        return f"failed ({brief(error, 120)})"
    return None


OPTIMIZER_PROCESS = Keeper(_start_up, _may_fork)
shared_process = OPTIMIZER_PROCESS.shared

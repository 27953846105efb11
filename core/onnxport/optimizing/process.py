"""The child process in which the optimizer passes run. It is started again if a pass kills it."""

from __future__ import annotations

import atexit
import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport.errors import brief

WORKER = "onnxport.optimizing.worker"
"""Named in a string, so that the parent can start the child before it imports onnx itself."""
_LIBRARIES = ("onnxsim", "onnxoptimizer", WORKER)
_TIME_LIMIT_SECONDS = 1800
_MOST_BYTES_KEPT = 300_000_000


class OptimizerProcess:
    def __init__(self) -> None:
        self._child: children.Child | None = None
        self._is_fork = False

    def start(self) -> children.Child:
        """Returns at once. The child imports the passes while the parent does other work."""
        if self._child is None:
            # A batch has imported the passes already, and a fork shares them.
            self._is_fork = children.can_fork() and all(name in sys.modules for name in _LIBRARIES)
            self._child = children.Child(_start_up, fork=self._is_fork, log=children.NOWHERE)
        return self._child

    def run(self, function: str, source: Path, destination: Path) -> str | None:
        """Apply the pass MODULE:FUNCTION to a file. Returns what went wrong, if anything."""
        child = self.start()
        try:
            child.result(_TIME_LIMIT_SECONDS)
            child.submit(partial(_apply, function, source.absolute(), destination.absolute()))
            return child.result(_TIME_LIMIT_SECONDS)
        except (children.Crashed, children.TimedOut) as error:
            self.stop()
            return f"{'crashed' if isinstance(error, children.Crashed) else 'hung'} ({error})"
        except BaseException:
            # Otherwise its next answer would be the one to this request.
            self.stop()
            raise

    def is_worth_keeping(self) -> bool:
        """A fork would hold on to the parent's memory and files, and is quick to make again."""
        if self._child is None or self._is_fork:
            return False
        return 0 < self._child.resident_bytes() <= _MOST_BYTES_KEPT

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None


_shared: ContextVar[OptimizerProcess | None] = ContextVar("optimizer_process", default=None)
_kept: dict[int, OptimizerProcess] = {}
"""By the id of the process that it is a child of."""


@contextmanager
def shared_process() -> Iterator[OptimizerProcess]:
    """Nested uses share one process. It is kept for the next run, which saves that its imports."""
    if outer := _shared.get():
        yield outer
        return
    # A child dies with the thread that started it, and belongs to no fork of this process.
    may_keep = threading.current_thread() is threading.main_thread()
    process = _kept.pop(os.getpid(), OptimizerProcess()) if may_keep else OptimizerProcess()
    if not process.is_worth_keeping():
        process.stop()
    token = _shared.set(process)
    try:
        yield process
    finally:
        _shared.reset(token)
        if may_keep and process.is_worth_keeping():
            _kept[os.getpid()] = process
        else:
            process.stop()


@atexit.register
def stop_kept_process() -> None:
    if process := _kept.pop(os.getpid(), None):
        process.stop()


def import_passes() -> None:
    """A library that fails to import fails again in its own pass, which is then left out."""
    for name in _LIBRARIES:
        with suppress(Exception):
            importlib.import_module(name)


def _start_up() -> None:
    # onnxsim imports torch if it can, which takes seconds and half a gigabyte.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import_passes()
    # It may outlive the run, and must not keep the run's folder from being deleted.
    os.chdir(Path.cwd().anchor)


def _apply(function: str, source: Path, destination: Path) -> str | None:
    try:
        importlib.import_module(WORKER).apply(pkgutil.resolve_name(function), source, destination)
    except Exception as error:
        return f"failed ({brief(error, 120)})"
    return None

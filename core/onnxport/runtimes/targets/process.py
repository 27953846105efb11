"""A target behind the runtime protocol, as the run's own process sees it."""

from __future__ import annotations

import pkgutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import children, context
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed
from onnxport.runtimes.targets import discovery
from onnxport.spec import Array

if TYPE_CHECKING:
    from onnxport.runtimes.targets.worker import TargetInfo

_WORKER = "onnxport.runtimes.targets.worker"
"""Named in a string, so that the parent can start the child before it imports onnx itself."""
_SECONDS_TO_LOAD = 3600
"""Enough to install a runtime, or to build an engine."""
_SECONDS_PER_CALL = 600


class TargetProcess:
    """Starts its child at once, and again after a crash."""

    def __init__(self, name: str, folder: Path, threads: int = 0) -> None:
        self.name = name
        self.at_default_precision = False
        """Set this before `activate`."""
        self._start = partial(_in_child, "start", name, threads, folder)
        self._info: TargetInfo | None = None
        self._path: Path | None = None
        self._child: children.Child | None = self._new_child()

    def wait_until_started(self) -> TargetInfo:
        """Raises `InputError` if the runtime is missing."""
        if self._info is None:
            assert self._child is not None
            try:
                self._info = self._child.result(_SECONDS_TO_LOAD)
            except (children.Crashed, children.TimedOut) as error:
                raise discovery.broken(self.name, f"{_in_words(error)}.") from error
        return self._info

    @property
    def info(self) -> TargetInfo:
        return self.wait_until_started()

    @property
    def description(self) -> str:
        return self.info.description

    def activate(self, model: Path | bytes) -> None:
        assert isinstance(model, Path), "Targets only get files."
        self._path = model.absolute()
        try:
            self._call(_SECONDS_TO_LOAD, "activate", self._path, self.at_default_precision)
        except (children.Crashed, children.TimedOut) as error:
            raise CannotLoad(_in_words(error)) from error

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._on_active_file("infer", list(inputs))

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return self._on_active_file("time_calls", list(inputs), seconds, fewest, more=seconds)

    def deactivate(self) -> None:
        if self._child:
            # A runtime that fails here is replaced, and the file is not to blame.
            try:
                self._call(_SECONDS_PER_CALL, "deactivate")
            except Exception:
                self.stop()

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _on_active_file(self, function: str, *arguments: Any, more: float = 0) -> Any:
        assert self._path is not None
        try:
            if self._child is None:
                self.activate(self._path)
            return self._call(_SECONDS_PER_CALL + more, function, *arguments)
        except (children.Crashed, children.TimedOut) as error:
            raise InferenceFailed(_in_words(error)) from error
        except CannotLoad as error:
            raise InferenceFailed(error.message) from error

    def _call(self, seconds: float, function: str, *arguments: Any) -> Any:
        self.wait_until_started()
        try:
            if self._child is None:
                self._child = self._new_child()
                self._child.result(_SECONDS_TO_LOAD)
            self._child.submit(partial(_in_child, function, *arguments))
            return self._child.result(seconds)
        except (children.Crashed, children.TimedOut):
            self.stop()
            raise

    def _new_child(self) -> children.Child:
        return children.Child(self._start, fork=False, log=children.NOWHERE, on_message=_relay)


@contextmanager
def starting(names: Sequence[str], threads: int = 0) -> Iterator[list[TargetProcess]]:
    """Returns at once. The runtimes load while the caller does other work."""
    for name in names:
        discovery.parse(name)
    with ExitStack() as stack:
        targets = []
        for name in names:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxport-"))
            targets.append(TargetProcess(name, Path(folder), threads))
            stack.callback(targets[-1].stop)
        yield targets


def _in_child(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"{_WORKER}:{function}")(*arguments)


def _relay(message: str) -> None:
    if isinstance(message, context.Announcement):
        context.announce(message)
    else:
        context.progress(message)


def _in_words(error: Exception) -> str:
    return f"it {'crashed' if isinstance(error, children.Crashed) else 'hung'} ({error})"

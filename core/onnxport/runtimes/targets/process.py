"""A target behind the runtime protocol, as the run's own process sees it."""

from __future__ import annotations

import pkgutil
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
    from onnxport.runtimes.targets.in_child import TargetInfo

_WORKER = "onnxport.runtimes.targets.in_child"
"""Named in a string, so that the parent can start the child before it imports onnx itself."""
_TIME_LIMIT_SECONDS = 3600
"""For any one call. That may install a runtime, or build an engine."""


class TargetProcess:
    """Its child loads at once, and is made again after a crash."""

    def __init__(self, name: str, threads: int = 0) -> None:
        self.name, self._threads = name, threads
        self.at_default_precision = False
        """Set this before `activate`."""
        self._info: TargetInfo | None = None
        self._path: Path | None = None
        self._child: children.Child | None = _new_child()

    def _start(self) -> TargetInfo:
        """The child does nothing before this call, so an install is never begun unannounced."""
        child = self._child = self._child or _new_child()
        try:
            child.result(_TIME_LIMIT_SECONDS)
            child.submit(partial(_in_child, "start", self.name, self._threads))
            self._info = child.result(_TIME_LIMIT_SECONDS)
        except (children.Crashed, children.TimedOut) as error:
            raise discovery.broken(self.name, f"it {children.in_words(error)}.") from error
        return self._info

    @property
    def info(self) -> TargetInfo:
        """The first use starts the runtime, and raises `InputError` if that is missing."""
        return self._info or self._start()

    @property
    def description(self) -> str:
        return self.info.description

    def activate(self, model: Path | bytes) -> None:
        assert isinstance(model, Path), "Targets only get files."
        self._path = model.absolute()
        try:
            self._call("activate", self._path, self.at_default_precision)
        except (children.Crashed, children.TimedOut) as error:
            raise CannotLoad(f"it {children.in_words(error)}") from error

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._on_active_file("infer", list(inputs))

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return self._on_active_file("time_calls", list(inputs), seconds, fewest)

    def deactivate(self) -> None:
        if self._child:
            # A runtime that fails here is replaced, and the file is not to blame.
            try:
                self._call("deactivate")
            except Exception:
                self.stop()

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _on_active_file(self, function: str, *arguments: Any) -> Any:
        assert self._path is not None
        try:
            if self._child is None:
                self.activate(self._path)
            return self._call(function, *arguments)
        except (children.Crashed, children.TimedOut) as error:
            raise InferenceFailed(f"it {children.in_words(error)}") from error
        except CannotLoad as error:
            raise InferenceFailed(error.message) from error

    def _call(self, function: str, *arguments: Any) -> Any:
        if self._child is None or self._info is None:
            self._start()
        assert self._child is not None
        try:
            self._child.submit(partial(_in_child, function, *arguments))
            return self._child.result(_TIME_LIMIT_SECONDS)
        except (children.Crashed, children.TimedOut):
            self.stop()
            raise


@contextmanager
def starting(names: Sequence[str], threads: int = 0) -> Iterator[list[TargetProcess]]:
    """Returns at once. The children load while the caller does other work."""
    for name in names:
        discovery.parse(name)
    with ExitStack() as stack:
        targets = []
        for name in names:
            targets.append(TargetProcess(name, threads))
            stack.callback(targets[-1].stop)
        yield targets


def _new_child() -> children.Child:
    # As a job, it takes an installer or a server with it when it is stopped.
    load = partial(_in_child, "load")
    return children.Child(load, fork=False, log=children.NOWHERE, is_job=True, on_message=_relay)


def _in_child(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"{_WORKER}:{function}")(*arguments)


def _relay(message: str) -> None:
    if isinstance(message, context.Announcement):
        context.announce(message)
    else:
        context.progress(message)

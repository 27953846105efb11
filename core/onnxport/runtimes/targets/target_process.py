"""A target behind the runtime protocol, as the run's own process sees it."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import children, context
from onnxport._support.children import Resident
from onnxport.runtimes.protocol import CannotLoad, as_inference_failure
from onnxport.runtimes.targets.base import broken_target, parse_target
from onnxport.spec import Array

if TYPE_CHECKING:
    from onnxport.runtimes.targets.in_child import TargetInfo

_IN_CHILD = "onnxport.runtimes.targets.in_child"
"""Named in a string, so that the parent can start the child before it imports onnx itself."""
_TIME_LIMIT_SECONDS = 3600
"""The limit for any one call, which may install a runtime, or build an engine."""


class TargetProcess:
    """A `Runtime` that runs a target in a child process.

    The child begins its imports at once. After a crash, the next call gets a new child, which
    starts the target and loads the file again.
    """

    def __init__(self, name: str, threads: int = 0) -> None:
        self.name, self._threads = name, threads
        self.at_default_precision = False
        """Set this before `activate`."""
        self._info: TargetInfo | None = None
        self._path: Path | None = None
        self._started_in: children.Child | None = None
        # As a job, the child takes an installer or a server with it when it is stopped.
        self._process = Resident(partial(_in_child, "load"), is_job=True, on_message=_relay)
        self._process.start()

    @property
    def info(self) -> TargetInfo:
        """What the target can do. The first use starts it, and raises `InputError` if it fails."""
        return self._info or self._start()

    @property
    def description(self) -> str:
        return self.info.description

    def activate(self, model: Path | bytes) -> None:
        assert isinstance(model, Path), "Targets only get files."
        self._path = model.absolute()
        if not self._is_started:
            self._start()
        try:
            self._call("activate", self._path, self.at_default_precision)
        except (children.Crashed, children.TimedOut) as error:
            raise CannotLoad(f"it {children.in_words(error)}") from error

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._on_active_file("infer", list(inputs))

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return self._on_active_file("time_calls", list(inputs), seconds, fewest)

    def deactivate(self) -> None:
        if self._is_started:
            # A runtime that fails here is replaced, and the file is not to blame.
            try:
                self._call("deactivate")
            except Exception:
                self.stop()

    def stop(self) -> None:
        self._process.stop()

    @property
    def _is_started(self) -> bool:
        return self._process.serves_as(self._started_in)

    def _start(self) -> TargetInfo:
        """Start the target in the child. Only this call may install a runtime, and it says so."""
        child = self._process.start()
        try:
            info: TargetInfo = self._call("start", self.name, self._threads)
        except (children.Crashed, children.TimedOut) as error:
            raise broken_target(self.name, f"it {children.in_words(error)}.") from error
        self._info, self._started_in = info, child
        return info

    def _on_active_file(self, function: str, *arguments: Any) -> Any:
        assert self._path is not None
        with as_inference_failure("it"):
            if not self._is_started:
                self.activate(self._path)
            return self._call(function, *arguments)

    def _call(self, function: str, *arguments: Any) -> Any:
        return self._process.call(partial(_in_child, function, *arguments), _TIME_LIMIT_SECONDS)


@contextmanager
def starting(names: Sequence[str], threads: int = 0) -> Iterator[list[TargetProcess]]:
    """Yield a process for each target, at once. They load while the caller does other work."""
    for name in names:
        parse_target(name)
    with ExitStack() as stack:
        targets = []
        for name in names:
            targets.append(TargetProcess(name, threads))
            stack.callback(targets[-1].stop)
        yield targets


def _in_child(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"{_IN_CHILD}:{function}")(*arguments)


def _relay(message: str) -> None:
    if isinstance(message, context.Announcement):
        context.announce(message)
    else:
        context.progress(message)

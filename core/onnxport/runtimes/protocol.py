"""What the checks need from a program that runs ONNX files, and helpers that work with any."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from onnxport._support import children
from onnxport._support.arrays import ArrayStore
from onnxport.errors import VerificationError
from onnxport.spec import Array, Feed

OutputsByInput = Sequence[Sequence[Array] | None]
"""The file's outputs on each input, or None where it failed."""


class CannotLoad(VerificationError):
    """The file is invalid, or has an operator that the runtime lacks."""


class InferenceFailed(Exception):
    """The runtime loaded the file and failed on these inputs. The text is fit to show."""


class Runtime(Protocol):
    """Runs one file at a time. While it is not active it holds nothing, and can be pickled."""

    @property
    def description(self) -> str:
        """The name, version and device, as the summary and the record give them."""

    def activate(self, model: Path | bytes) -> None:
        """Load a file, or a serialized model. Raises `CannotLoad`."""

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        """Return the outputs for inputs in the file's order. Raises `InferenceFailed`.

        In the installed ONNX Runtime, the optional inputs may follow.
        """

    def deactivate(self) -> None:
        """Free what `activate` took."""


R = TypeVar("R", bound=Runtime)


@contextmanager
def active(runtime: R, model: Path | bytes) -> Iterator[R]:
    """Keep a file loaded in the runtime while the block runs."""
    runtime.activate(model)
    try:
        yield runtime
    finally:
        runtime.deactivate()


@contextmanager
def as_inference_failure(subject: str) -> Iterator[None]:
    """Raise `InferenceFailed` if a runtime's process dies, or cannot load its file again.

    `subject` names the runtime in the message.
    """
    try:
        yield
    except (children.Crashed, children.TimedOut) as error:
        raise InferenceFailed(f"{subject} {children.in_words(error)}") from error
    except CannotLoad as error:
        raise InferenceFailed(error.message) from error


def infer_all(
    runtime: Runtime, path: Path, feeds: Sequence[Feed], output_count: int, store: ArrayStore
) -> OutputsByInput:
    """Return the first `output_count` outputs on each feed. After a crash, all are None."""
    answers: list[Sequence[Array] | None] = []
    try:
        with active(runtime, path):
            for feed in feeds:
                try:
                    answers.append(store.keep(runtime.infer(feed)[:output_count]))
                except InferenceFailed as error:
                    if _is_crash(error):
                        raise
                    answers.append(None)
    except (CannotLoad, InferenceFailed) as error:
        if not _is_crash(error):
            raise
        return [None] * len(feeds)
    return answers


def _is_crash(error: Exception) -> bool:
    return isinstance(error.__cause__, children.Crashed | children.TimedOut)


def time_calls(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """Call for some seconds, and at least so many times. Return the time of each call."""
    end, times = time.perf_counter() + seconds, list[float]()
    while (started := time.perf_counter()) < end or len(times) < fewest:
        call()
        times.append(time.perf_counter() - started)
    return times

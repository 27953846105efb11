"""What the checks need from a program that runs ONNX files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from onnxport._support import children
from onnxport.errors import VerificationError
from onnxport.spec import Array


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
        """Return the outputs for inputs in the file's order. Raises `InferenceFailed`."""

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

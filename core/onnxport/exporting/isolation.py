"""Runs native code in a forked process. An exporter's C++ passes can crash on a large graph."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from onnxport.errors import ExportError

T = TypeVar("T")


class Crashed(ExportError):
    """The forked process ended without an answer."""


@contextmanager
def started(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives a function that waits for what `work` returns or raises, which must pickle.

    Forking is safe with torch only on Linux. Elsewhere the work is done when it is waited for.
    """
    if sys.platform != "linux":
        yield work
        return
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # the parent's thread pool did not come along
            with os.fdopen(writer, "wb") as stream:
                pickle.dump(_outcome(work), stream)
        finally:
            os._exit(0)
    try:
        os.close(writer)
        with os.fdopen(reader, "rb") as answers:
            yield lambda: _unpacked(answers.read())
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _unpacked(answer: bytes) -> Any:
    if not answer:
        raise Crashed("The exporter crashed.")
    value, error = pickle.loads(answer)
    if error:
        raise error
    return value


def _outcome(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        error.add_note(traceback.format_exc()[-20_000:])  # a traceback does not pickle
        return None, error

"""Runs an exporter in a forked process, since its C++ passes can crash on a large graph."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from onnxport.errors import ExportError

T = TypeVar("T")


def isolated(work: Callable[[], T]) -> T:
    """What `work` returns or raises must pickle. Forking is safe with torch only on Linux."""
    if sys.platform != "linux":
        return work()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # the parent's thread pool did not come along
            with os.fdopen(writer, "wb") as stream:
                pickle.dump(_outcome(work), stream)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as answers:
            answer = answers.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if not answer:
        raise ExportError("The exporter crashed.")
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

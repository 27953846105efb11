"""Runs a file in a child process, so that a crash of the runtime is only a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from onnxport._support import children
from onnxport._support.array_store import ArrayStore
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import InferenceFailed, Runtime, active
from onnxport.spec import Array, Feed

T = TypeVar("T")
Answers = Sequence[Sequence[Array] | None]
"""The file's outputs on each input, or None where it failed."""
_SECONDS_PER_INPUT = 600


def call_isolated(runtime: Runtime, work: Callable[[], T], seconds: float) -> T | None:
    """The result of `work`, which uses the runtime. None after a crash or a hang."""
    if not isinstance(runtime, OnnxRuntime):
        # A target has a process of its own already.
        return work()
    # A GPU cannot be used after a fork.
    with children.Child(work, fork=runtime.is_on_cpu and children.can_fork()) as child:
        try:
            return child.result(seconds)
        except (children.Crashed, children.TimedOut):
            return None


def infer_isolated(
    runtime: Runtime, path: Path, feeds: Sequence[Feed], output_count: int, store: ArrayStore
) -> Answers:
    """The first `output_count` outputs on each feed. After a crash, all are None."""
    work = partial(_infer_all, runtime, path, feeds, output_count, store)
    return call_isolated(runtime, work, _SECONDS_PER_INPUT * (len(feeds) + 1)) or [None] * len(
        feeds
    )


def _infer_all(
    runtime: Runtime, path: Path, feeds: Sequence[Feed], output_count: int, store: ArrayStore
) -> Answers:
    answers: list[Sequence[Array] | None] = []
    with active(runtime, path):
        for feed in feeds:
            try:
                answers.append(store.keep(runtime.infer(feed)[:output_count]))
            except InferenceFailed:
                answers.append(None)
    return answers

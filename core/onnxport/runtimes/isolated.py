"""Runs a file in a child process, so that a crash of the runtime is only a result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onnxport._support import children
from onnxport._support.array_store import ArrayStore
from onnxport.runtimes.protocol import InferenceFailed, Runtime, active
from onnxport.spec import Array, Feed

Answers = Sequence[Sequence[Array] | None]
"""The file's outputs on each input, or None where it failed."""
_SECONDS_PER_INPUT = 600


def infer_isolated(
    runtime: Runtime,
    path: Path,
    feeds: Sequence[Feed],
    output_count: int,
    store: ArrayStore,
    may_fork: bool,
) -> Answers:
    """The first `output_count` outputs on each feed. After a crash, all are None."""
    work = partial(_infer_all, runtime, path, feeds, output_count, store)
    with children.Child(work, fork=may_fork and children.can_fork()) as child:
        try:
            return child.result(_SECONDS_PER_INPUT * (len(feeds) + 1))
        except (children.Crashed, children.TimedOut):
            return [None] * len(feeds)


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

"""Runs a file on many inputs, and keeps its outputs on disk."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxport._support import children
from onnxport._support.array_store import ArrayStore
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.spec import Array, Feed

Answers = Sequence[Sequence[Array] | None]
"""The file's outputs on each input, or None where it failed."""


def infer_all(
    runtime: Runtime, path: Path, feeds: Sequence[Feed], output_count: int, store: ArrayStore
) -> Answers:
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

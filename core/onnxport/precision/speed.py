"""How much faster a file runs than its float32 graph, on this machine and at this moment."""

from __future__ import annotations

import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, active
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.spec import Feed

_SECONDS = 0.4
_FEWEST_CALLS, _MOST_CALLS = 4, 30


def speed_in(runtime: OnnxRuntime, exact: Path, smaller: Path, feed: Feed) -> float | None:
    """The time of `exact` over that of `smaller`. None if the runtime fails on that."""
    try:
        return _in_turns(runtime, (exact, smaller), feed)
    except (CannotLoad, InferenceFailed):
        return None


def speed_on(target: TargetProcess, exact: Path, smaller: Path, feed: Feed) -> float | None:
    """The same on a target, which holds one file at a time."""
    medians = []
    try:
        for path in (exact, smaller):
            with active(target, path):
                target.infer(feed)
                medians.append(statistics.median(target.time_calls(feed, _SECONDS, _FEWEST_CALLS)))
    except (CannotLoad, InferenceFailed):
        return None
    return medians[0] / medians[1]


def _in_turns(runtime: OnnxRuntime, paths: tuple[Path, Path], feed: Feed) -> float:
    """The files take turns, so that a busy moment does not fall on one of them."""
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(active(replace(runtime, keeps_memory=True), p)) for p in paths
        ]
        times: list[list[float]] = [[], []]
        for call in range(_MOST_CALLS):
            if call >= _FEWEST_CALLS and sum(map(sum, times)) > 2 * _SECONDS:
                break
            for session, taken in zip(sessions, times, strict=True):
                taken += session.time_calls(feed, 0, 1)
    # The first call of each is slow.
    return statistics.median(times[0][1:]) / statistics.median(times[1][1:])

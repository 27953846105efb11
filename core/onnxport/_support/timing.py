"""Times a call again and again."""

from __future__ import annotations

import time
from collections.abc import Callable


def time_calls(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """Call for some seconds, and at least so many times. Return the time of each call."""
    end, times = time.perf_counter() + seconds, list[float]()
    while (started := time.perf_counter()) < end or len(times) < fewest:
        call()
        times.append(time.perf_counter() - started)
    return times

"""Counts the files that are done, on stderr."""

from __future__ import annotations

import sys
import time

_FEWEST_FILES = 2
_SECONDS_BETWEEN_LOG_LINES = 10


class Progress:
    """A terminal gets one line that is redrawn, and a log gets a line now and then."""

    def __init__(self, total: int, is_quiet: bool) -> None:
        self._total, self._is_shown = total, total >= _FEWEST_FILES and not is_quiet
        self._is_terminal = sys.stderr.isatty()
        self._started = self._logged = time.monotonic()

    def show(self, done: int) -> None:
        if not self._is_shown or done == self._total:
            return
        now = time.monotonic()
        seconds_left = (now - self._started) / done * (self._total - done)
        text = f"{done} of {self._total} files, {seconds_left:.0f} s left"
        if self._is_terminal:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif now - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_shown and self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

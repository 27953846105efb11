"""A background thread that is never running when the process forks.

A fork copies only the calling thread. A lock that another thread held at that moment, such as that
of a stream it was writing to, would stay locked in the child for ever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Ticker:
    def __init__(self, action: Callable[[], object], seconds: float) -> None:
        self._action, self._seconds = action, seconds
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._stopped.clear()
        self._thread = threading.Thread(target=self._run, name="onnxport-ticker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(self._seconds):
            self._action()


_tickers: list[_Ticker] = []


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` at this interval, in a background thread, while the block runs."""
    ticker = _Ticker(action, seconds)
    _tickers.append(ticker)
    ticker.start()
    try:
        yield
    finally:
        ticker.stop()
        _tickers.remove(ticker)


def _stop_all() -> None:
    for ticker in _tickers:
        ticker.stop()


def _start_all() -> None:
    for ticker in _tickers:
        ticker.start()


# These hooks also cover a fork that the model's own code makes.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_all, after_in_parent=_start_all, after_in_child=_tickers.clear)

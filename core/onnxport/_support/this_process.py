"""Controls the running process: its allocator, its output streams and its background thread."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 2**27


def reuse_large_blocks() -> None:
    """Make glibc keep large freed blocks for the next tensor.

    Otherwise the kernel clears the pages of each. For a model on volumes, that is a tenth of a run.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _LARGEST_REUSED_BYTES)
        # With this, torch asks for huge pages, of which there are far fewer to fault in.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def release_free_memory() -> None:
    """Hand the blocks that glibc has kept back to the system, before a child needs the room."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def output_sent_to(sink: IO[str] | None = None) -> Iterator[None]:
    """Send both standard streams to `sink`, or nowhere.

    It goes by file descriptor, since the C++ code of torch and the frameworks prints too.
    """
    with ExitStack() as stack:
        if sink is None:
            sink = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        _flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()


class _Ticker:
    """A background thread that is never running when the process forks.

    A fork copies only the calling thread. A lock that another thread held at that moment, such as
    that of a stream it was writing to, would stay locked in the child for ever.
    """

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


def _stop_tickers() -> None:
    for ticker in _tickers:
        ticker.stop()


def _start_tickers() -> None:
    for ticker in _tickers:
        ticker.start()


# These hooks also cover a fork that the model's own code makes.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stop_tickers, after_in_parent=_start_tickers, after_in_child=_tickers.clear
    )

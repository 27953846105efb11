"""Hides what torch and the frameworks print, by file descriptor, since C++ code prints too."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO


@contextmanager
def output_sent_to(sink: IO[str] | None = None) -> Iterator[None]:
    """Send both standard streams to `sink`, or nowhere."""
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

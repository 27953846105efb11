"""Keeps mmengine's log off the caller's stdout."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

_LOGGER = logging.getLogger("onnxport.frameworks")
# Without any handler, Python would print the warnings to stderr.
_LOGGER.addHandler(logging.NullHandler())


@contextmanager
def redirected() -> Iterator[None]:
    """Inside, mmengine's records go to an ordinary logger, which is silent unless configured.

    mmengine's loggers are outside Python's logger hierarchy, print straight to stdout, and are
    created on first use. Replacing one method of their class reaches all of them, and leaves the
    levels and handlers of the caller's own loggers as they are.
    """
    from mmengine import MMLogger

    with patch.object(MMLogger, "callHandlers", _forward):
        yield


def _forward(source: logging.Logger, record: logging.LogRecord) -> None:
    if _LOGGER.isEnabledFor(record.levelno):
        _LOGGER.handle(record)

"""Undoes what a model's code, or its framework, does to the caller's process."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path


@contextmanager
def surroundings_restored() -> Iterator[None]:
    """On exit, restore the working directory, the warning filters and the existing loggers."""
    manager = logging.root.manager
    named = [found for found in manager.loggerDict.values() if isinstance(found, logging.Logger)]
    settings = [
        (logger, logger.level, list(logger.handlers), logger.propagate, logger.disabled)
        for logger in (logging.root, *named)
    ]
    disabled_below = manager.disable
    try:
        with chdir(Path.cwd()), warnings.catch_warnings():
            yield
    finally:
        for logger, level, handlers, propagates, is_disabled in settings:
            logger.level, logger.handlers = level, handlers
            logger.propagate, logger.disabled = propagates, is_disabled
        logging.disable(disabled_below)  # which also clears each logger's cache of its level

"""Controls what a framework sees of its process, and undoes what a model's code does to it."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from onnxport.errors import InputError


@contextmanager
def without_downloads(fix: str) -> Iterator[None]:
    """Inside, any attempt to reach a host by name raises an `InputError` with `fix`."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise InputError("Building the model would download something.", fix)

    with patch("socket.getaddrinfo", refuse):
        yield


def stand_in_module(name: str, fix: str) -> None:
    """Let a missing module be imported. Calling anything in it is an `InputError` with `fix`."""

    def attribute(wanted: str) -> Any:
        if wanted.startswith("__"):
            raise AttributeError(wanted)

        def missing(*args: Any, **kwargs: Any) -> None:
            raise InputError(f"The model needs {name}.{wanted}, which is not installed.", fix)

        return missing

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__getattr__=attribute, __spec__=ModuleSpec(name, None), __path__=[])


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

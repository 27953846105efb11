"""Lets an adapter build a model without the network, or without an optional package."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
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

"""A complex value as its two parts, and the table of the functions that compute with such."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from onnxport.exporting.rewrites.calls import Rewrite

_Function = TypeVar("_Function", bound=Rewrite)


@dataclass(frozen=True, eq=False)
class Parts:
    """Two real tensors of one shape and dtype, or two floats."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> Parts:
        return Parts(function(self.real), function(self.imag))


def as_parts(value: Any) -> Parts:
    """Return a value as `Parts`. A real tensor or number gets an imaginary part of zero."""
    if isinstance(value, Parts):
        return value
    return Parts(value, torch.zeros_like(value) if isinstance(value, Tensor) else 0.0)


@dataclass(frozen=True)
class Entry:
    function: Rewrite
    description: str
    """What the summary calls it."""
    takes_real: bool
    """It also replaces calls in which no argument is complex."""


TABLE: dict[str, Entry] = {}
"""The real forms, by the name of a torch function."""


def lowers(
    *names: str, description: str = "complex numbers", takes_real: bool = False
) -> Callable[[_Function], _Function]:
    """Register a function as the real form of each of `names`.

    It is written like a `rewrite`, but gets `Parts` for each complex argument and returns `Parts`
    for each complex result. The calls that it makes go through the other rewrites. A result may
    share memory with an argument only where it does so in torch.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            assert name not in TABLE, f"{name} has a real form already."
            TABLE[name] = Entry(function, description, takes_real)
        return function

    return register

"""Restores a framework's pickled objects without ever handing its classes to the pickle.

A pickle can call any class that it can name, with arguments of its choice, and a framework's
constructors evaluate configs and download files. So the pickle gets a proxy for each class, which
only makes a blank instance. The pickle then fills in that instance's attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from types import FunctionType
from typing import Any

from torch import nn


class Proxy(type):
    """The type of what a pickle gets in place of a class."""

    real: type
    refusal: Callable[[str], Exception]

    def __call__(cls, *args: Any) -> Any:
        if issubclass(cls.real, Enum) and len(args) == 1:
            return cls.real(args[0])
        raise cls.refusal(f"a call of {cls.real.__name__}")


def proxy_for(real: type, refusal: Callable[[str], Exception]) -> Proxy:
    """Return a proxy. `refusal` makes the error for a pickle that calls it."""

    def blank(cls: type, *args: Any) -> Any:
        return object.__new__(real)

    return Proxy(real.__name__, (), {"__new__": blank, "real": real, "refusal": refusal})


def member(owner: Any, name: Any) -> Any:
    """Stand in for `getattr`, by which enums and bound methods are pickled. None for all else.

    Of a layer it gives only a variant of `forward`, such as the one that it uses once fused.
    """
    if isinstance(owner, Proxy) and issubclass(owner.real, Enum):
        return owner.real[name]
    if isinstance(owner, nn.Module) and type(name) is str and name.startswith("forward"):
        method = getattr(type(owner), name, None)
        return method.__get__(owner) if isinstance(method, FunctionType) else None
    return None

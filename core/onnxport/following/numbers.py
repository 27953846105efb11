"""Stand-ins for numbers and texts that came out of tensors. They report each use to a follower.

A subclass of `int` would not do, since `range` and every other function in C would read its value
unseen. These have no value that C could read, so they are always asked for it. They derive from
torch's symbolic numbers only because torch then takes them as arguments.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
import torch

from onnxport._torch.dispatch import leaves_of
from onnxport._torch.numbers import ConstantNode

Function = Callable[..., Any]
NUMBERS = (int, float, np.number, np.bool_)
SYMBOLS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.eq: "==",
    operator.ne: "!=",
}


class Use(StrEnum):
    """How Python takes the plain value of a number."""

    NUMBER = "as a plain number"
    INDEX = "as an index"
    KEY = "as a key"
    TEXT = "as text"
    ARRAY = "into NumPy"
    COUNT = "as the count of a loop"
    CONSTANT = "into a constant tensor"


class Follower(ABC):
    """Is told what happens to the numbers that it hands out."""

    level = 0
    """A follower may wrap the numbers of one with a lower level, and is then asked first."""
    is_closed = False
    """A number may outlive its run in a cache, and is a plain one from then on."""

    @abstractmethod
    def apply(self, function: Function, operands: Sequence[Any]) -> Any:
        """Return the result of a pure function on operands that hold some of its numbers."""

    def take(self, value: Followed, use: Use) -> None:  # noqa: B027
        """Note that Python takes the plain value, and that nothing can follow it from here."""


class Followed:
    """A value with its follower, and with whatever that follower keeps about it in `trail`."""

    def __init__(self, plain: Any, follower: Follower, trail: Any) -> None:
        self.plain, self.follower, self.trail = plain, follower, trail

    def taken(self, use: Use) -> Any:
        if not self.follower.is_closed:
            self.follower.take(self, use)
        return self.plain

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


def followed(number: Any, follower: Follower, trail: Any) -> Any:
    kind = _FollowedFloat if isinstance(number, float | np.floating) else _FollowedInt
    return kind(number, follower, trail)


def followed_in(value: Any) -> list[Followed]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Followed)]


def unwrapped(value: Any, follower: Follower | None = None) -> Any:
    """Replace the stand-ins in nested arguments by their values: one follower's, or else all."""
    if isinstance(value, Followed):
        if follower is None:
            return unwrapped(value.plain)
        return value.plain if value.follower is follower or value.follower.is_closed else value
    return map_items(partial(unwrapped, follower=follower), value)


def map_items(function: Function, value: Any) -> Any:
    """Apply a function to each item of a container or a slice. Anything else is returned."""
    if isinstance(value, slice):
        return slice(*map(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    if type(value) is torch.Size:
        return torch.Size(map(function, value))
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(function, value))
    return value


def apply(function: Function, *operands: Any) -> Any:
    """Call a pure function, by way of the follower if the operands have one."""
    if not (found := followed_in(operands)):
        return function(*operands)
    if not (followers := [value.follower for value in found if not value.follower.is_closed]):
        return function(*unwrapped(operands))
    return max(followers, key=lambda follower: follower.level).apply(function, operands)


def _method(function: Any, is_reflected: bool = False) -> Any:
    def method(self: FollowedNumber, *others: Any) -> Any:
        if not all(isinstance(other, NUMBERS) for other in others):
            return NotImplemented
        return apply(function, *others, self) if is_reflected else apply(function, self, *others)

    return method


def _methods(function: Function) -> tuple[Any, Any]:
    return _method(function), _method(function, is_reflected=True)


class FollowedNumber(Followed):
    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __truediv__, __rtruediv__ = _methods(operator.truediv)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv)
    __mod__, __rmod__ = _methods(operator.mod)
    __pow__, __rpow__ = _methods(operator.pow)
    __and__, __rand__ = _methods(operator.and_)
    __or__, __ror__ = _methods(operator.or_)
    __xor__, __rxor__ = _methods(operator.xor)
    __lshift__, __rlshift__ = _methods(operator.lshift)
    __rshift__, __rrshift__ = _methods(operator.rshift)
    __neg__, __pos__, __invert__ = map(_method, (operator.neg, operator.pos, operator.invert))
    __floor__, __ceil__, __trunc__ = map(_method, (math.floor, math.ceil, math.trunc))
    __abs__, __round__ = _method(abs), _method(round)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_method, SYMBOLS)
    __sym_max__, __sym_min__, __sym_float__, __sym_int__ = map(_method, (max, min, float, int))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Satisfy `isinstance(size, int)`."""
        return self.plain.__class__

    @property
    def node(self) -> ConstantNode:
        """torch asks for this in `torch.Tensor([number])` and its like, which no mode sees."""
        return ConstantNode(unwrapped(self.taken(Use.CONSTANT)))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(self.taken(Use.NUMBER))

    def __float__(self) -> float:
        return float(self.taken(Use.NUMBER))

    def __hash__(self) -> int:
        # It differs from the plain number's hash, so that a cache outside of the model never
        # hands out what it stored under a stand-in. `hooks` makes the lookups that should match.
        return hash((Followed, self.taken(Use.KEY)))

    def __format__(self, spec: str) -> str:
        return format(self.taken(Use.TEXT), spec)

    def __repr__(self) -> str:
        return repr(self.taken(Use.TEXT))

    def __str__(self) -> str:
        return str(self.taken(Use.TEXT))

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__class__, (unwrapped(self.taken(Use.NUMBER)),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(unwrapped(self.taken(Use.ARRAY)), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(isinstance(n, NUMBERS) for n in operands):
            return apply(ufunc, *operands)
        plain = (n.taken(Use.ARRAY) if isinstance(n, FollowedNumber) else n for n in operands)
        return getattr(ufunc, method)(*plain, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # The protocols of arrays would make it pass for one.
            raise AttributeError(name)
        if callable(attribute := getattr(unwrapped(self), name)):
            return partial(apply, Method(name), self)
        return self if name == "real" else attribute


class Method(str):
    """Calls the method of this name. Two of one name are equal."""

    def __call__(self, owner: Any, *args: Any) -> Any:
        return getattr(owner, self)(*args)


class _AsPlainType(type):
    """Satisfies `type(size) == int`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is (int if issubclass(cls, torch.SymInt) else float)

    __hash__ = type.__hash__


class _FollowedInt(FollowedNumber, torch.SymInt, metaclass=_AsPlainType):  # type: ignore[misc]
    def __index__(self) -> int:
        return operator.index(self.taken(Use.INDEX))

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)


class _FollowedFloat(FollowedNumber, torch.SymFloat, metaclass=_AsPlainType):  # type: ignore[misc]
    def is_integer(self) -> Any:
        return self % 1 == 0


class FollowedText(Followed, str):
    """A text with followed numbers in it. Printing it is harmless, and looking it up is a use."""

    def __new__(cls, plain: str, follower: Follower, trail: Any) -> FollowedText:
        return str.__new__(cls, plain)

    def __radd__(self, other: Any) -> Any:
        return apply(operator.add, other, self)

    def __hash__(self) -> int:
        return hash(self.taken(Use.KEY))

    def __float__(self) -> float:
        return float(self.taken(Use.TEXT))

    def __int__(self) -> int:
        return int(self.taken(Use.TEXT))


def _text_method(name: str) -> Function:
    def method(self: FollowedText, *args: Any, **kwargs: Any) -> Any:
        result = getattr(unwrapped(self), name)(*unwrapped(args), **kwargs)
        if isinstance(result, str):
            return apply(lambda *parts: result, self, *args)
        for text in followed_in((self, args)):
            text.taken(Use.KEY if name in ("__eq__", "__ne__") else Use.TEXT)
        return result

    return method


_TEXT_OPERATORS = (
    "add",
    "mod",
    "getitem",
    "contains",
    "len",
    "iter",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
for _name in dir(str):
    if _name.strip("_") in _TEXT_OPERATORS or not _name.startswith("_"):
        setattr(FollowedText, _name, _text_method(_name))

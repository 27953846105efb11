"""Sizes that report what they are compared with, for recording a model without the tracer.

Inside a TorchScript trace, `x.shape[0]` is a tensor, so the recorder sees each use of it. Run
eagerly it is a plain int. These subclasses of int and float stand in for it: arithmetic keeps them
tracked, and comparisons and remainders are reported. `int()`, `len()`, `math` functions and a
float on the left of an operator give plain numbers. Conditions on those are guessed here, and found
exactly once `torch.export` has run (see `size_conditions`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch


class SizeObserver(Protocol):
    def note_comparison(self, left: float, right: float) -> None: ...
    def note_remainder(self, size: float, modulus: float) -> None: ...
    def note_plain_numbers(self, value: Any) -> None: ...


def tracked(value: Any, observer: SizeObserver) -> Any:
    """A number or a `torch.Size` in its tracked form. Anything else is returned as it is."""
    if isinstance(value, torch.Size):
        return torch.Size([tracked(size, observer) for size in value])
    kind = {int: _TrackedInt, float: _TrackedFloat}.get(type(value))
    if kind is None:
        return value
    number = kind(value)
    number.plain, number.observer = value, observer
    return number


def _plain(value: Any) -> Any:
    return value.plain if isinstance(value, _Tracked) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: _Tracked, *others: Any) -> Any:
        if not all(map(_is_number, others)):
            return NotImplemented
        operands = [self.plain, *map(_plain, others)]
        return tracked(function(*operands[:: -1 if reflected else 1]), self.observer)

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def method(self: _Tracked, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        self.observer.note_comparison(self.plain, _plain(other))
        return function(self.plain, _plain(other))

    return method


class _Tracked:
    plain: Any
    observer: SizeObserver

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __pow__, __neg__, __abs__ = _arithmetic(pow), _arithmetic(operator.neg), _arithmetic(abs)
    __ceil__, __floor__ = _arithmetic(math.ceil), _arithmetic(math.floor)
    __round__ = _arithmetic(round)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __mod__(self, other: Any) -> Any:
        """The remainder is not tracked, since it rises and falls and so defies a linear fit."""
        if not _is_number(other):
            return NotImplemented
        self.observer.note_remainder(self.plain, _plain(other))
        return self.plain % _plain(other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        self.observer.note_plain_numbers(self.plain)
        return int(self.plain)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy is a plain number."""
        return type(self.plain), (self.plain,)


class _TrackedInt(_Tracked, int):
    pass


class _TrackedFloat(_Tracked, float):
    pass

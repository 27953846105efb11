"""What the calls and lookups of an instrumented function go through.

Arithmetic and comparisons reach a followed number by Python's own protocols. `int`, `len`, `range`,
`math`, NumPy, formatting and lookups would take its plain value instead. Here each of them gets a
form that keeps the number followed. Any other call is left as it is.
"""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import BuiltinFunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxport._torch import tracer
from onnxport._torch.dispatch import leaves_of, unobserved
from onnxport.following.numbers import (
    NUMBERS,
    Followed,
    FollowedNumber,
    FollowedText,
    Function,
    Use,
    apply,
    followed_in,
    map_items,
    unwrapped,
)

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_KEYS_COMPARED = 64
"""A lookup in a larger table is a function of its key, and no chain of comparisons."""
SEQUENCES = (list, tuple, nn.ModuleList, nn.ParameterList, nn.Sequential)
_TABLES = (dict, set, frozenset, nn.ModuleDict, nn.ParameterDict)


@dataclass(frozen=True)
class Substitutes:
    """What one run puts in the place of things that are no tensors."""

    moving: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)
    """By the id of a container or an iterator, what follows its length or its next item."""
    draw: Callable[..., Any] | None = None
    """Takes a method of a random generator and its arguments, and returns the draw."""


_substitutes: ContextVar[Substitutes | None] = ContextVar("substitutes", default=None)


@contextmanager
def substituting(substitutes: Substitutes) -> Iterator[None]:
    token = _substitutes.set(substitutes)
    try:
        yield
    finally:
        _substitutes.reset(token)


def callee(function: Any) -> Any:
    """Return what to call in the place of `function`."""
    if replacement := _REPLACEMENTS.get(id(function)):
        return replacement
    if isinstance(function, np.ufunc):
        return partial(_on_numbers, function)
    if type(function) is _CACHED:
        return partial(_uncached, function)
    owner = function.__self__ if isinstance(function, _METHODS) else None
    if owner is math and function is not math.prod:
        return partial(_on_numbers, function)
    if type(owner) is str and function.__name__ in ("format", "join", "__mod__"):
        return partial(_text, function)
    if isinstance(owner, dict) and function.__name__ == "get":
        return partial(_get, owner)
    if isinstance(owner, dict) and function.__name__ in ("setdefault", "pop"):
        return lambda key, *default: function(_matching_key(owner, key), *default)
    if isinstance(owner, set) and function.__name__ == "add":
        return lambda key: function(_matching_key(owner, key))
    if type(owner) is torch.Size and function.__name__ == "numel":
        return partial(math.prod, owner)
    if isinstance(owner, GENERATORS) and (found := _substitutes.get()) and found.draw:
        return partial(found.draw, function)
    return function


def table(container: Any) -> Any:
    """Return what to index or search in the place of `container`."""
    is_table = isinstance(container, (*_TABLES, *SEQUENCES, range))
    return _Table(container) if is_table else container


class _Table:
    """Finds a followed key by comparing it with each key in turn, so that the keys show."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __contains__(self, key: Any) -> bool:
        container = self._container
        if isinstance(container, SEQUENCES):
            return key in container
        if isinstance(container, range) or len(container) > _MOST_KEYS_COMPARED:
            return bool(_looked_up(container.__contains__, key))
        return _matching_key(container, key) in container

    def __getitem__(self, key: Any) -> Any:
        container = self._container
        if isinstance(key, slice):
            return container[key]
        is_keyed = isinstance(container, _TABLES)
        key = _sizes_read(key) if is_keyed else _read(key)
        if not followed_in(key):
            return container[key]
        if len(container) > _MOST_KEYS_COMPARED or _holds_names(container, key):
            return _looked_up(container.__getitem__, key)
        if is_keyed and unwrapped(key) not in container:
            return container[_matching_key(container, key)]
        if is_keyed:
            return container[_one_of(list(container), key)]
        container[unwrapped(key)]  # This raises for a position that it lacks.
        return container[_one_of(range(len(container)), key % len(container))]

    def __setitem__(self, key: Any, value: Any) -> None:
        is_keyed = isinstance(self._container, _TABLES)
        self._container[_matching_key(self._container, key) if is_keyed else key] = value


def _one_of(keys: Sequence[Any], key: Any) -> Any:
    """Return the key that matches. The last needs no test, since the model fails on any other."""
    return next((known for known in keys[:-1] if key == known), keys[-1])


def _holds_names(container: Any, key: Any) -> bool:
    """Return whether this looks up a text such as a label, which is then followed as a whole."""
    items = container.values() if isinstance(container, dict) else container
    is_plain = isinstance(key, FollowedNumber) and isinstance(container, dict | list | tuple)
    return is_plain and all(isinstance(item, str) for item in items)


def _matching_key(container: Any, key: Any) -> Any:
    """Return the plain form of a key, after comparing it with those of the container."""
    key = _sizes_read(key)
    if not followed_in(key):
        return key
    if len(container) > _MOST_KEYS_COMPARED:
        return _taken(key, Use.KEY)
    # The keys of one kind come in a fixed order, which those of a set do not.
    keys = sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    return next((known for known in keys if key == known), unwrapped(key))


def _get(container: dict[Any, Any], key: Any, default: Any = None) -> Any:
    if len(container) > _MOST_KEYS_COMPARED:
        return _looked_up(lambda plain: container.get(plain, default), key)
    return container.get(_matching_key(container, key), default)


def _looked_up(lookup: Function, key: Any) -> Any:
    key = _sizes_read(key)
    if not isinstance(key, FollowedNumber):
        return lookup(_taken(key, Use.KEY) if followed_in(key) else key)
    return apply(lookup, key)


def _taken(value: Any, use: Use) -> Any:
    if isinstance(value, Followed):
        return _taken(value.taken(use), use)
    return map_items(partial(_taken, use=use), value)


def _read(value: Any) -> Any:
    """Read a tensor of one element as a number, which a mode can then follow."""
    if not isinstance(value, Tensor):
        return value
    with tracer.untraced(), unobserved():
        is_number = value.numel() == 1 and not value.is_complex()
    return (value.long() if value.dtype == torch.bool else value).item() if is_number else value


def _sizes_read(key: Any) -> Any:
    """Read the sizes in a key. Inside a trace they are tensors, which would match no key."""
    if not tracer.current().sizes_are_tensors:
        return key
    return tuple(map(_sizes_read, key)) if isinstance(key, tuple) else _read(key)


def _on_numbers(function: Function, *args: Any, **kwargs: Any) -> Any:
    is_numpy = isinstance(function, np.ufunc)
    # NumPy makes an array of a tensor with axes, even if it has only one element.
    numbers = [a if is_numpy and isinstance(a, Tensor) and a.dim() else _read(a) for a in args]
    if all(isinstance(number, NUMBERS) for number in numbers):
        return apply(partial(function, **kwargs) if kwargs else function, *numbers)
    return function(*numbers, **kwargs)


def _product(values: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(values, list | tuple) and not args and not kwargs:
        numbers = [_read(n) if isinstance(n, Tensor) and not n.dim() else n for n in values]
        if followed_in(numbers) and all(isinstance(number, NUMBERS) for number in numbers):
            return apply(np.multiply, math.prod(numbers), 1)
    return np.prod(values, *args, **kwargs)


def _array(make: Function, *args: Any, **kwargs: Any) -> Any:
    if args and followed_in(args[0]):
        return apply(lambda items: make(items, *args[1:], **kwargs), args[0])
    return make(*args, **kwargs)


def _text(method: Function, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ == "join":
        args = (list(args[0]),)
    elif method.__name__ != "repr":
        args = tuple(_read(a) if isinstance(a, Tensor) and not a.dim() else a for a in args)
    if not followed_in((args, kwargs)):
        return method(*args, **kwargs)
    return apply(lambda own, keywords: method(*own, **keywords), args, kwargs)


def _str(*args: Any, **kwargs: Any) -> Any:
    return apply(str, *args) if followed_in(args) else str(*args, **kwargs)


def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dim():
        return apply(int, _read(value.size(0)))
    if isinstance(value, Followed) and not isinstance(value, FollowedText):
        return value.__len__()  # type: ignore[attr-defined]
    return _of_moving(len, value)


def _of_moving(function: Function, value: Any, *rest: Any) -> Any:
    follow = (found := _substitutes.get()) and found.moving.get(id(value))
    return follow(function(value, *rest)) if follow else function(value, *rest)


def _range(*args: Any) -> range:
    """Take how often a loop runs, which is all that its end decides."""
    numbers = list(map(_read, args))
    if not followed_in(numbers):
        return range(*numbers)
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    _taken(apply(count_of_steps, start, stop, step), Use.COUNT)
    return range(_taken(start, Use.COUNT), unwrapped(stop), _taken(step, Use.COUNT))


def count_of_steps(start: int, stop: int, step: int) -> int:
    return len(range(start, stop, step))


def _type(*args: Any, **kwargs: Any) -> Any:
    return (
        type(unwrapped(args[0]))
        if len(args) == 1 and isinstance(args[0], Followed)
        else type(*args, **kwargs)
    )


def _set(kind: Any, *items: Any) -> Any:
    """Make a set of plain keys."""
    return kind(
        *([_taken(item, Use.KEY) if followed_in(item) else item for item in own] for own in items)
    )


def _uncached(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call what `functools.lru_cache` wraps, since a hit would give numbers without their past."""
    is_followed = followed_in((args, kwargs)) or any(map(torch.is_tensor, leaves_of(args)))
    return (function.__wrapped__ if is_followed else function)(*args, **kwargs)


_CACHED = type(lru_cache(len))
_METHODS = (BuiltinFunctionType, MethodType, MethodWrapperType)
_REPLACEMENTS: dict[int, Function] = {
    id(int): partial(_on_numbers, int),
    id(float): partial(_on_numbers, float),
    id(len): _len,
    id(next): partial(_of_moving, next),
    id(range): _range,
    id(type): _type,
    id(str): _str,
    id(repr): partial(_text, repr),
    id(format): partial(_text, format),
    id(set): partial(_set, set),
    id(frozenset): partial(_set, frozenset),
    id(map): lambda function, *items: map(callee(function), *items),
    id(np.prod): _product,
    id(np.array): partial(_array, np.array),
    id(np.asarray): partial(_array, np.asarray),
    id(torch.from_numpy): lambda array: torch.from_numpy(_taken(array, Use.CONSTANT)),
    id(operator.index): partial(_on_numbers, operator.index),
}

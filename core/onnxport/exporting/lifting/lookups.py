"""Looks things up in lists and dicts, by a key or among items that only the graph knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxport.building.model.location import model_frames
from onnxport.building.model.statements import is_inside_try
from onnxport.exporting.lifting.forms import growing
from onnxport.exporting.lifting.marks import aside
from onnxport.exporting.lifting.regions import lift_branch
from onnxport.exporting.lifting.run import Site, Stuck, as_tensor, current
from onnxport.exporting.lifting.spreads import (
    Spread,
    as_number,
    has_spread,
    length_of,
    of_range,
    real_items,
)
from onnxport.following import hooks as following
from onnxport.following.numbers import Followed, unwrapped

MISSING = object()


class Lookup:
    """Takes the place of a container that is indexed."""

    def __init__(self, site: Site, container: Any) -> None:
        self._site, self._container = site, container

    def __getitem__(self, key: Any) -> Any:
        container = self._container
        if has_spread(container):
            return _item_of(container, key)
        return self.get(key, MISSING)

    def get(self, key: Any, default: Any = None) -> Any:
        run, site, container = current(), self._site, self._container
        is_dict = isinstance(container, dict)
        options = [*(container.values() if is_dict else container)]
        options += [] if default is MISSING else [default]
        # The graph would not raise for a key that is missing.
        is_safe = run.lifts(site) and not any(map(is_inside_try, model_frames()))
        if is_safe and is_computed(key) and (not is_dict or are_numbers(container)):
            if is_dict:
                matches = matches_of(container, key).to(torch.int64)
                # The position of a key that is missing is that of the default, or else wrong.
                position = len(container) - (matches * torch.arange(len(container), 0, -1)).sum()
            else:
                position = as_tensor(as_number(key), torch.int64) % len(container)
            return _picked(site, position, options)
        if site in run.forced:
            return options[run.forced[site]]
        if default is MISSING:
            found = following.table(container)[key]
        else:
            found = following.callee(container.get)(key, default)
        if run.is_traced:
            run.report.in_python.add(site)
        for way in (n for n, option in enumerate(options) if option is found):
            run.note_taken(site, way)
        return found

    def __setitem__(self, key: Any, value: Any) -> None:
        if has_spread(self._container):
            _replace(self._container, key, [value])
        else:
            following.table(self._container)[key] = value

    def __delitem__(self, key: Any) -> None:
        if has_spread(self._container):
            _replace(self._container, key, [])
        else:
            del self._container[key]


def method_of(items: Any, name: str) -> Any:
    """Return a method of a list that holds a spread."""

    def pop(position: Any = -1) -> Any:
        item = _item_of(items, position)
        _replace(items, position, [])
        return item

    def insert(position: Any, item: Any) -> None:
        is_first = type(position) is int and position == 0
        before = [] if is_first else _item_of(items, slice(position))
        items[:] = [*before, item, *(items if is_first else _item_of(items, slice(position, None)))]

    def reverse() -> None:
        items[:] = reversed_items(items)

    if name in ("append", "extend", "copy", "clear"):
        return getattr(items, name)
    if method := {"pop": pop, "insert": insert, "reverse": reverse}.get(name):
        return method
    raise Stuck(f"it calls {name} on a list whose length varies")


def _replace(items: list[Any], key: Any, new: list[Any]) -> None:
    if isinstance(key, slice):
        raise Stuck("a slice is replaced in a list whose length varies")
    if _has_own_place(items, key):
        items[key : key + 1 or None] = new
        return None
    if not current().is_traced:
        items[:] = real_items(items)
        return _replace(items, int(unwrapped(key)), new)
    items[:] = growing(items, new).replaced(items, _from_the_start(key, length_of(items)), new)
    return None


def is_looked_up(site: Site, container: Any) -> bool:
    is_table = isinstance(container, following.SEQUENCES) or type(container) is dict
    return has_spread(container) or (is_table and current().is_wanted(site))


def is_computed(value: Any) -> bool:
    """Return whether this is one number that the graph computes."""
    with aside():
        return value.numel() == 1 if isinstance(value, Tensor) else current().is_number(value)


def are_numbers(items: Any) -> bool:
    return bool(items) and all(
        isinstance(n, int | float) and not isinstance(n, Followed) for n in items
    )


def matches_of(keys: Any, key: Any) -> Tensor:
    number = as_number(key)
    is_whole = isinstance(number, int) and all(isinstance(known, int) for known in keys)
    dtype = torch.int64 if is_whole else torch.float64
    return torch.tensor(list(keys), dtype=dtype) == as_tensor(number, dtype).reshape(1)


def _picked(site: Site, position: Tensor, options: Sequence[Any]) -> Any:
    if are_numbers(options) and not any(isinstance(option, bool) for option in options):
        dtype = torch.int64 if all(isinstance(n, int) for n in options) else torch.float64
        return as_number(torch.tensor(options, dtype=dtype).index_select(0, position.reshape(1)))
    if all(map(callable, options)):
        return _Picked(site, position, options)
    return _chosen(site, position, options, lambda option: option)


class _Picked:
    """One of several modules or functions. Each use of it is a choice among them all."""

    def __init__(self, site: Site, position: Tensor, options: Sequence[Any]) -> None:
        self._site, self._position, self._options = site, position, options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _chosen(self._site, self._position, self._options, lambda f: f(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _picked(self._site, self._position, [getattr(own, name) for own in self._options])


def _chosen(site: Site, position: Tensor, options: Sequence[Any], use: Callable[[Any], Any]) -> Any:
    run = current()

    def between(low: int, high: int) -> Any:
        if high - low == 1:
            return use(options[low])
        middle = (low + high) // 2
        sides = (lambda: between(low, middle)), (lambda: between(middle, high))
        if not run.is_traced:
            return sides[bool(position >= middle)]()
        return lift_branch(site, position < middle, sides, split=middle)

    result = between(0, len(options))
    if site in run.report.regions:
        run.note_lifted(site, len(options))
    return result


def as_one(items: Sequence[Any]) -> Spread:
    """Return a list that holds a spread as a single spread."""
    if len(items) == 1:
        return items[0]
    form = growing(items)
    sequences = iter(form.flatten(items))
    return form.build(items, lambda *_: next(sequences))[0]


def reversed_items(items: Sequence[Any]) -> list[Any]:
    def backwards(spread: Spread) -> Spread:
        return Spread(spread.count, lambda position: spread.at(spread.count - 1 - position))

    return [backwards(item) if type(item) is Spread else item for item in reversed(items)]


def _item_of(items: Any, key: Any) -> Any:
    if not current().is_traced:
        return type(items)(real_items(items))[unwrapped(key)]
    if _has_own_place(items, key):
        return items[key]
    if isinstance(key, slice) and (key.start, key.stop, key.step) == (None, None, -1):
        return type(items)(reversed_items(items))
    spread, count = as_one(items), length_of(items)
    if not isinstance(key, slice):
        return spread.at(_from_the_start(key, count))
    if not (type(step := key.step or 1) is int and step > 0):
        raise Stuck("a list whose length varies is sliced backwards")
    ends = (0 if key.start is None else key.start, count if key.stop is None else key.stop)
    start, stop = (as_number(_clamped(_from_the_start(end, count), count)) for end in ends)
    return type(items)([of_range(start, stop, step).mapped(lambda _, n: spread.at(n))])


def _has_own_place(items: Any, key: Any) -> bool:
    """Return whether a key is a plain position before the first spread, or after the last."""
    return type(key) is int and not has_spread(items[: key + 1] if key >= 0 else items[key:])


def _from_the_start(position: Any, count: Any) -> Any:
    if type(position) is int:
        return position if position >= 0 else count + position
    own = as_tensor(as_number(position), torch.int64)
    return as_number(torch.where(own < 0, own + as_tensor(count, torch.int64), own))


def _clamped(position: Any, count: Any) -> Tensor:
    own, end, zero = (as_tensor(number, torch.int64) for number in (position, count, 0))
    return torch.maximum(torch.minimum(own, end), zero)

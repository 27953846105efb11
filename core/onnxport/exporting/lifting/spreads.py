"""Stands in a list for a run of items whose number only the graph knows.

After a lifted loop, `outputs` is `[first, spread]`, and a lifted `range(n)` is `[spread]`. So a
model may append to such a list, join it and pass it on with Python's own code. Whatever takes the
spread for an item raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from onnxport.exporting.lifting.marks import marked
from onnxport.exporting.lifting.run import Stuck, as_tensor, current, running_line
from onnxport.following.numbers import unwrapped
from onnxport.graph.marks import Mark


class Spread:
    def __init__(self, count: Any, at: Callable[[Any], Any], stored: Any = None) -> None:
        """`count` and the position that `at` takes are numbers, which may be symbolic."""
        self.count, self.at = count, at
        self.stored = stored
        """The sequences that hold its items, unless `at` computes those."""
        report = current().report
        report.spreads.add(self)
        report.counted.add(running_line())

    def items(self) -> list[Any]:
        """Return the items that it has in this run, out of the trace's sight."""
        with current().rehearsing():
            return [self.at(position) for position in range(unwrapped(self.count))]

    def mapped(self, function: Callable[[Any, Any], Any]) -> Spread:
        """Return the spread of `function(position, item)`."""
        return Spread(self.count, lambda position: function(position, self.at(position)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Stuck("a list whose length varies is used in a way that only Python can")

    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated, arg-type]
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_USES = ("bool", "len", "iter", "getitem", "setitem", "call", "index", "int", "float", "array")
for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_USES, "lt", "le", "gt", "ge"):
    setattr(Spread, f"__{_name}__", Spread._refuse)


def has_spread(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(current().report.spreads)
    return is_list and any(type(item) is Spread for item in value)


def real_items(items: Sequence[Any]) -> list[Any]:
    return [real for item in items for real in (item.items() if type(item) is Spread else [item])]


def as_number(value: Any) -> Any:
    """Return a number as it is, and a tensor of one element as a number."""
    if not isinstance(value, Tensor):
        return value
    return current().number(value) if current().is_traced else value.item()


def length_of(items: Sequence[Any]) -> Any:
    counts = [item.count for item in items if type(item) is Spread]
    length = sum(counts[1:], counts[0] + len(items) - len(counts))
    if not current().is_traced:
        return length
    # No search of sizes follows the length of a list. As a mark, it counts as a value.
    source = as_tensor(length, torch.int64)
    return as_number(marked(unwrapped(length), [source], Mark("Identity")))


def as_test(value: Any) -> Any:
    """Return the truth of a number, a tensor of one element or a list that holds a spread."""
    if has_spread(value):
        return length_of(value) > 0
    if not isinstance(value, Tensor):
        return value != 0
    single = value.reshape(()) if value.dim() else value
    return single if single.dtype == torch.bool else single != 0


def smaller(one: Any, other: Any) -> Any:
    """Return the minimum of two whole numbers, with no branch."""
    if type(one) is type(other) is int or not current().is_traced:
        return min(unwrapped(one), unwrapped(other))
    return as_number(torch.minimum(as_tensor(one, torch.int64), as_tensor(other, torch.int64)))


def of_range(start: Any, stop: Any, step: Any) -> Spread:
    if type(start) is type(step) is int and (start, step) == (0, 1):
        return Spread(-smaller(-stop, 0), lambda position: position)
    return Spread(-smaller((start - stop) // step, 0), lambda position: start + position * step)


def of_slices(tensor: Tensor, dim: int = 0) -> Spread:
    return Spread(as_number(tensor.size(dim)), lambda position: tensor.select(dim, position))


def of_pieces(tensor: Tensor, size: Any, dim: int = 0) -> Spread:
    """Return what `split` gives for a size. That is one piece, even of an empty tensor."""
    count = -smaller(-as_number(tensor.size(dim)) // size, -1)
    return Spread(count, lambda n: piece_of(tensor, dim, n * size, n * size + size))


def piece_of(tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
    return tensor[(slice(None),) * (dim % tensor.dim()) + (slice(start, stop),)]

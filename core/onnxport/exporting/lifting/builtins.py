"""Python's own functions, for numbers and lists that only the graph knows."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.lifting.calls import as_one_tensor
from onnxport.exporting.lifting.lookups import as_one, is_computed, reversed_items
from onnxport.exporting.lifting.loops import run_for, site_here
from onnxport.exporting.lifting.regions import Loop
from onnxport.exporting.lifting.run import Stuck, current, running_line
from onnxport.exporting.lifting.spreads import (
    Spread,
    as_number,
    as_test,
    has_spread,
    length_of,
    of_range,
    of_slices,
    real_items,
    smaller,
)
from onnxport.following import hooks as following
from onnxport.following.numbers import NUMBERS, unwrapped


def replacement_of(function: Any) -> Callable[..., Any] | None:
    if (replacement := _REPLACEMENTS.get(id(function))) is None:
        return None
    run = current()
    if run.is_rehearsal:
        return partial(_on_real_items, function)
    return partial(_or_else, replacement, function) if run.is_traced else None


def _on_real_items(function: Any, *args: Any, **kwargs: Any) -> Any:
    real = (real_items(a) if has_spread(a) else a for a in args)
    return function(*(unwrapped(a) if current().is_number(a) else a for a in real), **kwargs)


def _or_else(replacement: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the replacement, and the function itself if that has nothing to do."""
    if function in _EXHAUSTING and args and (current().lifts_here() or current().report.spreads):
        # A generator shows its spreads only as it runs, and a tensor as it is iterated.
        count = len(args) if function is zip else 0 if function in (min, max) and args[1:] else 1
        args = (*map(_exhausted, args[:count]), *args[count:])
    result = replacement(*args, **kwargs)
    return following.callee(function)(*args, **kwargs) if result is NotImplemented else result


def _exhausted(items: Any) -> Any:
    is_ours = getattr(items, "gi_code", None) and items.gi_code.co_name == "results"
    return list(items) if is_ours or isinstance(items, Tensor) else items


def _range(*args: Any) -> Any:
    if not (current().lifts_here() and any(map(is_computed, args))):
        return NotImplemented
    numbers = list(map(as_number, args))
    return [of_range(*((0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]))]


def _len(value: Any) -> Any:
    return length_of(value) if has_spread(value) else NotImplemented


def _rows(kind: type, items: Any = ()) -> Any:
    """Python asks for the length as well, but only to reserve room."""
    run, line = current(), running_line()
    if not (isinstance(items, Tensor) and line in run.choices.counts):
        return NotImplemented
    run.report.repeated.add(line)
    return kind([of_slices(items)])


def _bool(value: Any = False) -> Any:
    is_lifted = has_spread(value) or (current().lifts_here() and is_computed(value))
    return as_test(value) if is_lifted else NotImplemented


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not has_spread(iterable):
        return NotImplemented
    pairs: list[Any] = []
    for item in iterable:
        if type(item) is Spread:
            pairs.append(item.mapped(partial(_numbered, start)))
        else:
            pairs.append((start, item))
        start = start + (length_of([item]) if type(item) is Spread else 1)
    return pairs


def _numbered(start: Any, position: Any, item: Any) -> tuple[Any, Any]:
    return position if type(start) is int and not start else start + position, item


def _zip(*lists: Any, strict: bool = False) -> Any:
    if not any(map(has_spread, lists)):
        return NotImplemented
    if not all(map(has_spread, lists)):
        raise Stuck("it pairs a list whose length varies with one whose length is fixed")
    spreads = list(map(as_one, lists))
    count = reduce(smaller, (spread.count for spread in spreads))
    return [Spread(count, lambda position: tuple(spread.at(position) for spread in spreads))]


def _reversed(items: Any) -> Any:
    return reversed_items(items) if has_spread(items) else NotImplemented


def _map(function: Any, *lists: Any) -> Any:
    if (pairs := _zip(*lists)) is NotImplemented:
        return NotImplemented
    return [pairs[0].mapped(lambda _, items: following.callee(function)(*items))]


def _sum(items: Any, start: Any = 0) -> Any:
    return _reduced(operator.add, start, items) if has_spread(items) else NotImplemented


def _reduced(step: Callable[[Any, Any], Any], total: Any, items: Any) -> Any:
    def turn(item: Any) -> None:
        nonlocal total
        total = step(total, item)

    run_for(Loop(site_here(), turn), items)
    return total


def _logical(join: Callable[[Any, Any], Any], start: bool, items: Any) -> Any:
    is_lifted = current().lifts_here() and isinstance(items, list) and any(map(is_computed, items))
    if not (is_lifted or has_spread(items)):
        return NotImplemented
    return _reduced(lambda total, item: join(total, as_test(item)), start, items)


def _extreme(is_better: Callable[[Any, Any], Any], *args: Any, **kwargs: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if has_spread(items):
        if kwargs:
            raise Stuck("it takes the extreme of a list whose length varies, by a key")
        spread = as_one(items)
        return _reduced(partial(_better, is_better), spread.at(0), [spread])
    if kwargs or not isinstance(items, list | tuple) or not any(map(is_computed, items)):
        return NotImplemented
    are_scalars = all(isinstance(n, NUMBERS) or (torch.is_tensor(n) and not n.dim()) for n in items)
    return reduce(partial(_better, is_better), items) if are_scalars else NotImplemented


def _better(is_better: Callable[[Any, Any], Any], best: Any, other: Any) -> Any:
    """Choose as `min` and `max` do, with no branch."""
    if not current().is_traced or not (is_computed(best) or is_computed(other)):
        return other if is_better(other, best) else best
    tensors = [value for value in (best, other) if isinstance(value, Tensor)]
    is_float = any(isinstance(value, float) for value in (best, other))
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = floats[0] if floats else torch.float64 if is_float else torch.int64
    one, two = as_one_tensor([best], dtype), as_one_tensor([other], dtype)
    chosen = torch.where(is_better(two, one), two, one).reshape(())
    return chosen if tensors else as_number(chosen)


def _refused(name: str, *args: Any, **_: Any) -> Any:
    if any(map(has_spread, args)):
        raise Stuck(f"a list whose length varies goes to {name}")
    return NotImplemented


_EXHAUSTING = (enumerate, zip, sum, any, all, min, max, sorted)
_REPLACEMENTS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(len): _len,
    id(bool): _bool,
    id(list): partial(_rows, list),
    id(tuple): partial(_rows, tuple),
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
    id(map): _map,
    id(sum): _sum,
    id(any): partial(_logical, operator.or_, False),
    id(all): partial(_logical, operator.and_, True),
    id(min): partial(_extreme, operator.lt),
    id(max): partial(_extreme, operator.gt),
    **{id(f): partial(_refused, f.__name__) for f in (sorted, set, frozenset, filter)},
}

"""What the blocks, tests, calls and lookups of a function go through, once it is rewritten.

A test is a bool where Python decides, and a tensor where the graph is to decide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from onnxport._torch.control_flow import OPERATORS, ControlFlow
from onnxport.exporting.lifting import loops
from onnxport.exporting.lifting.builtins import replacement_of
from onnxport.exporting.lifting.calls import as_one_tensor, with_numbers_as_tensors
from onnxport.exporting.lifting.lookups import (
    Lookup,
    are_numbers,
    is_computed,
    is_looked_up,
    matches_of,
    method_of,
)
from onnxport.exporting.lifting.places import Place, variables_of
from onnxport.exporting.lifting.regions import Block, Loop, lift_branch
from onnxport.exporting.lifting.run import Site, Stuck, current
from onnxport.exporting.lifting.spreads import (
    Spread,
    as_number,
    as_test,
    has_spread,
    of_range,
    real_items,
)
from onnxport.following import hooks as following
from onnxport.following.numbers import unwrapped

Fields = Any
"""Those of a `Site`, as a constant of the code."""
_READ_COUNTS_EARLY = (torch.linspace, torch.logspace)
"""These take the plain value of a symbolic number before any mode sees the call."""
table = following.table


def truth(site: Fields, value: Any) -> Any:
    run = current()
    if has_spread(value) or (run.is_traced and is_computed(value) and run.lifts(Site(*site))):
        return as_test(value)
    return bool(value)


def plain_bool(value: Any) -> Any:
    """Return what is compared by `is True`, which a truth value of the graph would never be."""
    if current().is_traced and isinstance(value, Tensor) and value.dtype == torch.bool:
        raise Stuck("`is` compares a truth value that depends on the input")
    return value


def negated(test: Any) -> Any:
    return ~test if isinstance(test, Tensor) else not test


def branch(site: Fields, test: Any, then: Block, other: Block, dead: Sequence[str] = ()) -> Any:
    run, site = current(), Site(*site)
    if isinstance(test, Tensor) and run.lifts(site, is_asked=True):
        return lift_branch(site, test, (then, other), _named(dead, then, other))
    side = run.forced.get(site, 0 if test else 1)
    run.report.in_python.add(site) if run.is_traced else run.note_taken(site, side)
    return (then, other)[side]()


def and_(site: Fields, first: Any, rest: Block) -> Any:
    return branch(site, truth(site, first), rest, lambda: first)


def or_(site: Fields, first: Any, rest: Block) -> Any:
    return branch(site, truth(site, first), lambda: first, rest)


def loop(site: Fields, items: Any, turn: Any, goes_on: Block | None, dead: Sequence[str]) -> None:
    """Run a `for` loop, or a `while` loop if `items` is `...`."""
    whole = Loop(Site(*site), turn, goes_on, _named(dead, turn, *filter(None, [goes_on])))
    loops.run_while(whole) if items is ... else loops.run_for(whole, items)


def each(site: Fields, items: Any, parts_of: Callable[[Any], Any], is_lazy: bool) -> Any:
    """Run one level of a comprehension. `parts_of` gives a list of results for each item."""
    site = Site(*site)

    def results_of(spread: Spread) -> list[Any]:
        found: list[Any] = []
        loop = Loop(site._replace(is_guard=True), lambda item: found.extend(parts_of([item])[0]))
        loops.run_for(loop, [spread])
        return found

    def results(items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            yield from results_of(item) if type(item) is Spread else parts_of([item])[0]

    found = results(loops.iterated(site, items))
    return found if is_lazy else list(found)


def items_of(site: Fields, container: Any) -> Any:
    if isinstance(container, Tensor):
        return container
    return (
        Lookup(Site(*site), container) if is_looked_up(Site(*site), container) else table(container)
    )


def get_from(site: Fields, container: Any) -> Any:
    """Return what to call `get` on."""
    is_table = type(container) is dict and is_looked_up(Site(*site), container)
    return Lookup(Site(*site), container) if is_table else container


def contains(site: Fields, key: Any, container: Any) -> Any:
    run = current()
    if has_spread(container):
        if not run.is_traced:
            return key in real_items(container)
        return (
            as_one_tensor(container, torch.float64) == as_one_tensor([key], torch.float64)
        ).any()
    if run.lifts(Site(*site)) and isinstance(container, Tensor):
        return (container == key).any()
    is_table = isinstance(container, dict | set | frozenset | list | tuple)
    if run.lifts(Site(*site)) and is_table and is_computed(key) and are_numbers(container):
        return matches_of(sorted(container), key).any()
    return key in table(container)


def times(site: Fields, left: Any, right: Any) -> Any:
    items, count = (left, right) if isinstance(left, list | tuple) else (right, left)
    if type(items) not in (list, tuple):
        return left * right
    run = current()
    if len(items) == 1 and run.lifts(Site(*site)) and is_computed(count) and not has_spread(items):
        [item] = items
        run.report.repeated.update(Site(*site).lines)
        return type(items)([of_range(0, as_number(count), 1).mapped(lambda *_: item)])
    return items * (unwrapped(count) if run.is_rehearsal else count)


def callee(function: Any) -> Any:
    """Return what to call in the place of `function`."""
    if type(function) is BuiltinFunctionType and has_spread(function.__self__):
        return method_of(function.__self__, function.__name__)
    if current().is_traced and any(function is known for known in _READ_COUNTS_EARLY):
        return partial(with_numbers_as_tensors, function)
    if type(function) is FunctionType and function in OPERATORS:
        return getattr(_LiftedFlow(OPERATORS[function]), OPERATORS[function])
    return replacement_of(function) or following.callee(function)


class _LiftedFlow(ControlFlow):
    def __init__(self, kind: str) -> None:
        self._site = loops.site_here()._replace(is_guard=False, kind=kind)

    def branch(self, test: Any, then: Block, other: Block) -> Any:
        return branch(self._site, truth(self._site, test), then, other)

    def repeat(self, turn: Callable[[Any], None], goes_on: Block) -> None:
        site = self._site
        loop(site, ..., turn, lambda: truth(site, goes_on()), ())

    def zipped(self, turn: Callable[[Any], None], lists: list[Iterable[Any]]) -> None:
        loop(self._site, callee(zip)(*lists), turn, None, ())


def _named(names: Iterable[str], *closures: Any) -> set[Place]:
    return {variable for variable in variables_of(closures) if variable.name in names}

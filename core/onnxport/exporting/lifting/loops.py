"""Runs a loop in Python for as long as Python knows its turns, and lifts the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from onnxport.exporting.lifting.forms import Unlike
from onnxport.exporting.lifting.regions import Loop, lift_branch, lift_loop
from onnxport.exporting.lifting.run import Site, Stuck, current, running_line
from onnxport.exporting.lifting.spreads import Spread, has_spread, of_range, of_slices
from onnxport.exporting.rewrites.calls import replaced
from onnxport.following.numbers import unwrapped


def run_while(loop: Loop) -> None:
    run, test, has_peeled = current(), loop.next_test(), False
    if not run.is_traced:
        return _run_plainly(loop, _endless(), test, is_endless=True)
    while True:
        if isinstance(test, Tensor):
            try:
                return lift_loop(loop, None, test)
            except Unlike:
                if has_peeled:
                    raise
                has_peeled = True
        if not test:
            return None
        test = _turn_in_python(loop, None)


def run_for(loop: Loop, items: Iterable[Any]) -> None:
    run, test = current(), True
    if not run.is_traced:
        is_endless = isinstance(items, range) and not loop.goes_on
        if isinstance(items, range) and is_endless and loop.site in run.forced:
            items = itertools.count(items.start, items.step)
        return _run_plainly(loop, each_real(items), test, is_endless)
    spreads = _spreads_in(items)
    for position, item in enumerate(iterated(loop.site, items)):
        if type(item) is Spread:
            _lift_over(loop, item, test)
            test = loop.next_test()
        elif not isinstance(test, Tensor):
            test = _turn_in_python(loop, item)
        elif isinstance(items, range):
            # The first turn has shown that a value may end the loop.
            rest = items[position:]
            return _lift_over(loop, of_range(rest.start, rest.stop, rest.step), test)
        else:
            sides = _turn_with(loop, item), lambda: None
            lift_branch(loop.site._replace(is_guard=True), test, sides, loop.dead)
            test = loop.next_test()
        if _spreads_in(items) != spreads:
            raise Stuck("it adds to the list that it goes through")
        if test is False:
            break
    return None


def iterated(site: Site, items: Iterable[Any]) -> Iterator[Any]:
    """Return an iterator, which has a spread if the items are rows whose number varies."""
    run = current()
    if isinstance(items, Tensor) and run.lifts(site) and set(site.lines) & {*run.choices.counts}:
        run.report.counted.update(site.lines)
        return iter([of_slices(items)])
    return iter(items)


def each_real(items: Iterable[Any]) -> Iterator[Any]:
    # A branch that is forced may add to a list for ever.
    most = len(items) + current().most_turns if isinstance(items, list) else None
    for position, item in enumerate(items):
        if position == most:
            raise Stuck("the list that it goes through keeps growing")
        yield from item.items() if type(item) is Spread else [item]


def gathered(items: Sequence[Any]) -> list[Any]:
    """Return the same list, with all up to the end of its last spread stored in sequences."""
    is_stored = type(items[0]) is Spread and items[0].stored
    found = list(items[: bool(is_stored)])
    run_for(Loop(site_here(), lambda item: found.append(item)), items[len(found) :])
    return found


def site_here() -> Site:
    """Return a site for a loop that the running line implies."""
    file, line = running_line()
    return Site(file, line, line, 0, 0, is_guard=True)


def _lift_over(loop: Loop, items: Spread, test: Any) -> None:
    run, lines = current(), set(loop.site.lines)
    with suppress(Unlike):
        return lift_loop(loop, items, test)
    is_list = items.stored or lines.isdisjoint([*run.choices.counts, *run.choices.on_values])
    if is_list or not lines.isdisjoint(run.choices.on_values):
        # There may be no first turn, and only the values would tell.
        with suppress(Unlike), replaced(run, "broadcasts", True):
            return lift_loop(loop, items, test)
    # A variable that starts as None or as 0 has its lasting kind after the first turn. Of a list
    # that an earlier loop made, the file fails to take a first item if it has none.
    if test and (unwrapped(items.count) if is_list else items.count) > 0:
        test = _turn_in_python(loop, items.at(0))
        lift_loop(loop, Spread(items.count - 1, lambda n: items.at(n + 1)), test)
    return None


def _turn_in_python(loop: Loop, item: Any) -> Any:
    current().report.in_python.add(loop.site)
    loop.turn(item)
    return loop.next_test()


def _turn_with(loop: Loop, item: Any) -> Any:
    turn = loop.turn
    return lambda: turn(item)


def _spreads_in(items: Iterable[Any]) -> list[int]:
    return [id(item) for item in items if type(item) is Spread] if has_spread(items) else []


def _run_plainly(loop: Loop, items: Iterator[Any], test: Any, is_endless: bool) -> None:
    run, turns = current(), 0
    forced = run.forced.get(loop.site)
    ignores_tests = is_endless and forced is not None
    for item in itertools.islice(items, forced if test or ignores_tests else 0):
        loop.turn(item)
        turns += 1
        if not (loop.next_test() or ignores_tests):
            break
    run.note_taken(loop.site, turns)
    if is_endless:
        run.report.endless.add(loop.site)


def _endless() -> Iterator[None]:
    yield from itertools.repeat(None, most := current().most_turns)
    raise Stuck(f"it does not end within {most} turns", is_final=False)

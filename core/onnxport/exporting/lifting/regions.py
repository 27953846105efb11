"""Traces one turn of a loop that stands for all, or both sides of a branch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxport._torch import tracer
from onnxport._torch.dispatch import address
from onnxport.errors import brief
from onnxport.exporting.lifting.aliases import Identity
from onnxport.exporting.lifting.forms import Form, Leaf, Unlike, form_of
from onnxport.exporting.lifting.marks import aside, marked
from onnxport.exporting.lifting.places import Place, Places, State, put
from onnxport.exporting.lifting.run import Site, Stuck, as_tensor, current
from onnxport.exporting.lifting.spreads import Spread
from onnxport.following.numbers import unwrapped
from onnxport.graph.marks import Mark

_TURNS_OF_AN_ALIAS = 2
"""A name for a tensor is followed as it passes from variable to variable over so many turns."""
_NO_END = 2**63 - 1
_RETURNED = Place(None, None, "its value", 0)
Block = Callable[[], Any]
Forms = dict[Place, Form]


class _Handed(NamedTuple):
    """A tensor that a region hands on."""

    tensor: Tensor
    identity: Identity


def lift_branch(
    site: Site, test: Tensor, sides: Sequence[Block], dead: Collection[Place] = (), split: int = 1
) -> Any:
    """Return the value of a branch. If it cannot be lifted, report why and take its own side.

    Where one of many is picked, `split` is the position of the first on the second side.
    """
    run, failures, places = current(), len(current().report.failures), None
    with aside():
        taken = 0 if test else 1
    try:
        places = Places(sides, dead)
        with tracer.current().surviving_errors():
            returned = _both_sides(site, split, test, sides, places, taken)
        run.note_lifted(site, 2)
        return returned
    except Exception as error:
        stuck = Stuck(f"one side fails on each input that was tried ({brief(error, 120)})", False)
    except Stuck as error:
        stuck = error.with_traceback(None)
    run.report.failures[failures:] = [(site, stuck)]
    if places:
        places.undo()
    return sides[taken]()


def _both_sides(
    site: Site, split: int, test: Tensor, sides: Sequence[Block], places: Places, taken: int
) -> Any:
    start, states = marked(0, [], Mark("sides")), list[State]()
    for way, side in enumerate(sides, split - 1):
        with current().inside(site, way):
            states.append({_RETURNED: side(), **places.changes()})
        places.undo()
    unchanged = {place: place.get() for s in states for place in s if place is not _RETURNED}
    states = [unchanged | dict(state) for state in states]
    forms, values = _forms_of(states), []
    for state in states:
        # A variable may name a tensor that this side wrote in place.
        put(_memory_in(state))
        values.append(_flatten(forms, state))
        places.undo()
    tensors = [value.tensor for own in values for value in own]
    ended = marked(0, [test, start, *tensors], Mark("branch", site.name, split))

    def result(position: int, leaf: Leaf, real: Tensor, is_sequence: bool) -> Tensor:
        mark = Mark("result", site.name, position, [1, 2], is_sequence, is_sequence)
        return _one_of(real, [ended], [own[position] for own in values], _varying(mark, leaf))

    results = _built(forms, states[taken], result)
    returned = results.pop(_RETURNED)
    places.finish(results)
    return returned


@dataclass(frozen=True)
class Loop:
    site: Site
    turn: Callable[[Any], Any]
    goes_on: Block | None = None
    """Tests after each turn whether there is another."""
    dead: Collection[Place] = ()

    def next_test(self) -> Any:
        return self.goes_on() if self.goes_on else True


@dataclass(frozen=True)
class _Turn:
    """A traced turn."""

    forms: Forms
    starts: list[_Handed]
    inputs: list[Tensor]
    """The index, the test after the turn, and what is carried into it."""
    nexts: list[_Handed]
    """Empty if the turn has outgrown the forms."""
    writes: bool


def lift_loop(loop: Loop, items: Spread | None, test: Any) -> None:
    """Lift the turns over some items, or else those until the loop's test is false.

    `test` says whether there is a first turn.
    """
    run, closures = current(), [loop.turn, loop.goes_on, None if items is None else items.at]
    places = Places(filter(None, closures), loop.dead)
    try:
        with tracer.current().surviving_errors(), run.inside(loop.site):
            _Lifting(loop, items, test, places).lift()
    except BaseException as error:
        places.undo()
        if isinstance(error, Stuck):
            error.loop = error.loop or run.locate()
        raise
    run.note_lifted(loop.site, 0)


class _Lifting:
    def __init__(self, loop: Loop, items: Spread | None, test: Any, places: Places) -> None:
        self._loop, self._items, self._test, self._places = loop, items, test, places
        self._seen: list[State] = []
        """What the places held, before or after any turn."""
        self._stale_at_first = set(current().aliases.stale)

    def lift(self) -> None:
        loop, items, failures = self._loop, self._items, current().report.failures
        count = as_tensor(_NO_END if items is None else items.count, torch.int64)
        test = as_tensor(self._test, torch.bool)
        known, (final, turns) = len(failures), self._rehearsed(None)
        # A side that the first turn does not take may fail on its values, and run on later ones.
        for number in dict.fromkeys(
            [0, min(1, turns - 1), turns // 2, turns - 1] if turns else [0]
        ):
            like, turn = self._rehearsed(number)[0], None
            # A turn may show that more varies than was known, and is then traced again.
            while (forms := self._forms()) != (turn and turn.forms):
                del failures[known:]
                with _needing_a_turn(turns):
                    turn = self._traced(forms, number, like, [])
            assert turn
            # What a turn writes in place may have got another name in the turn before.
            for _ in range(_TURNS_OF_AN_ALIAS if turn.writes else 0):
                del failures[known:]
                turn = self._traced(forms, number, like, turn.nexts)
            if len(failures) == known:
                break
        assert turn
        nexts = [value.tensor for value in turn.nexts]
        end = marked(0, [count, test, *turn.inputs, *nexts], Mark("loop", loop.site.name))
        is_on_values = loop.goes_on or not set(loop.site.lines).isdisjoint(
            current().choices.on_values
        )

        def result(position: int, leaf: Leaf, real: Tensor, is_sequence: bool) -> Tensor:
            like, varies = [2 if is_sequence else 1], is_sequence and bool(is_on_values)
            mark = Mark("result", loop.site.name, position, like, varies, is_sequence)
            sources = [turn.starts[position], turn.nexts[position]]
            return _one_of(real, [end], sources, _varying(mark, leaf))

        self._places.finish(_built(turn.forms, self._first() | dict(final), result))

    def _traced(self, forms: Forms, number: int, like: State, before: list[_Handed]) -> _Turn:
        """Trace the turn with this number, on values `like` those that the one `before` left."""
        loop, places, first, carried = self._loop, self._places, self._first(), list[Tensor]()
        aliases, starts = current().aliases, _flatten(forms, first, self._stale_at_first)
        index = marked(number, [], Mark("index"))

        def carry(position: int, leaf: Leaf, real: Tensor, is_sequence: bool) -> Tensor:
            mark = Mark("carried", loop.site.name, position, [0], is_sequence=is_sequence)
            mark = replace(mark, like=[]) if is_sequence else _varying(mark, leaf)
            carried.append(marked(real, [starts[position].tensor], mark))
            # The turn may write it in place.
            own = carried[-1] if is_sequence or leaf.is_number else carried[-1].clone()
            sources = starts[position], *before[position : position + 1]
            return aliases.joined(own, (source.identity for source in sources))

        put(_built(forms, first | dict(like), carry))
        self._seen.append(places.changes())
        writes = aliases.writes
        loop.turn(None if self._items is None else self._items.at(current().number(index)))
        again = as_tensor(loop.next_test(), torch.bool).clone()
        self._seen.append(after := places.changes())
        places.undo()
        nexts = []
        if self._forms() == forms:
            put(_memory_in(after))
            nexts = _flatten(forms, first | dict(after))
            places.undo()
        return _Turn(forms, starts, [index, again, *carried], nexts, aliases.writes > writes)

    def _rehearsed(self, limit: int | None) -> tuple[State, int]:
        """Run at most `limit` real turns aside. Return what they wrote, and how many they were."""
        items, turns, test = self._items, 0, self._test
        count = current().most_turns if items is None else unwrapped(items.count)
        with current().rehearsing():
            while turns < count and turns != limit and test:
                self._loop.turn(None if items is None else items.at(turns))
                turns, test = turns + 1, self._loop.next_test()
            if items is None and turns == count:
                raise Stuck(f"it does not end within {count} turns on the example", False)
            self._seen.append(self._places.changes())
            self._places.undo()
        return self._seen[-1], turns

    def _first(self) -> dict[Place, Any]:
        places = dict.fromkeys(place for state in self._seen for place in state)
        return {place: place.get() for place in places}

    def _forms(self) -> Forms:
        first = self._first()
        return _forms_of([first, *(first | dict(state) for state in self._seen)])


@contextmanager
def _needing_a_turn(turns: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if turns:
            raise
        raise Stuck(
            "it runs no turn on any probe, and needs --samples on which it does", False
        ) from error


def _forms_of(states: Sequence[State]) -> Forms:
    forms = {}
    for place in states[0]:
        try:
            forms[place] = form_of([state[place] for state in states])
        except Unlike as error:
            raise Unlike(f"{place.name} {error.reason}") from None
    return forms


def _flatten(forms: Forms, state: State, stale: Collection[int] | None = None) -> list[_Handed]:
    """Return the tensors of a state, each safe from later writes to the memory that it changed."""
    written, aliases = {address(place.owner) for place in _memory_in(state)}, current().aliases
    found = []
    for place, form in forms.items():
        for tensor in form.flatten(state[place]):
            # A tensor that is written in place gets values, and stays itself.
            is_memory = isinstance(place.owner, Tensor)
            identity = Identity() if is_memory else aliases.identity_of(tensor, stale)
            with current().unwatched():
                found.append(
                    _Handed(tensor.clone() if address(tensor) in written else tensor, identity)
                )
    return found


def _one_of(real: Tensor, ends: list[Tensor], sources: list[_Handed], mark: Mark) -> Tensor:
    tensor = marked(real, [*ends, *(source.tensor for source in sources)], mark)
    return current().aliases.joined(tensor, (source.identity for source in sources))


def _built(
    forms: Forms, like: State, make: Callable[[int, Leaf, Tensor, bool], Tensor]
) -> dict[Place, Any]:
    """Return a state with the values of another, which the graph computes as `make` says."""
    positions = itertools.count()
    with current().rehearsing():
        put(_memory_in(like))
    return {
        place: form.build(like[place], lambda *leaf: make(next(positions), *leaf))
        for place, form in forms.items()
    }


def _memory_in(state: State) -> State:
    return {place: value for place, value in state.items() if isinstance(place.owner, Tensor)}


def _varying(mark: Mark, leaf: Leaf) -> Mark:
    """Leave the sizes of a tensor unknown, if they were seen to change or depend on values."""
    varies = leaf.varies or (mark.region, mark.position) in current().choices.varying
    return replace(mark, like=[], varies=True) if varies and not mark.is_sequence else mark

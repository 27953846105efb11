"""Follows the sizes and values that a recorded model gets in Python, and notes what they steer."""

from __future__ import annotations

import math
import operator
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np

from onnxport.building.model.location import (
    Location,
    call_site,
    is_inside_torch_layer,
    locate,
    model_frames,
)
from onnxport.building.model.source_files import is_core_code, is_torch_code
from onnxport.building.model.statements import is_inside_try, only_reports
from onnxport.following.arrays import FollowedArray
from onnxport.following.instrumenting import running_code
from onnxport.following.numbers import (
    NUMBERS,
    SYMBOLS,
    Followed,
    FollowedText,
    Follower,
    Function,
    Use,
    followed,
    followed_in,
    map_items,
    unwrapped,
)
from onnxport.probing.assumptions.formulas import Formula, SizeRead, evaluate, parts_of, reads_of
from onnxport.probing.assumptions.recording import (
    COMPARISON,
    Assumption,
    Condition,
    Escape,
    Kind,
    Overrides,
    Recording,
)

_MAX_OVERRIDES_PER_SITE = 64
"""An overridden condition would otherwise keep a `while` loop going for ever."""
_MAX_DEPTH = 12
"""A longer formula, such as a sum over a loop, counts as a size of its own."""
_MOST_SIZES_IN_AN_ARRAY = 16
_NEVER_RAISING = {operator.add, operator.sub, operator.mul, operator.neg, abs, float, *SYMBOLS}
_DIVISIONS = {operator.truediv, operator.floordiv, operator.mod}
_ROUNDINGS = {int, round, math.floor, math.ceil, math.trunc, np.floor, np.ceil, operator.floordiv}


@dataclass(frozen=True)
class Trail:
    """Where a followed number came from: from values, or else by a formula from sizes."""

    sources: frozenset[Hashable] = frozenset()
    formula: Any = None


@dataclass(frozen=True)
class Site:
    """A running call or comparison of the model."""

    key: Hashable
    location: Location
    only_reports: bool
    is_inside_try: bool


class Following(Follower):
    def __init__(
        self, recording: Recording, names: dict[int, str], overrides: Overrides, is_as_run: bool
    ) -> None:
        self.losing: list[CodeType] = []
        """The functions in which Python took a plain number. Hooks may keep it followed."""
        self._recording, self._names, self._overrides = recording, names, overrides
        self._is_as_run = is_as_run
        self._sites: dict[Hashable, Site] = {}
        self._visits = Counter[Hashable]()

    def site(self) -> Site:
        if (key := call_site()) not in self._sites:
            frames = model_frames()
            location, in_try = locate(frames, self._names), any(map(is_inside_try, frames))
            self._sites[key] = Site(key, location, not in_try and only_reports(location), in_try)
        # torch's own layers only check values or choose a kernel, and their export is known.
        is_known = self._is_as_run and is_inside_torch_layer()
        return replace(self._sites[key], only_reports=True) if is_known else self._sites[key]

    def locate(self) -> Location:
        """Return the running line with the layer that it has called, which a site does not tell."""
        return locate(model_frames(), self._names)

    # Values.

    def escape(
        self, call: str, value: Any, sources: frozenset[Hashable], detail: Hashable = None
    ) -> Escape:
        site = self.site()
        key, known = (
            (call, site.key) if detail is None else (call, site.key, detail),
            self._recording.escapes,
        )
        sources = frozenset(sources & known.keys()) - {key}
        if key not in known:
            known[key] = Escape(
                key, site.location, call, value, sources, site.only_reports, site.is_inside_try
            )
        elif not sources <= known[key].sources:
            known[key] = replace(known[key], sources=known[key].sources | sources)
        return known[key]

    def value(self, value: Any, sources: frozenset[Hashable]) -> Any:
        """Return the stand-in of a number, a text or an array, or of each that a list holds."""
        if isinstance(value, NUMBERS):
            return followed(value, self, Trail(sources))
        if isinstance(value, str):
            return FollowedText(value, self, Trail(sources))
        if type(value) is np.ndarray:
            readable = value.view()
            readable.flags.writeable = False
            return FollowedArray(readable, self, Trail(sources))
        if isinstance(value, list | tuple):
            items = [self.value(item, sources) for item in value]
            return items if isinstance(value, list) else type(value)(items)
        if value is not None:
            self.lose(sources, "it is the same for every input")
        return value

    def decide(self, key: Hashable, outcome: bool) -> bool:
        """Note a truth value, and return the one that the model is to get."""
        seen = self._recording.outcomes.setdefault(key, [])
        seen.append(outcome)
        is_overridden = key in self._overrides and len(seen) <= _MAX_OVERRIDES_PER_SITE
        return self._overrides[key](outcome) if is_overridden else outcome

    def lose(self, sources: frozenset[Hashable], assumed: str) -> None:
        """Note that nothing follows these values from here."""
        if not (site := self.site()).only_reports:
            for key in sources:
                self._recording.lost.setdefault(key, Assumption(site.location, assumed))

    # Sizes.

    def size(self, size: Any) -> Any:
        """Return the stand-in of a size, or of each that a shape or a list holds."""
        return self._size(size, call_site())

    def _size(self, size: Any, site: Hashable) -> Any:
        if isinstance(size, list | tuple):
            return type(size)([self._size(item, site) for item in size])
        self._visits[site] += 1
        key = site, self._visits[site]
        self._recording.sizes_read[key] = size
        return followed(size, self, Trail(formula=SizeRead(key)))

    def note(self, kind: Kind, formula: Any, outcome: Any, assumed: str) -> None:
        if not (site := self.site()).only_reports:
            # One line may compare with several constants, and not with the same in each run.
            operands = formula.operands if isinstance(formula, Formula) else ()
            place = kind, site.key, _constants(operands if kind is Kind.COMPARED else ())
            self._visits[place] += 1
            self._recording.conditions[place, self._visits[place]] = Condition(
                kind, (COMPARISON, *place[1:]), Assumption(site.location, assumed), formula, outcome
            )

    def note_passed(self, number: Followed) -> None:
        """Note a number from sizes that goes to torch, if it may stay the same at other sizes."""
        formula, known = _comparable(number), self._recording.sizes_read
        if not isinstance(formula, Formula) or isinstance(number, FollowedText):
            return
        for part in parts_of(formula):
            if isinstance(part, Formula) and part.function is operator.mod:
                quotient = Formula.of(operator.floordiv, *part.operands)
                outcome = evaluate(quotient, lambda read: known[read.key])
                self.note(Kind.STEP, quotient, outcome, _is(outcome))
        reads, outcome = reads_of(formula), evaluate(formula, lambda read: known[read.key])
        for doubled in [reads, *({read} for read in reads if len(reads) > 1)]:
            sizes = {read: known[read.key] * (2 if read in doubled else 1) for read in reads}
            with suppress(Exception):
                if evaluate(formula, sizes.__getitem__) == outcome:
                    return self.note(Kind.PASSED, formula, outcome, _is(outcome))

    # What a follower is asked.

    def apply(self, function: Function, operands: Sequence[Any]) -> Any:
        numbers, plain = self._own(operands), unwrapped(operands)
        sources = frozenset[Hashable]().union(*(number.trail.sources for number in numbers))
        self._recording.python_floats.update(n for n in plain if isinstance(n, float))
        is_safe = function in _NEVER_RAISING or (
            function in _DIVISIONS and not self._own(operands[1])
        )
        if sources and not is_safe and self.site().is_inside_try:
            self.lose(sources, "it raises no error that the code catches")
        result = function(*plain)
        if not sources:
            return self._from_sizes(function, operands, numbers, result)
        if isinstance(result, bool | np.bool_):
            # One line may compare with several constants, as `low < x < high` and a lookup do.
            escape = self.escape(COMPARISON, bool(result), sources, _constants(operands))
            if escape.assumption is None:
                assumed = Assumption(escape.location, _holds(function, plain, result))
                self._recording.escapes[escape.key] = replace(escape, assumption=assumed)
            return self.decide(escape.key, bool(result))
        if function in _ROUNDINGS and any(isinstance(number, float) for number in plain):
            self._recording.rounds_values = True
        if isinstance(result, list):
            self.lose(sources, f"its length is {len(result)}")
        return self.value(result, sources)

    def take(self, value: Followed, use: Use) -> None:
        caller = _caller()
        is_logged = use is Use.TEXT and caller.f_globals.get("__name__") == "logging"
        if is_logged or self.site().only_reports:
            return
        is_for_torch = use is Use.CONSTANT or is_torch_code(caller.f_code.co_filename)
        if not (is_for_torch or use is Use.COUNT or isinstance(value, FollowedArray)):
            self.losing += running_code(model_frames())
        assumed = f"{_is(value.plain)}, since Python takes it {use}"
        if value.trail.sources:
            self.lose(value.trail.sources, assumed)
        elif is_for_torch:
            self.note_passed(value)
        else:
            is_text = use is Use.TEXT or isinstance(value, FollowedText)
            kind = Kind.COUNTED if use is Use.COUNT else Kind.SPELLED if is_text else Kind.TAKEN
            known = self._recording.sizes_read
            formula = _comparable(value)
            self.note(kind, formula, evaluate(formula, lambda read: known[read.key]), assumed)

    def _own(self, operands: Any) -> list[Followed]:
        return [number for number in followed_in(operands) if number.follower is self]

    def _formula_of(self, function: Function, operands: Sequence[Any]) -> Formula:
        if all(isinstance(operand, NUMBERS) for operand in operands):
            parts = (n.trail.formula if self._own(n) else unwrapped(n) for n in operands)
            return Formula.of(function, *parts)

        def in_numpy(*values: Any) -> Any:
            remaining = iter(values)

            def filled(operand: Any) -> Any:
                if not isinstance(operand, Followed):
                    return map_items(filled, operand)
                return next(remaining) if operand.follower is self else unwrapped(operand)

            return function(*filled(operands))

        return Formula.of(in_numpy, *(number.trail.formula for number in self._own(operands)))

    def _from_sizes(
        self, function: Function, operands: Sequence[Any], numbers: list[Followed], result: Any
    ) -> Any:
        if isinstance(result, str):
            parts = Formula.of(_together, *(number.trail.formula for number in numbers))
            return FollowedText(result, self, Trail(formula=parts))
        formula = self._formula_of(function, operands)
        if type(result) is np.ndarray and result.size <= _MOST_SIZES_IN_AN_ARRAY:
            array = FollowedArray(result, self, Trail(formula=formula))
            array.own_shape = result.shape
            return array
        if isinstance(result, list) and all(isinstance(item, NUMBERS) for item in result):
            items = (Formula.of(operator.getitem, formula, n) for n in range(len(result)))
            return [followed(n, self, Trail(formula=f)) for n, f in zip(result, items, strict=True)]
        if not isinstance(result, NUMBERS):
            for number in numbers:
                self.take(number, Use.NUMBER)
            return result
        if not isinstance(result, bool | np.bool_):
            is_short = formula.depth <= _MAX_DEPTH
            return followed(result, self, Trail(formula=formula)) if is_short else self.size(result)
        # torch's own code only checks sizes, and never branches on them.
        if is_torch_code(_caller().f_code.co_filename):
            return result
        assumed = _holds(function, unwrapped(operands), result)
        self.note(Kind.COMPARED, formula, bool(result), assumed)
        return self.decide((COMPARISON, self.site().key, _constants(operands)), bool(result))


def _comparable(value: Followed) -> Any:
    """Return the formula of a value, in a form whose outcomes are either equal or not."""
    is_array = isinstance(value, FollowedArray)
    return Formula.of(np.ndarray.tolist, value.trail.formula) if is_array else value.trail.formula


def _constants(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(n for n in operands if isinstance(n, int | float) and not isinstance(n, Followed))


def _together(*numbers: Any) -> tuple[Any, ...]:
    return numbers


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (is_core_code(frame.f_code.co_filename) or _is_plumbing(frame)):
        frame = frame.f_back
    return frame


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor")


def _is(value: Any) -> str:
    return f"it is {_short(value)}" if isinstance(value, (*NUMBERS, str)) else "it never changes"


def _holds(function: Function, operands: Sequence[Any], outcome: Any) -> str:
    shown = list(map(_short, operands))
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", "")
    test = (
        f" {SYMBOLS[function]} ".join(shown)
        if function in SYMBOLS
        else f"{name}({', '.join(shown)})"
    )
    return f"{test} is {str(bool(outcome)).lower()}"


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return (
        repr(value)[:40]
        if isinstance(value, str)
        else str(value)
        if isinstance(value, NUMBERS)
        else "..."
    )

"""Works out at which sizes a formula comes out otherwise, without running the model."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxport.building.inputs.plan import MAX_ELEMENTS, Plan, nearest_allowed
from onnxport.following.numbers import SYMBOLS
from onnxport.probing.assumptions.formulas import Formula, axes_of, evaluate, parts_of
from onnxport.probing.prober import Prober, find_boundary
from onnxport.spec import Axis, Sizes

_NEIGHBOURS = 32
"""So many sizes are gone through one by one, before the steps grow."""
_NEIGHBOURS_OF_A_FLOAT = 4096
"""A float that is rounded, as in `int(h * (640 / h))`, comes out otherwise at scattered sizes."""
_NEIGHBOURS_OF_A_LOOKUP = 2**16
"""A table, a divisor or a bit may pick out any one size."""
_STEADY = {
    *("add", "sub", "subtract", "mul", "multiply", "truediv", "divide", "floordiv", "mod", "pow"),
    *("power", "neg", "pos", "abs", "fabs", "int", "float", "index", "round", "floor", "ceil"),
    *("trunc", "min", "max", "minimum", "maximum", "sqrt", "exp", "log", "log2", "log10"),
    *("lt", "le", "gt", "ge", "eq", "ne", "count_of_steps", "count_of_pieces", "count_of_chunks"),
}
"""The functions whose course between two sizes `_watched` can tell."""
_GROWTH = 1.25
_MOST_BISECTIONS = 24
_FAILS = object()


@dataclass(frozen=True)
class Turn:
    """Two neighbouring sizes between which a formula's outcome changes."""

    before: Sizes
    after: Sizes

    @property
    def axis(self) -> str:
        return next(name for name in self.after if self.after[name] != self.before[name])


Search = Callable[[Any, Sizes, Prober], Iterator[Iterator[Turn]]]
Line = Callable[[int], Sizes]
"""Gives the sizes of all axes, from that of the one which leads."""


def outcome_at(formula: Any, sizes: Sizes) -> Any:
    try:
        return evaluate(formula, lambda curve: curve.at(sizes))
    except Exception:  # The model would fail there too, as on the root of a negative number.
        return _FAILS


def turns_from(formula: Any, start: Sizes, prober: Prober) -> Iterator[Iterator[Turn]]:
    """Yield the turns in each direction from `start`, nearest first."""
    for name, direction in itertools.product(axes_of(formula), (1, -1)):
        yield along(formula, start, prober.axes[name], direction, prober.model.plan)


def joint_turns(formula: Any, start: Sizes, prober: Prober) -> Iterator[Iterator[Turn]]:
    """Yield the turns that no axis reaches alone: at one aspect ratio, and from the corners."""
    axes, plan, names = prober.axes, prober.model.plan, axes_of(formula)
    lead = axes[names[0]]

    def together(size: int) -> Sizes:
        share, scaled = size / max(start[lead.name], 1), {*names, *prober.non_batch_axes}
        return start | {name: nearest_allowed(axes[name], start[name] * share) for name in scaled}

    for direction in (1, -1):
        yield _on_line(formula, together, start[lead.name], lead, direction, plan)
    for name, end in itertools.product(names, ("min", "max")):
        ends = {other: getattr(axes[other], end) for other in names if other != name}
        corner = start | {n: nearest_allowed(axes[n], s) for n, s in ends.items() if s is not None}
        if outcome_at(formula, corner) != outcome_at(formula, start):
            yield iter([Turn(start, corner)])
        elif corner != start:
            yield from (along(formula, corner, axes[name], way, plan) for way in (1, -1))


def along(formula: Any, start: Sizes, axis: Axis, direction: int, plan: Plan) -> Iterator[Turn]:
    def line(size: int) -> Sizes:
        return start | {axis.name: size}

    return _on_line(formula, line, start[axis.name], axis, direction, plan)


def _on_line(
    formula: Any, line: Line, first: int, axis: Axis, direction: int, plan: Plan
) -> Iterator[Turn]:
    step, watched = axis.multiple, _watched(formula)

    @cache
    def state(steps: int) -> list[Any]:
        return [outcome_at(part, line(steps * step)) for part in watched]

    has_float = any(_makes_a_float(part) for part in parts_of(formula))
    is_rounded = has_float and not (isinstance(formula, Formula) and formula.function in SYMBOLS)
    is_in_numpy = any(_name_of(part) == "in_numpy" for part in parts_of(formula))
    neighbours = _NEIGHBOURS_OF_A_FLOAT if is_rounded or is_in_numpy else _NEIGHBOURS
    if not is_in_numpy and any(_is_erratic(part) for part in parts_of(formula)):
        neighbours = _NEIGHBOURS_OF_A_LOOKUP
    grid = _grid(first // step, axis, direction, neighbours)
    bisections = 0
    for near, far in itertools.pairwise(grid):
        if plan.elements(line(near * step)) > MAX_ELEMENTS:
            return
        while state(near) != state(far) and bisections < _MOST_BISECTIONS:
            bisections += abs(far - near) > 1
            wanted = state(near)
            last, near = find_boundary(near, far, lambda steps, same=wanted: state(steps) == same)  # type: ignore[misc]
            if state(last)[0] != state(near)[0] and _FAILS not in state(near)[:1]:
                yield Turn(line(last * step), line(near * step))


def _watched(formula: Any) -> Sequence[Any]:
    """Return the formula, and others that change wherever it may, and seldom change back.

    An equality holds at one size alone, but the order of its sides changes there for good. A
    remainder rises and falls, and its quotient only rises. A distance is small only around the
    size at which its sign changes.
    """
    watched = [formula]
    if isinstance(formula, Formula) and formula.function in (operator.eq, operator.ne):
        watched.append(Formula.of(operator.lt, *formula.operands))
    for part in parts_of(formula):
        name = _name_of(part)
        if name == "mod":
            watched.append(Formula.of(operator.floordiv, *part.operands))
        elif name in ("abs", "fabs", "pow", "power"):
            watched.append(Formula.of(operator.lt, part.operands[0], 0))
    return watched


def _name_of(part: Any) -> str:
    return getattr(getattr(part, "function", None), "__name__", "").lstrip("_")


def _is_erratic(part: Any) -> bool:
    return isinstance(part, Formula) and _name_of(part) not in _STEADY


def _makes_a_float(part: Any) -> bool:
    return isinstance(part, float) or getattr(part, "function", None) is operator.truediv


def _grid(first: int, axis: Axis, direction: int, neighbours: int) -> Iterator[int]:
    """Yield sizes in steps of the axis's multiple, from `first` to the end of the range."""
    end = nearest_allowed(axis, MAX_ELEMENTS if direction > 0 else 0) // axis.multiple
    steps = first
    yield steps
    while (end - steps) * direction > 0:
        is_near = abs(steps - first) < neighbours
        jump = 1 if is_near else max(1, abs(round(steps * _GROWTH**direction) - steps))
        steps += direction * min(jump, abs(end - steps))
        yield steps

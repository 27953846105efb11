"""Notes the conditions that a model puts on sizes, and works out where each one turns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from onnxport._torch.dispatch import leaves_of, untraced
from onnxport.building.model.location import Location, is_inside_torch_layer, model_frames
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin
from onnxport.probing.trace_analysis.source import only_reports, thresholds

_COMPARISONS = {
    spelling for name in ("gt", "ge", "lt", "le", "eq", "ne") for spelling in (name, f"__{name}__")
}
_CONVERSIONS = {"__index__", "__int__", "__float__", "item", "tolist"}
_PERIODIC = "periodic"

Kind = Literal["comparison", "modulus", "number"]


class Observer(Protocol):
    flow: Dataflow

    def site(self, name: str) -> Hashable: ...
    def here(self) -> Location: ...


@dataclass(frozen=True)
class Condition:
    """A quantity that follows from sizes, and the values at which the model may act differently.

    For a "number", which went to Python whole, those values are a guess from the code around it.
    """

    kind: Kind
    location: Location
    quantity: float
    limits: frozenset[float]
    operands: tuple[float, ...] = ()


@dataclass
class SizeLog:
    conditions: dict[Hashable, Condition] = field(default_factory=dict)
    _sites: dict[Hashable, tuple[Location, frozenset[float]] | None] = field(default_factory=dict)
    _count: Counter[Hashable] = field(default_factory=Counter)

    def note_call(
        self, name: str, args: Any, kwargs: Any, origin: Origin, result: Any, at: Observer
    ) -> None:
        if name in ("unbind", "split", "chunk"):
            # The number of pieces goes to Python as the length of a tuple.
            return self._note_pieces(name, args, kwargs, at)
        if origin.value or (numbers := _scalars(args)) is None:
            return
        if name in ("remainder", "__mod__", "fmod") and len(numbers) == 2:
            at.flow.add(result, Origin(marks=frozenset([_PERIODIC])))
            self._note("modulus", numbers[0], {numbers[1]}, at)
        elif name in _CONVERSIONS:
            self.note_escape(result, at)
        elif _PERIODIC in origin.marks:
            return
        elif name in _COMPARISONS and len(numbers) == 2:
            self._note("comparison", numbers[0] - numbers[1], {0}, at, tuple(numbers))
        elif name == "__bool__" and args[0].dtype != torch.bool:
            self._note("comparison", numbers[0], {0}, at)

    def _note_pieces(self, name: str, args: Any, kwargs: Any, at: Observer) -> None:
        position = 1 if name == "unbind" else 2
        dim = args[position] if len(args) > position else kwargs.get("dim", 0)
        with untraced():
            length = args[0].shape[dim]
        if name == "unbind":
            self._note("number", length, None, at)
        elif len(args) > 1 and isinstance(args[1], int):
            self._note("comparison", length, {args[1]}, at)

    def note_escape(self, value: Any, at: Observer) -> None:
        for number in leaves_of(value)[:8]:
            if isinstance(number, int | float):
                self._note("number", number, None, at)

    def _note(
        self,
        kind: Kind,
        quantity: float,
        limits: set[float] | None,
        at: Observer,
        operands: tuple[float, ...] = (),
    ) -> None:
        site = at.site(kind)
        if site not in self._sites:
            location = at.here()
            is_check = is_inside_torch_layer() or only_reports(location)
            guesses = thresholds(model_frames()[:2]) if limits is None and not is_check else ()
            self._sites[site] = None if is_check else (location, frozenset({1, *guesses}))
        if known := self._sites[site]:
            self._count[site] += 1
            condition = Condition(kind, known[0], quantity, frozenset(limits or known[1]), operands)
            self.conditions[site, self._count[site]] = condition


def _scalars(args: Any) -> list[float] | None:
    with untraced():
        if all(isinstance(a, int | float) or (torch.is_tensor(a) and a.numel() == 1) for a in args):
            return [float(argument) for argument in args]
    return None


def turning_points(first: Condition, second: Condition, at: int, then: int) -> Iterator[set[int]]:
    """For each limit, sizes on both sides of it, given the condition at two sizes of one axis."""
    slope = (second.quantity - first.quantity) / (then - at)
    if not slope or not math.isfinite(slope):
        return
    for limit in first.limits & second.limits:
        is_periodic = first.kind == "modulus" and limit
        target = math.ceil(first.quantity / limit) * limit if is_periodic else limit
        turn = at + (target - first.quantity) / slope
        turn = _power_law_turn(first, second, at, then) or turn
        # A quantity that moves in steps, like a feature map's height, turns only near there.
        margin = 1 if abs(slope) >= 1 else math.ceil(1 / abs(slope) + abs(turn - at) / 4)
        sizes = {math.floor(turn), math.ceil(turn), round(turn) - margin, round(turn) + margin}
        if first.kind == "number":  # what Python makes of it may start to differ only gradually
            sizes.add(round(2 * turn))
        yield {size for size in sizes if size > 0}


def _power_law_turn(first: Condition, second: Condition, at: int, then: int) -> float | None:
    """Where a quantity that grows faster than its axis, as attention does, meets a constant."""
    for moving, fixed in ((0, 1), (1, 0)) if first.operands and second.operands else ():
        start, end, limit = first.operands[moving], second.operands[moving], first.operands[fixed]
        if limit == second.operands[fixed] and min(start, end, limit) > 0:
            power = math.log(end / start) / math.log(then / at)
            if power > 1.9:
                return at * (limit / start) ** (1 / power)
    return None

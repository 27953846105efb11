"""Notes the conditions that a model puts on sizes, and works out where each one flips."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from onnxport._torch.dispatch import leaves_of
from onnxport._torch.tracer import untraced
from onnxport.building.model.location import (
    Location,
    call_site,
    is_inside_torch_layer,
    locate,
    model_frames,
)
from onnxport.exporting.rewrites.calls import COMPARISONS
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin
from onnxport.probing.trace_analysis.source import nearby_constants, only_reports

SPLITS = {"unbind", "split", "chunk"}
"""Calls whose number of pieces goes to Python, as the length of a tuple."""
_CONVERSIONS = {"__index__", "__int__", "__float__", "item", "tolist", "__array__"}
_REMAINDER = "remainder of a size"
_MAX_NUMBERS_PER_CALL = 8
_OTHER_POWERS = (-2, -1, -0.5, 0.5)
"""These count only if they fit closely, since a size plus an offset looks like a power too."""

Kind = Literal["comparison", "remainder", "number"]


@dataclass(frozen=True)
class Condition:
    """A quantity computed from sizes, and the values at which the model may act differently.

    - A "comparison" of `a` with `b` has the quantity `a - b`, and the limit 0.
    - A "remainder" `a % b` has the quantity `a`, and the limit `b`, whose multiples all count.
    - A "number" went to Python, out of sight. Its limits are the constants in the code around it.
    """

    kind: Kind
    location: Location
    quantity: float
    limits: frozenset[float]
    operands: tuple[float, ...] = ()
    is_nearly_whole: bool = False
    """The number was a float so near to a whole one that its last digit decides how it rounds."""

    @property
    def is_comparison(self) -> bool:
        return self.kind == "comparison"


class ConditionLog:
    """Collects the conditions of one run. The same condition has the same key in every run."""

    def __init__(self, flow: Dataflow, module_names: dict[int, str]) -> None:
        self.conditions: dict[Hashable, Condition] = {}
        self.branches: set[Hashable] = set()
        """Inside a trace, the calls that hand a size, or a condition on sizes, to Python."""
        self._flow, self._module_names = flow, module_names
        self._sites: dict[Hashable, tuple[Location, frozenset[float]] | None] = {}
        self._visits = Counter[Hashable]()
        self._is_paused = False

    def close(self) -> None:
        """A tracked size may live on in one of the model's caches, and must then report nothing."""
        self._is_paused = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the inside of a torch function, whose own checks on sizes are not the model's."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def note_call(self, name: str, args: Any, origin: Origin, result: Any) -> None:
        """Inside a trace: a torch call on tensors that hold sizes."""
        if origin.from_values or (numbers := _scalars(args)) is None:
            return
        if (
            name in ("__bool__", "item")
            and not self._is_paused
            and self._site("comparison", {0})[1]
        ):
            self.branches.add((name, call_site()))
        if name in ("remainder", "__mod__", "fmod") and len(numbers) == 2:
            self._flow.add(result, Origin(marks=frozenset([_REMAINDER])))
            self.note_remainder(*numbers)
        elif name in _CONVERSIONS:
            with untraced():
                is_float = args[0].is_floating_point()
            if is_float and math.isclose(numbers[0], round(numbers[0], 0), rel_tol=1e-6):
                self._note("number", numbers[0], None, is_nearly_whole=True)
            else:
                self.note_plain_numbers(numbers[0] if name == "__array__" else result)
        elif _REMAINDER in origin.marks:
            # A remainder rises and falls with the size, so a linear fit says nothing.
            return
        elif name in COMPARISONS and len(numbers) == 2:
            self.note_comparison(*numbers)
        elif name == "__bool__" and args[0].dtype != torch.bool:
            self._note("comparison", numbers[0], {0})

    def note_split(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        position = 1 if name == "unbind" else 2
        dim = args[position] if len(args) > position else kwargs.get("dim", 0)
        with untraced():
            length = args[0].shape[dim]
        if name == "unbind":
            self.note_plain_numbers(length)
        elif len(args) > 1 and isinstance(args[1], int):
            self._note("comparison", length, {operator.index(args[1])})

    def note_comparison(self, left: float, right: float) -> None:
        self._note("comparison", left - right, {0}, (left, right))

    def note_remainder(self, size: float, modulus: float) -> None:
        self._note("remainder", size, {modulus})

    def note_plain_numbers(self, value: Any) -> None:
        for number in leaves_of(value)[:_MAX_NUMBERS_PER_CALL]:
            if isinstance(number, int | float):
                self._note("number", number, None)

    def _note(
        self,
        kind: Kind,
        quantity: float,
        limits: set[float] | None,
        operands: tuple[float, ...] = (),
        is_nearly_whole: bool = False,
    ) -> None:
        """Without `limits`, they are guessed."""
        if self._is_paused:
            return
        site, known = self._site(kind, limits)
        if known is not None:
            location, guessed = known
            self._visits[site] += 1
            self.conditions[site, self._visits[site]] = Condition(
                kind, location, quantity, frozenset(limits or guessed), operands, is_nearly_whole
            )

    def _site(
        self, kind: Kind, limits: set[float] | None
    ) -> tuple[Hashable, tuple[Location, frozenset[float]] | None]:
        """The running call, with its place and guessed limits unless it is a mere check."""
        site = kind, call_site()
        if site not in self._sites:
            location = locate(model_frames(), self._module_names)
            # torch's own layers, like asserts, only check sizes and never branch on them.
            if is_inside_torch_layer() or only_reports(location):
                self._sites[site] = None
            else:
                guesses = nearby_constants(model_frames()[:2]) if limits is None else ()
                self._sites[site] = location, frozenset({1, *guesses})
        return site, self._sites[site]


def _scalars(args: Any) -> list[float] | None:
    with untraced():
        if all(isinstance(a, int | float) or (torch.is_tensor(a) and a.numel() == 1) for a in args):
            return [float(argument) for argument in args]
    return None


def sizes_around_thresholds(
    first: Condition, second: Condition, first_size: int, second_size: int
) -> Iterator[frozenset[int]]:
    """For each limit, the sizes on both sides of where the quantity reaches it.

    `first` and `second` are the same condition, seen at two sizes of one axis.
    """
    slope = (second.quantity - first.quantity) / (second_size - first_size)
    if not slope or not math.isfinite(slope):
        return
    for limit in first.limits & second.limits:
        if first.kind == "remainder" and limit:
            limit = math.ceil(first.quantity / limit) * limit
        linear = first_size + (limit - first.quantity) / slope
        threshold = _power_law_threshold(first, second, first_size, second_size) or linear
        # A quantity that moves in steps, like the height of a feature map, flips only near there.
        # The margin covers one step, and grows with the distance that is extrapolated.
        distance = abs(threshold - first_size)
        margin = 1 if abs(slope) >= 1 else math.ceil(1 / abs(slope) + distance / 4)
        sizes = {math.floor(threshold), math.ceil(threshold)}
        sizes |= {round(threshold) - margin, round(threshold) + margin}
        if first.kind == "number":
            # What Python computes from the number may start to differ only gradually.
            sizes.add(round(2 * threshold))
        yield frozenset(size for size in sizes if size > 0)


def _power_law_threshold(
    first: Condition, second: Condition, first_size: int, second_size: int
) -> float | None:
    """Where an operand that is a power of the axis, such as `1333 / size`, meets a constant one."""
    if not first.operands or not second.operands:
        return None
    for moving, fixed in ((0, 1), (1, 0)):
        start, end, limit = first.operands[moving], second.operands[moving], first.operands[fixed]
        if limit == second.operands[fixed] and min(start, end, limit) > 0:
            power = math.log(end / start) / math.log(second_size / first_size)
            if power > 1.9 or any(math.isclose(power, p, rel_tol=0.01) for p in _OTHER_POWERS):
                return first_size * (limit / start) ** (1 / power)
    return None

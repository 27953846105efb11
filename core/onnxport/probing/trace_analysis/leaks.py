"""Tells the escapes that change the result from those that only check, log or go nowhere.

The model is run again with the escaped value overridden. If the same operators still make the
outputs from the same sources, or the model raises on purpose, the value does not matter. Comparing
the computation, not its result, also finds a branch that makes no difference on this input.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from onnxport.probing.trace_analysis.biased_numbers import biased
from onnxport.probing.trace_analysis.recorder import Escape, Overrides, Recording

Override = Callable[[Any], Any]

_MAX_RUNS = 300
"""An escape that is not shown to be harmless within this many runs counts as a leak."""
_MAX_CONSTANTS = 12
_MAX_LOOP_PASSES = 3
_MAX_ESCAPES_PAIRED = 6
_MAX_JOINT_OVERRIDES = 8


def find_leaks(
    base: Recording,
    rerun: Callable[[Overrides], Recording],
    is_suspect: Callable[[Escape], bool] = lambda escape: True,
) -> list[Escape]:
    escapes = filter(is_suspect, base.escapes.values())
    return _LeakSearch(base, rerun).leaks([escape for escape in escapes if not escape.only_reports])


class _LeakSearch:
    def __init__(self, base: Recording, rerun: Callable[[Overrides], Recording]) -> None:
        self.base, self.rerun = base, rerun
        self.runs = 0
        self.checks: set[Hashable] = set()
        """The escapes whose override made the model raise on purpose."""

    def leaks(self, suspects: list[Escape]) -> list[Escape]:
        leaks: list[Escape] = []
        for escape in suspects:
            if any(leak.location == escape.location for leak in leaks) or self._matters(escape, {}):
                leaks.append(escape)
        harmless_alone = [
            escape
            for escape in suspects
            if escape not in leaks and escape.value is not None and escape.key not in self.checks
        ]
        return leaks + self._matter_together(harmless_alone)

    def _matters(self, escape: Escape, active: Overrides) -> bool:
        """`active` are the overrides that lead the model to this escape."""
        if escape.value is None:
            # It became a constant tensor. Behind an override there is no base run to consult.
            reaches_output = any(escape.key in output.marks for output in self.base.outputs)
            return reaches_output or not escape.can_override or bool(active)
        if not escape.can_override:
            return True
        overrides = list(_overrides_for(escape))
        if type(escape.value) is int:
            # Fractions and NaN become whole numbers that are tried anyway.
            overrides = list({override(escape.value): override for override in overrides}.values())
        visits = self.base.visits.get(escape.key, 0)
        if isinstance(escape.value, bool) and visits > 1:
            overrides += map(_flip_only_pass, range(min(visits, _MAX_LOOP_PASSES)))
        return any(self._changes_graph({**active, escape.key: override}) for override in overrides)

    def _matter_together(self, escapes: list[Escape]) -> list[Escape]:
        """Values that are read one by one and only count jointly, as in `if dark and flat`."""
        groups = [escapes] if len(escapes) > 1 else []
        if 2 < len(escapes) <= _MAX_ESCAPES_PAIRED:
            groups += map(list, itertools.combinations(escapes, 2))
        for group in groups:
            keys = [escape.key for escape in group]
            combinations = itertools.product(*map(_extremes, group))
            for overrides in itertools.islice(combinations, _MAX_JOINT_OVERRIDES):
                if self._changes_graph(dict(zip(keys, overrides, strict=True))):
                    return group
        return []

    def _changes_graph(self, overrides: Overrides) -> bool:
        self.runs += 1
        if self.runs > _MAX_RUNS:
            return True
        run = self.rerun(overrides)
        new = [
            escape
            for key, escape in run.escapes.items()
            if key not in self.base.escapes and key not in overrides
        ]
        if run.raised_on_purpose:
            # An assert inside the other branch may have fired only because the data does not fit
            # the override. So it is flipped too, to see what the branch does after it.
            asserts = [escape.key for escape in new if isinstance(escape.value, bool)]
            if asserts and self._changes_graph({**overrides, asserts[-1]: operator.not_}):
                return True
            if len(overrides) == 1:
                self.checks.update(overrides)
            return False
        if run.error or run.digests != self.base.digests:
            return True
        # The override may have opened the way to a further condition, as in `a and b`.
        return any(self._matters(escape, overrides) for escape in new if not escape.only_reports)


def _flip_only_pass(number: int) -> Override:
    """Flips a condition in one pass of a loop, since flipping it in all of them may cancel out."""
    passes = itertools.count()
    return lambda value: value != (next(passes) == number)


def _overrides_for(escape: Escape) -> Iterator[Override]:
    """Mild ones first, so that a value which is plainly used as a size is never made huge."""
    if isinstance(escape.value, bool):
        yield operator.not_
        return
    yield partial(_changed, lambda numbers: numbers + 1)
    if isinstance(escape.value, list):
        yield from (partial(biased, answer) for answer in (True, False))
    # Then each constant that the code may compare the value with, and a point between each two.
    constants = sorted(escape.nearby_constants, key=abs)[-_MAX_CONSTANTS:]
    edges = sorted({0.0, *constants, *(-constant for constant in constants[-2:])})
    between = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
    yield from map(_filled_with, (*edges, *between, math.nan))
    yield partial(_changed, lambda numbers: numbers * 1e6)
    yield from _extremes(escape)
    if np.asarray(escape.value).dtype.kind == "f":
        yield from map(_filled_with, (math.inf, -math.inf))


def _extremes(escape: Escape) -> list[Override]:
    if isinstance(escape.value, bool):
        return [operator.not_]
    far = 1e6 + 2 * max(map(abs, escape.nearby_constants), default=0)
    return [_filled_with(far), _filled_with(-far)]


def _filled_with(number: float) -> Override:
    return partial(_changed, lambda numbers: np.full_like(numbers, number))


def _changed(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to a number, a list, an array or formatted text, and keep its type."""
    with np.errstate(all="ignore"):
        if isinstance(value, str):
            return f"{change(np.float64(1)):.0f}"
        original = np.asarray(value)
        changed = change(original.real.astype(np.float64))
        if original.dtype.kind in "iu":
            changed = np.nan_to_num(changed)
        changed = np.array(changed, original.dtype)
    # The true array shares its tensor's memory. Made read-only, a write through it raises.
    changed.flags.writeable = False
    return changed if isinstance(value, np.ndarray) else changed.tolist()

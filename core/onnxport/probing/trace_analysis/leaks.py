"""Tells the escapes that change the result from those that only check, log or go nowhere.

The model is run again with the escaped value forged. If the same operators still make the
outputs from the same sources, or the model raises on purpose, the value does not matter. Comparing
the computation, not its result, also finds a branch that makes no difference on this input.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from onnxport.probing.trace_analysis.recorder import Escape, Forgeries, Run

_MAX_RUNS = 300
"""An escape that is not cleared by then counts as a leak."""
_MAX_THRESHOLDS = 12


def find_leaks(base: Run, rerun: Callable[[Forgeries], Run]) -> list[Escape]:
    return _Judge(base, rerun).leaks()


class _Judge:
    def __init__(self, base: Run, rerun: Callable[[Forgeries], Run]) -> None:
        self.base, self.rerun = base, rerun
        self.runs = 0
        self.raising: set[Hashable] = set()

    def leaks(self) -> list[Escape]:
        suspects = [e for e in self.base.escapes.values() if not e.only_reports]
        leaks: list[Escape] = []
        for escape in suspects:
            if any(leak.location == escape.location for leak in leaks) or self._matters(escape, {}):
                leaks.append(escape)
        cleared = [
            escape
            for escape in suspects
            if escape not in leaks and escape.value is not None and escape.key not in self.raising
        ]
        return leaks + self._matter_together(cleared)

    def _matters(self, escape: Escape, forced: Forgeries) -> bool:
        if escape.value is None:
            reaches_output = any(escape.key in output.marks for output in self.base.outputs)
            return reaches_output or not escape.can_forge or bool(forced)
        if not escape.can_forge:
            return True
        forges = list(_forgeries(escape))
        if isinstance(escape.value, bool) and (count := self.base.counts[escape.key]) > 1:
            forges += map(_only_at, range(min(count, 3)))
        return any(self._changes({**forced, escape.key: forge}) for forge in forges)

    def _matter_together(self, cleared: list[Escape]) -> list[Escape]:
        """Values that were read one by one and only count jointly, as in `if dark and flat`."""
        groups = [cleared] if len(cleared) > 1 else []
        if 2 < len(cleared) <= 6:
            groups += map(list, itertools.combinations(cleared, 2))
        for group in groups:
            choices = [_extremes(escape) for escape in group]
            for forges in itertools.islice(itertools.product(*choices), 8):
                if self._changes({e.key: forge for e, forge in zip(group, forges, strict=True)}):
                    return group
        return []

    def _changes(self, forced: Forgeries) -> bool:
        self.runs += 1
        if self.runs > _MAX_RUNS:
            return True
        run = self.rerun(forced)
        if run.raised_on_purpose:
            # A check inside the forged branch may have fired only because the data is not forged.
            checks = [
                key for key in self._new(run, forced) if isinstance(run.escapes[key].value, bool)
            ]
            if checks and self._changes({**forced, checks[-1]: operator.not_}):
                return True
            if len(forced) == 1:
                self.raising.update(forced)
            return False
        if run.error or run.digests != self.base.digests:
            return True
        # The forged value may have opened the way to a further condition.
        further = (run.escapes[key] for key in self._new(run, forced))
        return any(self._matters(escape, forced) for escape in further if not escape.only_reports)

    def _new(self, run: Run, forced: Forgeries) -> list[Hashable]:
        return [key for key in run.escapes if key not in self.base.escapes and key not in forced]


def _only_at(turn: int) -> Callable[[Any], Any]:
    """Flips one pass of a loop, where flipping all of them could cancel out."""
    turns = itertools.count()
    return lambda value: value != (next(turns) == turn)


def _forgeries(escape: Escape) -> Iterator[Callable[[Any], Any]]:
    """Mild ones first, so that a value which is plainly used is not made huge."""
    if isinstance(escape.value, bool):
        yield operator.not_
        return
    yield _mapping(lambda numbers: numbers + 1)
    limits = sorted(escape.thresholds, key=abs)[-_MAX_THRESHOLDS:]
    edges = sorted({0.0, *limits, *(-limit for limit in limits[-2:])})
    between = [(low + high) / 2 for low, high in itertools.pairwise(edges)]
    for number in (*edges, *between, math.nan):
        yield _mapping(lambda numbers, number=number: np.full_like(numbers, number))  # type: ignore[misc]
    yield _mapping(lambda numbers: numbers * 1e6)
    yield from _extremes(escape)
    if np.asarray(escape.value).dtype.kind == "f":
        yield _mapping(lambda numbers: np.full_like(numbers, math.inf))
        yield _mapping(lambda numbers: np.full_like(numbers, -math.inf))


def _extremes(escape: Escape) -> list[Callable[[Any], Any]]:
    if isinstance(escape.value, bool):
        return [operator.not_]
    far = 1e6 + 2 * max(map(abs, escape.thresholds), default=0)
    return [_mapping(lambda n: np.full_like(n, far)), _mapping(lambda n: np.full_like(n, -far))]


def _mapping(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Apply `change` to a number, a list or an array, and keep its type."""

    def forge(value: Any) -> Any:
        with np.errstate(all="ignore"):
            if isinstance(value, str):
                return f"{change(np.float64(1)):.0f}"
            original = np.asarray(value)
            forged = change(original.real.astype(np.float64))
            if original.dtype.kind in "iu":
                forged = np.nan_to_num(forged)
            forged = np.array(forged, original.dtype)
        # An array shares its tensor's memory. Read-only, a write through it shows as an error.
        forged.flags.writeable = False
        return forged if isinstance(value, np.ndarray) else forged.tolist()

    return forge

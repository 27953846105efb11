"""Tells the escapes that change the result from those that only check, log or go nowhere.

A number matters if dataflow leads from it to an output, or if it goes where nothing can follow it.
For a truth value, the model is run again with the other one. If the same operators still make the
outputs from the same sources, or the model raises on purpose, it does not matter. Comparing the
computation, not its result, also finds a branch that makes no difference on this input.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from onnxport.probing.assumptions.recording import COMPARISON, Escape, Overrides, Recording

Rerun = Callable[[Overrides], Recording]

_MAX_RUNS = 300
"""A truth value that is not shown to be harmless within this many runs counts as a leak."""
_MAX_LOOP_PASSES = 3
_MAX_ESCAPES_PAIRED = 6


def find_leaks(
    base: Recording, rerun: Rerun, is_suspect: Callable[[Escape], bool] = lambda escape: True
) -> list[Escape]:
    """Return the values that matter, each at the place where it leaves its tensor."""
    numbers = list(filter(is_suspect, mattering_numbers(base)))
    return with_sources(base, [*mattering_decisions(base, rerun, is_suspect), *numbers])


def mattering_numbers(run: Recording) -> list[Escape]:
    reached = frozenset[Hashable]().union(*(output.marks for output in run.outputs))
    return [
        replace(escape, assumption=run.lost.get(key))
        for key, escape in run.escapes.items()
        if key in run.lost or key in reached
    ]


def mattering_decisions(
    base: Recording, rerun: Rerun, is_suspect: Callable[[Escape], bool]
) -> list[Escape]:
    suspects = [escape for escape in _decisions(base.escapes.values()) if is_suspect(escape)]
    return _Search(base, rerun).mattering(suspects)


def with_sources(run: Recording, escapes: Iterable[Escape]) -> list[Escape]:
    """Add the escapes that these were computed from, which take the place of comparisons."""
    found: dict[Hashable, Escape] = {}
    for escape in escapes:
        for key in escape.sources:
            found.setdefault(key, replace(run.escapes[key], assumption=escape.assumption))
        if escape.call != COMPARISON:
            found.setdefault(escape.key, escape)
    return [found[key] for key in run.escapes if key in found]


def changes_outputs(base: Recording, rerun: Rerun, key: Hashable) -> bool:
    """Return whether the outputs are made otherwise if one comparison comes out the other way."""
    return _Search(base, rerun).changes_graph({key: operator.not_})


def _decisions(escapes: Iterable[Escape]) -> list[Escape]:
    return [escape for escape in escapes if escape.is_truth and not escape.only_reports]


class _Search:
    def __init__(self, base: Recording, rerun: Rerun) -> None:
        self.base, self.rerun = base, rerun
        self.runs = 0
        self.visits = Counter({key: len(seen) for key, seen in base.outcomes.items()})
        """The most times that any run has come to each truth value."""
        self.checks: set[Hashable] = set()
        """The escapes whose override made the model raise on purpose."""

    def mattering(self, suspects: list[Escape]) -> list[Escape]:
        found: list[Escape] = []
        for escape in suspects:
            if any(leak.location == escape.location for leak in found) or self._matters(escape, {}):
                found.append(escape)
        harmless_alone = [e for e in suspects if e not in found and e.key not in self.checks]
        return found + self._matter_together(harmless_alone)

    def _matters(self, escape: Escape, active: Overrides) -> bool:
        """`active` are the overrides that lead the model to this escape."""
        if self.changes_graph({**active, escape.key: operator.not_}):
            return True
        # In a loop the flips may cancel out, or end it before the pass that counts.
        visits = self.visits[escape.key]
        flips = [_always(True), _always(False), *map(_flip_only_pass, range(_MAX_LOOP_PASSES))]
        tried = flips[: 2 + visits] if visits > 1 else []
        return any(self.changes_graph({**active, escape.key: flip}) for flip in tried)

    def _matter_together(self, escapes: list[Escape]) -> list[Escape]:
        """Find values that are read one by one and only count jointly, as in `if dark and flat`."""
        groups = [escapes] if len(escapes) > 1 else []
        if 2 < len(escapes) <= _MAX_ESCAPES_PAIRED:
            groups += map(list, itertools.combinations(escapes, 2))
        for group in groups:
            if self.changes_graph({escape.key: operator.not_ for escape in group}):
                return group
        return []

    def changes_graph(self, overrides: Overrides) -> bool:
        self.runs += 1
        if self.runs > _MAX_RUNS:
            return True
        base, run = self.base, self.rerun(overrides)
        self.visits |= Counter({key: len(seen) for key, seen in run.outcomes.items()})
        new = [
            e for key, e in run.escapes.items() if key not in base.escapes and key not in overrides
        ]
        if run.raised_on_purpose:
            # An assert inside the other branch may have fired only because the data does not fit
            # the override. So it is flipped too, to see what the branch does after it.
            asserts = [escape.key for escape in new if escape.is_truth]
            if asserts and self.changes_graph({**overrides, asserts[-1]: operator.not_}):
                return True
            if len(overrides) == 1:
                self.checks.update(overrides)
            return False
        if run.error or run.digests != base.digests or run.lost.keys() - base.lost.keys():
            return True
        # The override may have opened the way to a further condition, as in `a and b`.
        return any(self._matters(escape, overrides) for escape in _decisions(new))


def _always(outcome: bool) -> Callable[[bool], bool]:
    return lambda value: outcome


def _flip_only_pass(number: int) -> Callable[[bool], bool]:
    passes = itertools.count()
    return lambda value: value != (next(passes) == number)

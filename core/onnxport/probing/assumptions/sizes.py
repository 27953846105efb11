"""Follows each condition that a model puts on sizes over their whole range, and probes each side.

A recording has each condition as a formula of the sizes that the model read. A few recordings at
other sizes show how those follow the axes, and then the formula tells where the condition turns.
The model is recorded there too, which confirms the turn and shows the conditions behind it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnxport.building.inputs.plan import MAX_ELEMENTS, nearest_allowed
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.model.statements import ends_a_loop, statements_around
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.assumptions import turns
from onnxport.probing.assumptions.formulas import (
    Formula,
    SizeEstimates,
    axes_of,
    parts_of,
    reads_of,
)
from onnxport.probing.assumptions.leaks import changes_outputs
from onnxport.probing.assumptions.recorder import Call, overridden
from onnxport.probing.assumptions.recording import Condition, Kind, Recording
from onnxport.probing.assumptions.turns import Turn, outcome_at
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import OutsideTurn, Probe, Prober
from onnxport.spec import Axis, Sizes

LARGEST_INPUT = MAX_ELEMENTS / 8
"""A threshold beyond so many values guards against overflow, and no real input reaches it."""
_FROZEN = (Kind.COUNTED, Kind.TAKEN, Kind.SPELLED)
_SHAPING = (Kind.STEP, Kind.PASSED)
"""These decide later sizes, so they are searched first."""
_MOST_ORIGINS = 24
"""So many runs that reach new conditions are searched from."""
_TURNS_AT_EACH_END = 3
"""Of the tests that end one loop, so many of the first and of the last are searched."""
_WELL_PAST = 1.25
_MOST_TURNS_PASSED = 64
_MOST_CORRECTIONS = 4
_MOST_COMBINATIONS = 32
_FAR = (64, 16, 4)
"""A size that moves in steps may not move at twice the example, so a cheap model goes this far."""


class UncheckedGuard(VerificationError):
    """The model is known to act differently at a size that is too large to try."""


@dataclass(frozen=True)
class BrokenAssumption:
    """A condition that a trace holds fixed, and that comes out otherwise within the range."""

    condition: Condition
    turn: Turn


@dataclass(frozen=True, eq=False)
class _Run:
    call: Call
    sizes: Sizes
    recording: Recording


class SizeSearch:
    def __init__(self, prober: Prober) -> None:
        self._prober, self._plan = prober, prober.model.plan
        self.counted: set[tuple[str, int]] = set()
        """The lines whose count of turns changes with the sizes, whether or not that matters."""
        self._loops: set[tuple[str, int]] = set()
        """Those at which a comparison of a size ends a loop."""
        self._searched: set[Hashable] = set()
        self._formulas: set[Hashable] = set()
        """These two last from one search to the next. Many conditions have the same formula."""

    def run(
        self, call: Call, sizes: Sizes, recording: Recording, record: Callable[[Call], Recording]
    ) -> list[BrokenAssumption]:
        """Search from a `recording` of the model, past the conditions of earlier searches."""
        self._record, self._runs, self._estimates = record, list[_Run](), SizeEstimates()
        self._broken: list[BrokenAssumption] = []
        self._origins_of = Counter[Hashable]()
        self._turning_sizes: dict[str, set[int]] = {}
        self._add(_Run(call, sizes, recording))
        self._search_runs()
        self._probe_combinations(sizes)
        self._search_runs()
        return [*self._broken, *self._selective_branches()]

    def _add(self, run: _Run) -> None:
        self._runs.append(run)
        self._estimates.add(run.sizes, run.recording.sizes_read)

    def _search_runs(self) -> None:
        origins = 0
        # A search adds further runs, which this loop then reaches too.
        for run in self._runs:
            conditions = run.recording.conditions.items()
            new = {k: c for k, c in conditions if (k, reads_of(c.formula)) not in self._searched}
            new = self._without_further_turns(new)
            if not new:
                continue
            self._searched.update((key, reads_of(c.formula)) for key, c in new.items())
            if (origins := origins + 1) > _MOST_ORIGINS:
                self._prober.caveats.append(
                    "The model has so many conditions on sizes that not all were followed."
                )
                return
            self._record_neighbours(run)
            for key, condition in sorted(new.items(), key=lambda c: c[1].kind not in _SHAPING):
                self._search(key, condition, run)

    def _without_further_turns(self, new: dict[Hashable, Condition]) -> dict[Hashable, Condition]:
        """Leave out what a loop over a size repeats. Each longer run would bring more of that."""
        keys = defaultdict[Hashable, list[Hashable]](list)
        for key, condition in new.items():
            keys[condition.kind, condition.site[1]].append(key)  # type: ignore[index]
        kept = set[Hashable]()
        for place, own in keys.items():
            condition, frames = new[own[0]], place[1]  # type: ignore[index]
            location = condition.assumption.location
            self._origins_of[place] += 1
            if is_end := ends_a_loop(location):
                self._loops.add((location.file, location.line))
                own = [*own[:_TURNS_AT_EACH_END], *own[-_TURNS_AT_EACH_END:]]
            most = 2 if condition.kind is Kind.COMPARED and not is_end else 1
            around = (statements_around(file, span[0]) for file, span in frames)
            loops = self._loops | self.counted
            if self._origins_of[place] <= most or not loops or all(map(loops.isdisjoint, around)):
                kept.update(own)
        return {key: condition for key, condition in new.items() if key in kept}

    def _record_at(self, probe: Probe | None, origin: _Run) -> _Run | None:
        if probe is None:
            return None
        if known := next((run for run in self._runs if run.sizes == probe.sizes), None):
            return known
        call = replace(origin.call, feed=probe.feed)
        if (recording := self._record(call)).error:
            return None
        self._add(_Run(call, probe.sizes, recording))
        return self._runs[-1]

    def _record_neighbours(self, origin: _Run) -> None:
        prober, start, is_first = self._prober, origin.sizes, origin is self._runs[0]
        for name, size in start.items():
            is_cheap = is_first or prober.affords(start | {name: 2 * size}, Priority.INSPECTED)
            other = (
                prober.double_or_half(name, start)
                if is_cheap
                else prober.nearest(name, size / 2, start)
            )
            if (run := self._record_at(other, origin)) and start == prober.base:
                prober.measure_growth(
                    name, run.sizes[name], run.recording.cost / origin.recording.cost
                )
            if not is_first:
                continue
            self._record_at(prober.at(start | {name: prober.sizes_tried(name)[0]}), origin)
            far = (start | {name: nearest_allowed(prober.axes[name], size * n)} for n in _FAR)
            if cheap := next((s for s in far if prober.affords(s, Priority.SWEEP)), None):
                self._record_at(prober.at(cheap), origin)

    def _search(self, key: Hashable, condition: Condition, origin: _Run) -> None:
        """Meet the other outcome of one condition, in each direction in which there is one."""
        formula = self._estimates.in_axes(condition.formula)
        lines = self._prober.size_lines
        for name in axes_of(formula) if condition.kind is not Kind.STEP else ():
            lines[name].setdefault(condition.assumption.location, set())
        # A count or a plain number is judged at each of its lines, since each may be accepted.
        place = condition.assumption.location if condition.kind in _FROZEN else None
        if not axes_of(formula) or (condition.kind, formula, place) in self._formulas:
            return
        self._formulas.add((condition.kind, formula, place))
        has_turns = self._follow(turns.turns_from, key, condition, origin)
        is_met = any(_has_turned(run, key, condition) for run in self._runs)
        # Moving one axis alone may undo an earlier condition, and so never reach this one.
        is_left_behind = any(key not in run.recording.conditions for run in self._runs)
        if has_turns and is_left_behind and not is_met:
            self._follow(partial(self._reachable_turns, key, origin), key, condition, origin)
            is_met = any(_has_turned(run, key, condition) for run in self._runs)
        if not is_met and (is_left_behind if has_turns else len(axes_of(formula)) > 1):
            has_turns |= self._follow(turns.joint_turns, key, condition, origin)
        formula = self._estimates.in_axes(condition.formula)
        self._formulas.add((condition.kind, formula, place))
        if not has_turns and condition.kind is not Kind.STEP:
            self._note_turns_outside(condition, formula, origin)

    def _reachable_turns(
        self, key: Hashable, origin: _Run, formula: Any, start: Sizes, prober: Prober
    ) -> Iterator[Iterator[Turn]]:
        """Yield the turns at which the earlier comparisons still lead to a condition."""
        conditions = origin.recording.conditions
        earlier = (conditions[k] for k in itertools.takewhile(lambda k: k != key, conditions))
        wanted = {
            self._estimates.in_axes(c.formula): c.outcome
            for c in earlier
            if c.kind is Kind.COMPARED
        }
        wanted[formula] = not conditions[key].outcome
        for line in (
            turns.turns_from(formula, start, prober)
            if conditions[key].kind is Kind.COMPARED
            else ()
        ):
            nearest = itertools.islice(line, _MOST_TURNS_PASSED)
            yield (
                t for t in nearest if all(outcome_at(f, t.after) == o for f, o in wanted.items())
            )

    def _follow(
        self, search: turns.Search, key: Hashable, condition: Condition, origin: _Run
    ) -> bool:
        """Meet the first turn on each line of a `search`. Return whether any has one."""

        def lines() -> tuple[Any, list[Iterator[Turn]]]:
            formula = self._estimates.in_axes(condition.formula)
            return formula, list(search(formula, origin.sizes, self._prober))

        has_turns = False
        for index in range(len(lines()[1])):
            # Each recording corrects the estimates, and so may move the turn.
            for _ in range(_MOST_CORRECTIONS):
                formula, current = lines()
                found = list(itertools.islice(current[index], 2)) if index < len(current) else []
                has_turns |= bool(found)
                if not found or self._meet(key, condition, formula, found, origin):
                    break
        return has_turns

    def _meet(
        self, key: Hashable, condition: Condition, formula: Any, found: list[Turn], origin: _Run
    ) -> bool:
        """Probe and record the first turn. Return False if the model shows it to lie elsewhere."""
        prober, kind, turn = self._prober, condition.kind, found[0]
        if kind is not Kind.STEP:
            at_line = prober.size_lines[turn.axis].setdefault(condition.assumption.location, set())
            at_line.update(sizes[turn.axis] for sizes in (turn.before, turn.after))
        beyond = [probe for probe in prober.usual if _differs(formula, probe.sizes, condition)]
        met = next((run for run in self._runs if _has_turned(run, key, condition)), None)
        if kind in _SHAPING and met:
            return True
        is_required = not met and not beyond and _is_frozen_or_branch(condition, formula)
        priority = Priority.REQUIRED if is_required or kind is Kind.STEP else Priority.LIKELY
        if is_required and not prober.affords(turn.after, priority):
            self._too_large(condition, turn, origin)
            return True
        probe = None
        if kind is Kind.COMPARED or not beyond:
            probe = self._probe_around(found, formula, condition, priority)
        if not met:
            known = len(self._runs)
            cheapest = min(beyond, key=lambda other: prober.estimate(other.sizes), default=None)
            met = self._record_at(probe or cheapest, origin)
            if met and key in met.recording.conditions and not _has_turned(met, key, condition):
                return len(self._runs) == known
        if met and kind is Kind.COUNTED:
            self.counted.add(
                (condition.assumption.location.file, condition.assumption.location.line)
            )
        if met and _is_broken(key, condition, met, origin):
            self._broken.append(BrokenAssumption(condition, turn))
        return True

    def _probe_around(
        self, found: list[Turn], formula: Any, condition: Condition, priority: Priority
    ) -> Probe | None:
        """Return a probe past the first turn. A branch also gets one before it, and at the next."""
        prober, turn = self._prober, found[0]
        probe = self._probe_past(turn, formula, condition, priority)
        if probe and condition.kind in (Kind.COMPARED, Kind.STEP):
            self._probe_well_past(turn)
        if condition.kind is Kind.COMPARED:
            self._turning_sizes.setdefault(turn.axis, set()).add(turn.after[turn.axis])
            for sizes, worth in ((turn.before, priority), (found[-1].after, Priority.LIKELY)):
                if prober.affords(sizes, worth):
                    prober.at(sizes)
        return probe

    def _probe_past(
        self, turn: Turn, formula: Any, condition: Condition, priority: Priority
    ) -> Probe | None:
        """Probe just past a turn, or further on if a last piece is too short for the model."""
        prober, name = self._prober, turn.axis
        if not prober.affords(turn.after, priority):
            return None
        if probe := prober.at(turn.after):
            return probe
        if prober.lacks_memory_for(turn.after):
            return None
        size = turn.after[name]
        factors = (1.5, 2) if size > turn.before[name] else ()
        for target in (size, *(size * factor for factor in factors)):
            if prober.affords(turn.after | {name: int(target)}, priority):
                probe = prober.nearest(name, target, turn.after | {name: turn.before[name]})
                if probe and _differs(formula, probe.sizes, condition):
                    return probe
        return None

    def _probe_well_past(self, turn: Turn) -> None:
        """Probe further on, since one sample among a million may move no output visibly."""
        prober, name = self._prober, turn.axis
        size = nearest_allowed(prober.axes[name], _WELL_PAST * turn.after[name])
        is_upwards = turn.before[name] < turn.after[name] and prober.sizes_tried(name)[-1] < size
        if is_upwards and prober.affords(turn.after | {name: size}, Priority.BOUND):
            prober.nearest(name, size, turn.after)

    def _matters(self, condition: Condition, origin: _Run) -> bool:
        if condition.kind is not Kind.COMPARED:
            return True
        return changes_outputs(
            origin.recording, lambda o: self._record(overridden(origin.call, o)), condition.site
        )

    def _too_large(self, condition: Condition, turn: Turn, origin: _Run) -> None:
        prober, name, location = self._prober, turn.axis, condition.assumption.location
        last = turn.before[name]
        if not self._matters(condition, origin):
            return
        if self._plan.elements(turn.after) <= LARGEST_INPUT:
            raise UncheckedGuard(
                f"The model acts differently past {name}={last}, which is too large to try:\n"
                f"{location}",
                suggestions=[limit_to(prober.axes[name], last)],
            )
        prober.end_axis_at(name, last)
        prober.caveats.append(
            f"{location.short} acts differently past {name}={last}, too large to try. "
            "The recorded range ends there."
        )

    def _note_turns_outside(self, condition: Condition, formula: Any, origin: _Run) -> None:
        """Note where a condition that holds over the whole range stops holding outside of it."""
        for name in axes_of(formula):
            axis = self._prober.axes[name]
            for other, way in _ways_out_of(axis):
                turn = next(turns.along(formula, origin.sizes, other, way, self._plan), None)
                if turn is None or self._plan.elements(turn.after) > LARGEST_INPUT:
                    continue
                is_cheap = self._prober.affords(turn.after, Priority.BOUND)
                if is_cheap or (
                    _is_frozen_or_branch(condition, formula) and self._matters(condition, origin)
                ):
                    self._prober.outside.append(OutsideTurn(name, turn.after, is_cheap))

    def _probe_combinations(self, start: Sizes) -> None:
        """Probe several axes past their turns at once, for conditions that only count jointly."""
        choices = {name: sorted(sizes, reverse=True) for name, sizes in self._turning_sizes.items()}
        allowance, recorded = Allowance(Priority.LIKELY), 0
        combinations = itertools.product(*choices.values()) if len(choices) > 1 else iter(())
        for combination in itertools.islice(combinations, _MOST_COMBINATIONS):
            sizes = start | dict(zip(choices, combination, strict=True))
            # The cost is taken as linear, since the usual cautious estimate would rule out most.
            growth = math.prod(max(sizes[name] / self._prober.base[name], 1) for name in sizes)
            if allowance.pays(self._prober.cost * growth):
                probe = self._prober.at(sizes)
                if probe and not recorded:
                    recorded += bool(self._record_at(probe, self._runs[0]))

    def _selective_branches(self) -> Iterator[BrokenAssumption]:
        """Yield a branch on one side of which values are clamped or compared, and not on the other.

        Noise may pass through those unchanged, so a probe there cannot vouch for a single trace.
        """
        first = self._runs[0]
        compared = [
            (k, c) for k, c in first.recording.conditions.items() if c.kind is Kind.COMPARED
        ]
        for run in self._runs:
            if run.recording.selective_calls != first.recording.selective_calls:
                turned = (c for key, c in compared if _has_turned(run, key, c))
                if branch := next((c for c in turned if self._matters(c, first)), None):
                    yield BrokenAssumption(branch, Turn(first.sizes, run.sizes))
                    return


def _ways_out_of(axis: Axis) -> Iterator[tuple[Axis, int]]:
    """Yield the axis without each of its limits, and the direction in which that opens it."""
    if axis.max is not None:
        yield replace(axis, max=None), 1
    if axis.min > axis.multiple:
        yield replace(axis, min=1), -1
    if axis.multiple > 1:
        yield replace(axis, multiple=1), 1


def _differs(formula: Any, sizes: Sizes, condition: Condition) -> bool:
    return bool(outcome_at(formula, sizes) != condition.outcome)


def _has_turned(run: _Run, key: Hashable, condition: Condition) -> bool:
    return bool(run.recording.conditions.get(key, condition).outcome != condition.outcome)


def _is_broken(key: Hashable, condition: Condition, run: _Run, origin: _Run) -> bool:
    if condition.kind not in _FROZEN or not _has_turned(run, key, condition):
        return False
    # A loop that only checks or logs leaves the same operators at any count.
    return condition.kind is not Kind.COUNTED or run.recording.outline != origin.recording.outline


def _is_frozen_or_branch(condition: Condition, formula: Any) -> bool:
    """Return whether a trace is known to keep the outcome. It follows plain arithmetic itself."""
    if condition.kind is not Kind.PASSED:
        return condition.kind is not Kind.STEP
    functions = (part.function for part in parts_of(formula) if isinstance(part, Formula))
    return any(getattr(operator, getattr(f, "__name__", ""), None) is not f for f in functions)


def limit_to(axis: Axis, last: int) -> Suggestion:
    return Suggestion("Limit the axis with", {"dynamic": [format_dynamic(replace(axis, max=last))]})

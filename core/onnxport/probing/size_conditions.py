"""Adds probes on both sides of each condition that the model puts on a size.

The trace analysis records each such condition with the value that it saw, for example that
`height // 4` was 56 when it was compared with 64. It does not know the formula. So the model is
recorded once more with one axis doubled. A linear fit through the two values gives the
threshold: the size of that axis at which the condition flips.

A comparison flips at a known value, so its threshold must be probed or the run fails. For a size
that went to Python as a plain number, the values are guessed from the surrounding code, and those
probes are made only while they are cheap.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from onnxport._support import context
from onnxport._torch.guards import Guard
from onnxport.building.inputs.plan import MAX_ELEMENTS, nearest_allowed
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.model.location import Location
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Probe, Prober, TooLarge, find_boundary
from onnxport.probing.trace_analysis.analysis import Analyser
from onnxport.probing.trace_analysis.conditions import Condition, sizes_around_thresholds
from onnxport.probing.trace_analysis.recorder import Recording
from onnxport.spec import Axis, Feed, Sizes

_LARGEST_INPUT = MAX_ELEMENTS / 8
"""A threshold beyond so many values guards against overflow, and no real input reaches it."""
_MAX_GUESSED_THRESHOLDS = 16
_MAX_NESTING = 2
"""How many levels of conditions inside the branches of other conditions are searched."""
_MAX_BRANCHES_ENTERED = 4
_MAX_COMBINATIONS = 32


class UncheckedGuard(VerificationError):
    """The model is known to act differently at a size that is too large to try."""


def add_sizes_around_conditions(prober: Prober, analyser: Analyser) -> None:
    ConditionSearch(prober, analyser.record_other_size).run(analyser.recording, prober.base)


class ConditionSearch:
    def __init__(self, prober: Prober, record: Callable[[Feed], Recording]) -> None:
        self._prober, self._record = prober, record

    def run(self, recording: Recording, start: Sizes, depth: int = _MAX_NESTING) -> None:
        """Probe around each condition in a `recording` of the model at the sizes `start`."""
        if not recording.conditions:
            return
        probed: dict[str, list[int]] = defaultdict(list)
        for name in start:
            thresholds = self._thresholds(recording, start, name)
            for index, (sizes, condition) in enumerate(thresholds):
                if index >= _MAX_GUESSED_THRESHOLDS and not condition.is_comparison:
                    break
                probes = self._probe_around(name, start, sizes, condition)
                probed[name] += [probe.sizes[name] for probe in probes]
                if probes and condition.is_comparison and depth and index < _MAX_BRANCHES_ENTERED:
                    # The other branch of `>` runs at the furthest probe, and that of `==` at the
                    # middle one.
                    furthest = max(probes, key=lambda probe: abs(probe.sizes[name] - start[name]))
                    for probe in dict.fromkeys([furthest, probes[len(probes) // 2]]):
                        self._search_branch(recording, probe, depth - 1)
        if len(start) > 1:
            self._probe_axes_together(recording, start, probed)

    def _thresholds(
        self, first: Recording, start: Sizes, name: str
    ) -> list[tuple[frozenset[int], Condition]]:
        """Return the sizes around each threshold on one axis, with those of comparisons first."""
        prober = self._prober
        if (other := prober.double_or_half(name, start)) is None:
            return []
        second = self._record(other.feed)
        size, other_size = start[name], other.sizes[name]
        if start == prober.base and not second.error:
            power = math.log(second.cost / first.cost) / math.log(other_size / size)
            prober.growth[name] = max(power, 1)
        thresholds: dict[frozenset[int], Condition] = {}
        for key, condition in first.conditions.items():
            moved = second.conditions.get(key, condition)
            if condition.is_nearly_whole and abs(moved.quantity - condition.quantity) <= 1:
                prober.rounded_axes.add(name)
            if moved.quantity == condition.quantity:
                continue
            at_line = prober.size_lines[name].setdefault(condition.location, set())
            for sizes in sizes_around_thresholds(condition, moved, size, other_size):
                at_line |= sizes
                if condition.is_comparison or sizes not in thresholds:
                    thresholds[sizes] = condition
        return sorted(thresholds.items(), key=lambda item: not item[1].is_comparison)

    def _probe_around(
        self, name: str, start: Sizes, near: frozenset[int], condition: Condition
    ) -> list[Probe]:
        prober, is_required = self._prober, condition.is_comparison
        axis = prober.axes[name]
        roundings = (math.floor, math.ceil)
        multiples = {
            rounded(n / axis.multiple) * axis.multiple for n in near for rounded in roundings
        }
        priority = Priority.REQUIRED if is_required else Priority.LIKELY
        probes = []
        for size in sorted(size for size in multiples if size == nearest_allowed(axis, size)):
            sizes = start | {name: size}
            probe = prober.at(sizes) if prober.affords(sizes, priority) else None
            # That run may have shown that the memory does not suffice.
            if not prober.affords(sizes, priority):
                if is_required:
                    self._too_large(name, sizes, min(near), condition.location)
                break
            if probe is None and is_required:
                probe = prober.nearest(name, size, start)
            if probe:
                probes.append(probe)
        last = max(multiples, default=0)
        is_past = any(probe.sizes[name] >= last for probe in probes)
        if is_required and probes and last > start[name] and not is_past:
            probes += self._probe_further_on(name, start, last)
        return probes

    def _probe_further_on(self, name: str, start: Sizes, threshold: int) -> list[Probe]:
        """Probe well past a threshold, since just past it a last piece may be too short."""
        prober = self._prober
        for factor in (1.5, 2):
            sizes = start | {name: nearest_allowed(prober.axes[name], factor * threshold)}
            if prober.affords(sizes, Priority.REQUIRED) and (probe := prober.at(sizes)):
                return [probe]
        return []

    def _search_branch(self, outer: Recording, probe: Probe, depth: int) -> None:
        """Look for conditions that the model reaches only at this probe's sizes."""
        if self._prober.affords(probe.sizes, Priority.INSPECTED):
            inner = self._record(probe.feed)
            new = {key: c for key, c in inner.conditions.items() if key not in outer.conditions}
            self.run(replace(inner, conditions=new), probe.sizes, depth)

    def _probe_axes_together(
        self, recording: Recording, start: Sizes, probed: dict[str, list[int]]
    ) -> None:
        """Probe for conditions that no axis flips alone, such as `min(height, width) > 128`."""
        prober, candidates = self._prober, list[Sizes]()
        # First, combinations of the sizes that were probed on each axis alone, largest first.
        choices = {
            name: sorted(set(sizes), reverse=True) for name, sizes in probed.items() if sizes
        }
        if len(choices) > 1:
            combinations = itertools.islice(itertools.product(*choices.values()), _MAX_COMBINATIONS)
            candidates += [dict(zip(choices, sizes, strict=True)) for sizes in combinations]
        # Then the corners of the declared ranges, where the ratio of two sides is most extreme.
        for one, other in itertools.permutations(start, 2):
            if largest := prober.axes[other].max:
                candidates.append({one: prober.axes[one].min, other: largest})
        # Then several axes at once at each number that a condition mentions, and just past it.
        numbers = {
            math.floor(number) + step
            for condition in recording.conditions.values()
            for number in (*condition.operands, *condition.limits)
            for step in (0, 1)
            if 1 < number < MAX_ELEMENTS and number not in start.values()
        }
        non_batch = prober.non_batch_axes
        groups = [non_batch, list(start)] if len(non_batch) > 1 else [list(start)]
        candidates += [
            dict.fromkeys(group, number) for group in groups for number in sorted(numbers)
        ]

        allowance = Allowance(Priority.LIKELY)
        for changed in candidates:
            sizes = start | {
                name: nearest_allowed(prober.axes[name], size) for name, size in changed.items()
            }
            # The cost is taken as linear, since the usual cautious estimate would rule out most.
            cost = prober.cost * math.prod(max(sizes[n] / prober.base[n], 1) for n in sizes)
            if allowance.pays(cost):
                prober.at(sizes)

    def _too_large(self, name: str, sizes: Sizes, last_safe: int, location: Location) -> None:
        prober = self._prober
        if prober.model.plan.elements(sizes) <= _LARGEST_INPUT:
            raise VerificationError(
                f"The model acts differently past {name}={last_safe}, which is too large to try:\n"
                f"{location}",
                suggestions=[_limit_to(prober.axes[name], last_safe)],
            )
        prober.end_axis_at(name, last_safe)
        prober.caveats.append(
            f"{location.short} acts differently past {name}={last_safe}, too large to try. "
            "The recorded range ends there."
        )


def add_sizes_past_guards(prober: Prober, guards: Sequence[Guard] | None) -> None:
    """Add probes where the conditions that an exporter assumed about sizes stop holding.

    `torch.export` follows one side of each branch on a size, and notes the condition as a guard.
    The ONNX file keeps the branch and loses the guard. A guard is a formula, so the size at which
    it flips is found exactly and without running the model.
    """
    if guards is None:
        context.caveat(
            "Neither a trace nor torch.export showed the model's conditions on sizes, so some of "
            "them were only guessed."
        )
    for guard in guards or ():
        # Each axis alone, and then all of them at once for a guard such as `min(h, w) <= 128`.
        for names in dict.fromkeys([*zip(guard.axes), tuple(guard.axes)]):
            name = names[0]
            for before, after in _flips(prober, guard, names):
                try:
                    if prober.require(after) is None and len(names) == 1:
                        prober.nearest(name, after[name])
                except TooLarge:
                    raise UncheckedGuard(
                        f"torch.export captured the model only up to {name}={before[name]}, and a "
                        "larger size is too large to try.",
                        suggestions=[_limit_to(prober.axes[name], before[name])],
                    ) from None


def _flips(prober: Prober, guard: Guard, names: Sequence[str]) -> Iterator[tuple[Sizes, Sizes]]:
    """Yield the sizes just before and after each point at which the two sides change order."""

    def sizes_at(size: int) -> Sizes:
        return prober.base | {name: nearest_allowed(prober.axes[name], size) for name in names}

    def side(size: int) -> int | None:
        return guard.side(sizes_at(size))

    def is_on(wanted: int | None, size: int) -> bool:
        return side(size) == wanted

    example = prober.base[names[0]]
    powers = [
        2**n for n in range(31) if prober.model.plan.elements(sizes_at(2**n)) <= _LARGEST_INPUT
    ]
    upwards, downwards = [n for n in powers if n > example], [n for n in powers if n < example]
    for outwards in (upwards, downwards[::-1]):
        for near, far in itertools.pairwise([example, *outwards]):
            # Between two steps the order can change twice: from below to equal, and then to above.
            for _ in range(2):
                if None not in (side(near), side(far)) and side(near) != side(far):
                    last, near = find_boundary(near, far, partial(is_on, side(near)))
                    yield sizes_at(last), sizes_at(near)


def _limit_to(axis: Axis, last: int) -> Suggestion:
    return Suggestion("Limit the axis with", {"dynamic": [format_dynamic(replace(axis, max=last))]})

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
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxport._support import context
from onnxport.building.inputs.plan import MAX_ELEMENTS, nearest_allowed
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.model.location import Location
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.probes import Probe
from onnxport.probing.sizes import OPTIONAL_PROBE_BUDGET, REQUIRED_PROBE_BUDGET, SizeSurvey
from onnxport.probing.trace_analysis.conditions import Condition, sizes_around_thresholds
from onnxport.probing.trace_analysis.recorder import Recording
from onnxport.spec import Feed, Sizes

_RECORDING_BUDGET = 2e9
_MAX_GUESSED_THRESHOLDS = 16
_MAX_NESTING = 2
"""How many levels of conditions inside the branches of other conditions are searched."""
_MAX_BRANCHES_ENTERED = 4
_MAX_COMBINATIONS = 32


@dataclass(frozen=True)
class SizeConditions:
    lines: dict[str, dict[Location, set[int]]] = field(default_factory=lambda: defaultdict(dict))
    """For each axis, the lines that read its size, and the sizes around their thresholds."""
    upper_limits: dict[str, int] = field(default_factory=dict)
    """The axes that are verified only up to a size, because a threshold lies beyond all probes."""
    with_steady_floats: set[str] = field(default_factory=set)
    """The axes that leave a float from sizes at one whole number, which Python then rounds."""


class ConditionSearch:
    def __init__(
        self,
        survey: SizeSurvey,
        record: Callable[[Feed], Recording],
        found: SizeConditions | None = None,
    ) -> None:
        """`found` is the result of an earlier search, which this one adds to."""
        self._survey, self._record = survey, record
        self._found = found or SizeConditions()

    def run(self, recording: Recording, sizes: Sizes | None = None) -> SizeConditions:
        """`recording` is of the model at these sizes, or else at the example's."""
        self._search(recording, sizes or self._survey.base, _MAX_NESTING)
        return self._found

    def _search(self, recording: Recording, start: Sizes, depth: int) -> None:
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
        """The sizes around each threshold on one axis, with those of comparisons first."""
        survey = self._survey
        if (other := survey.double_or_half(name, start)) is None:
            return []
        second = self._record(other.feed)
        size, other_size = start[name], other.sizes[name]
        if start == survey.base and not second.error:
            power = math.log(second.cost / first.cost) / math.log(other_size / size)
            survey.growth[name] = max(power, 1)
        thresholds: dict[frozenset[int], Condition] = {}
        for key, condition in first.conditions.items():
            moved = second.conditions.get(key, condition)
            if condition.is_nearly_whole and abs(moved.quantity - condition.quantity) <= 1:
                self._found.with_steady_floats.add(name)
            if moved.quantity == condition.quantity:
                continue
            at_line = self._found.lines[name].setdefault(condition.location, set())
            for sizes in sizes_around_thresholds(condition, moved, size, other_size):
                at_line |= sizes
                if condition.is_comparison or sizes not in thresholds:
                    thresholds[sizes] = condition
        return sorted(thresholds.items(), key=lambda item: not item[1].is_comparison)

    def _probe_around(
        self, name: str, start: Sizes, near: frozenset[int], condition: Condition
    ) -> list[Probe]:
        survey, is_required = self._survey, condition.is_comparison
        axis = survey.axes[name]
        roundings = (math.floor, math.ceil)
        multiples = {
            rounded(n / axis.multiple) * axis.multiple for n in near for rounded in roundings
        }
        budget = REQUIRED_PROBE_BUDGET if is_required else OPTIONAL_PROBE_BUDGET
        probes = []
        for size in sorted(size for size in multiples if size == nearest_allowed(axis, size)):
            sizes = start | {name: size}
            if survey.estimate(sizes) > budget:
                if is_required:
                    self._too_large(name, sizes, min(near), condition.location)
                break
            probe = survey.probes.at(sizes)
            if probe is None and is_required:
                probe = survey.nearest(name, size, start)
            if probe:
                probes.append(probe)
        last = max(multiples, default=0)
        is_past = any(probe.sizes[name] >= last for probe in probes)
        if is_required and probes and last > start[name] and not is_past:
            probes += self._probe_further_on(name, start, last)
        return probes

    def _probe_further_on(self, name: str, start: Sizes, threshold: int) -> list[Probe]:
        """A model may reject the sizes just past a threshold, where a last piece is too short."""
        survey = self._survey
        for factor in (1.5, 2):
            sizes = start | {name: nearest_allowed(survey.axes[name], factor * threshold)}
            if survey.estimate(sizes) <= REQUIRED_PROBE_BUDGET and (
                probe := survey.probes.at(sizes)
            ):
                return [probe]
        return []

    def _search_branch(self, outer: Recording, probe: Probe, depth: int) -> None:
        """Look for conditions that the model reaches only at this probe's sizes."""
        if self._survey.estimate(probe.sizes) < _RECORDING_BUDGET:
            inner = self._record(probe.feed)
            new = {key: c for key, c in inner.conditions.items() if key not in outer.conditions}
            self._search(replace(inner, conditions=new), probe.sizes, depth)

    def _probe_axes_together(
        self, recording: Recording, start: Sizes, probed: dict[str, list[int]]
    ) -> None:
        """For conditions that no axis flips alone, such as `min(height, width) > 128`."""
        survey, candidates = self._survey, list[Sizes]()
        # First, combinations of the sizes that were probed on each axis alone, largest first.
        choices = {
            name: sorted(set(sizes), reverse=True) for name, sizes in probed.items() if sizes
        }
        if len(choices) > 1:
            combinations = itertools.islice(itertools.product(*choices.values()), _MAX_COMBINATIONS)
            candidates += [dict(zip(choices, sizes, strict=True)) for sizes in combinations]
        # Then the corners of the declared ranges, where the ratio of two sides is most extreme.
        for one, other in itertools.permutations(start, 2):
            if largest := survey.axes[other].max:
                candidates.append({one: survey.axes[one].min, other: largest})
        # Then several axes at once at each number that a condition mentions, and just past it.
        numbers = {
            math.floor(number) + step
            for condition in recording.conditions.values()
            for number in (*condition.operands, *condition.limits)
            for step in (0, 1)
            if 1 < number < MAX_ELEMENTS and number not in start.values()
        }
        non_batch = survey.non_batch_axes()
        groups = [non_batch, list(start)] if len(non_batch) > 1 else [list(start)]
        candidates += [
            dict.fromkeys(group, number) for group in groups for number in sorted(numbers)
        ]

        budget = OPTIONAL_PROBE_BUDGET
        for changed in candidates:
            sizes = start | {
                name: nearest_allowed(survey.axes[name], size) for name, size in changed.items()
            }
            # The cost is taken as linear, since the usual cautious estimate would rule out most.
            cost = survey.cost * math.prod(max(sizes[n] / survey.base[n], 1) for n in sizes)
            if cost <= budget:
                budget -= cost
                survey.probes.at(sizes)

    def _too_large(self, name: str, sizes: Sizes, last_safe: int, location: Location) -> None:
        plan, limits = self._survey.plan, self._found.upper_limits
        if plan.elements(sizes) > MAX_ELEMENTS / 8:
            # A threshold this far out is a guard against overflow, which no real input reaches.
            limits[name] = min(last_safe, limits.get(name, last_safe))
            context.caveat(
                f"{location.short} acts differently past {name}={last_safe}, too large to try. "
                "The recorded range ends there."
            )
            return
        safe = format_dynamic(replace(plan.axes[name], max=last_safe))
        raise VerificationError(
            f"The model acts differently past {name}={last_safe}, which is too large to try:\n"
            f"{location}",
            suggestions=[Suggestion("Limit the axis with", {"dynamic": [safe]})],
        )

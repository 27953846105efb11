"""Chooses the sizes at which a file is tried."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxport._support import context
from onnxport.building.inputs.plan import MAX_ELEMENTS, snap
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.model.location import Location
from onnxport.errors import VerificationError
from onnxport.probing.probes import Probe, Reference
from onnxport.probing.trace_analysis.conditions import Condition, turning_points
from onnxport.probing.trace_analysis.recorder import Run
from onnxport.spec import Axis, Sizes

# Budgets are in elements moved, not seconds, so that every machine tries the same sizes.
_SWEEP_BUDGET = 1e8
_GUESS_BUDGET = 1e9
_CONDITION_BUDGET = 2e10
_WATCH_BUDGET = 2e9
_SWEEP = (*range(1, 18), *(2**power + 1 for power in range(5, 14)), *range(18, 65))
_MAX_TURNS = 16


@dataclass
class SizeSurvey:
    reference: Reference
    cost: float
    """Of one run at the traced sizes."""
    limits: dict[str, int] = field(default_factory=dict)
    """Axes that are vouched for only up to a size."""
    lines: dict[str, dict[Location, set[int]]] = field(default_factory=lambda: defaultdict(dict))
    """For each axis, the code that reads its size and the sizes where that code may turn."""
    _growth: dict[str, float] = field(default_factory=dict)

    @property
    def base(self) -> Sizes:
        return self.reference.subject.sizes

    @property
    def axes(self) -> dict[str, Axis]:
        return self.reference.subject.plan.axes

    def standard(self) -> None:
        """Each axis alone at its bounds, odd, half and double; then all at once."""
        larger = {}
        for name, axis in self.axes.items():
            size, step = self.base[name], axis.multiple
            odd = size + (2 if size // step % 2 else 1) * step
            found = [self.nearest(name, target) for target in (odd, axis.min, size / 2, size * 2)]
            if axis.max and self.estimate(self.base | {name: axis.max}) < _GUESS_BUDGET:
                found.append(self.nearest(name, axis.max))
            others = [probe.sizes[name] for probe in found if probe]
            if not others and snap(axis, 0) != snap(axis, 2**62):
                raise self._stuck(name)
            larger[name] = min((other for other in others if other > size), default=size)
        if len(self.axes) > 1:
            self.reference.at(larger)
            self.reference.at({name: min(self.sizes_tried(name)) for name in self.axes})
        for one, other in itertools.combinations(self.axes, 2):
            # With the same area, a frozen reshape raises no error and only scrambles the values.
            area = {one: self.base[one] * 2, other: self.base[other] // 2}
            for changed in (area, {one: self.base[other], other: self.base[one]}):
                is_spatial = not (self._is_batch(one) or self._is_batch(other))
                if is_spatial and all(snap(self.axes[n], s) == s for n, s in changed.items()):
                    self.reference.at(self.base | changed)

    def sweep(self) -> None:
        """As many further sizes as a small budget buys: dozens for a tiny model, none for most."""
        for name, axis in self.axes.items():
            budget = _SWEEP_BUDGET / len(self.axes)
            for count in _SWEEP:
                sizes = self.base | {name: snap(axis, count * axis.multiple)}
                if (cost := self.estimate(sizes)) <= budget:
                    budget -= cost
                    self.reference.at(sizes)

    def conditions(
        self, watch: Callable[[Probe], Run], run: Run, at: Sizes | None = None, depth: int = 2
    ) -> None:
        """Probe both sides of each condition on a size, and of those that it hides."""
        at = at or self.base
        turned: dict[str, list[int]] = defaultdict(list)
        for name in self.axes if run.sizes.conditions else ():
            other = self.nearest(name, at[name] * 2, at) or self.nearest(name, at[name] / 2, at)
            if other is None:
                continue
            second = watch(other)
            if at == self.base and not second.error:
                ratio = math.log(second.cost / run.cost) / math.log(other.sizes[name] / at[name])
                self._growth[name] = max(ratio, 1)
            turns: dict[frozenset[int], Condition] = {}
            for key, first in run.sizes.conditions.items():
                then = second.sizes.conditions.get(key, first)
                if then.quantity != first.quantity:
                    known = self.lines[name].setdefault(first.location, set())
                    for sizes in turning_points(first, then, at[name], other.sizes[name]):
                        known |= sizes
                        if first.kind == "comparison" or frozenset(sizes) not in turns:
                            turns[frozenset(sizes)] = first
            certain_first = sorted(turns.items(), key=lambda turn: turn[1].kind != "comparison")
            for index, (candidates, condition) in enumerate(certain_first):
                if index >= _MAX_TURNS and condition.kind != "comparison":
                    break
                probes = self._around(name, at, candidates, condition)
                turned[name] += [probe.sizes[name] for probe in probes]
                if condition.kind == "comparison" and depth and index < 4 and probes:
                    # `==` holds at the middle one, and `>` at the furthest.
                    far = max(probes, key=lambda probe: abs(probe.sizes[name] - at[name]))
                    for probe in dict.fromkeys([far, probes[len(probes) // 2]]):
                        self._look_behind(watch, run, probe, depth - 1)
        if len(self.axes) > 1:
            self._together(run, at, turned)

    def _together(self, run: Run, at: Sizes, turned: dict[str, list[int]]) -> None:
        """Conditions that no axis turns alone, such as `min(height, width) > 128`."""
        numbers = {
            math.floor(number) + step
            for condition in run.sizes.conditions.values()
            for number in (*condition.operands, *condition.limits)
            for step in (0, 1)
            if 1 < number < MAX_ELEMENTS and number not in at.values()
        }
        spatial = [name for name in self.axes if not self._is_batch(name)]
        groups = [spatial, list(self.axes)] if len(spatial) > 1 else [list(self.axes)]
        wanted = [dict.fromkeys(group, number) for group in groups for number in sorted(numbers)]
        if len(moving := {name: sorted(set(s)) for name, s in turned.items() if s}) > 1:
            pairs = itertools.islice(itertools.product(*(s[::-1] for s in moving.values())), 32)
            wanted = [*(dict(zip(moving, sizes, strict=True)) for sizes in pairs), *wanted]
        budget = _GUESS_BUDGET
        for changed in wanted:
            sizes = at | {name: snap(self.axes[name], size) for name, size in changed.items()}
            # Linear, as these are guesses: the pessimistic estimate would rule most of them out.
            cost = self.cost * math.prod(max(sizes[n] / self.base[n], 1) for n in sizes)
            if cost <= budget:
                budget -= cost
                self.reference.at(sizes)

    def _look_behind(self, watch: Callable[[Probe], Run], run: Run, far: Probe, depth: int) -> None:
        if self.estimate(far.sizes) < _WATCH_BUDGET:
            hidden = watch(far)
            for key in run.sizes.conditions:
                hidden.sizes.conditions.pop(key, None)
            self.conditions(watch, hidden, far.sizes, depth)

    def _around(
        self, name: str, at: Sizes, candidates: frozenset[int], condition: Condition
    ) -> list[Probe]:
        axis = self.axes[name]
        step = axis.multiple
        wanted = {n * step for size in candidates for n in (size // step, -(-size // step))}
        is_certain = condition.kind == "comparison"
        probes = []
        for size in sorted(size for size in wanted if size == snap(axis, size)):
            sizes = at | {name: size}
            if self.estimate(sizes) > (_CONDITION_BUDGET if is_certain else _GUESS_BUDGET):
                if is_certain:
                    self._too_large(name, sizes, min(candidates), condition.location)
                break
            probe = self.reference.at(sizes) or (
                self.nearest(name, size, at) if is_certain else None
            )
            probes += [probe] if probe else []
        return probes

    def _too_large(self, name: str, sizes: Sizes, last_safe: int, location: Location) -> None:
        if self.reference.subject.plan.elements(sizes) > MAX_ELEMENTS / 8:
            # Such as a guard against overflowing an index: no one meets it unawares.
            self.limits[name] = min(last_safe, self.limits.get(name, last_safe))
            context.notice(
                f"{location.short} acts differently past {name}={last_safe}, too large to try. "
                "The recorded range ends there."
            )
            return
        safe = format_dynamic(replace(self.axes[name], max=last_safe))
        raise VerificationError(
            f"The model acts differently past {name}={last_safe}, which is too large to try:\n"
            f"{location}",
            f"Limit the axis with --dynamic {safe}",
        )

    def nearest(self, name: str, target: float, at: Sizes | None = None) -> Probe | None:
        """A probe at the size nearest to `target` that the model takes, other than the start."""
        at, axis = at or self.base, self.axes[name]
        if snap(axis, target) == at[name]:
            return None
        steps = [n for n in range(1, 129) if not self.base[name] % n or not n & (n - 1)]
        near = {snap(axis, (target // step + up) * step) for step in steps for up in (0, 1)}
        near = {size for size in near if (size - at[name]) * (target - at[name]) > 0}
        near = {size for size in near if size <= max(4 * at[name], target + 128 * (target > 8))}
        for size in sorted(near, key=lambda size: (abs(size - target), size))[:16]:
            if probe := self.reference.at(at | {name: size}):
                return probe
        return None

    def estimate(self, sizes: Sizes) -> float:
        """Until it is measured, an axis other than the batch is taken to cost like attention."""
        cost = self.cost
        for name, size in sizes.items():
            growth = self._growth.get(name, 1 if self._is_batch(name) else 2)
            cost *= max(size / self.base[name], 1) ** growth
        return cost

    def _is_batch(self, name: str) -> bool:
        return all(name not in shape[1:] for shape in self.reference.subject.plan.declared_shapes())

    def sizes_tried(self, name: str) -> list[int]:
        return sorted({probe.sizes[name] for probe in self.reference.probes})

    def sizes_rejected(self, name: str) -> list[int]:
        rejected = (sizes for sizes, _ in self.reference.rejected)
        alone = {sizes[name] for sizes in rejected if sizes | {name: self.base[name]} == self.base}
        return sorted(alone - set(self.sizes_tried(name)))

    def _stuck(self, name: str) -> VerificationError:
        reasons = (why for sizes, why in self.reference.rejected if sizes[name] != self.base[name])
        others = " ".join(f"--dynamic {other}" for other in self.axes if other != name)
        return VerificationError(
            f"The model takes no other size than {name}={self.base[name]}, so that axis cannot be "
            f"verified: {next(reasons, 'no other size is allowed')}",
            f"Fix the axis with --static {others}".strip(),
        )

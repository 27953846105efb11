"""Finds a range of one axis in which a file is right, when it is wrong at some sizes.

Any set of wrong sizes has a range around the traced size that holds none of the known ones. If the
wrong sizes are scattered, that range holds others, which the probes may well miss. So a range
counts only if its shape is explained, in one of three ways:

- A boundary: every size that was tried beyond it is wrong.
- A condition of the model: the wrong sizes are one block, which starts at one of its thresholds.
- A multiple: the wrong sizes repeat with that period, and none of them is a multiple of it.

Then the inside of the range is tried. That test has to be dense where the outside proves little:
when right sizes follow the block, or when the axis ends soon after the boundary.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

from onnxport.errors import listing
from onnxport.probing.baseline import Baseline
from onnxport.spec import Axis, Sizes
from onnxport.verifying.explain.size_trials import (
    DENSE_RUNS,
    LEAST_RUNS,
    SERIES_BUDGET,
    STEPS_PAST_A_BOUND,
    SizeTrials,
    allowed_sizes,
    allows,
)

_DENSE_BUDGET = 4e9
_MOST_RUNS = 256
_LARGEST_PERIOD = 512


class AxisSearch:
    """Moves one axis, with all others at their traced sizes."""

    def __init__(self, trials: SizeTrials, baseline: Baseline, name: str) -> None:
        self._trials, self._base, self._name = trials, baseline.survey.base, name
        self._traced = self._base[name]
        self._thresholds = set().union(*baseline.size_conditions.lines[name].values())

    def outcomes(self, axis: Axis | None = None) -> dict[int, bool]:
        """Whether the file is right at each size that was run, and that `axis` allows."""
        return {
            sizes[self._name]: is_right
            for sizes, is_right in self._trials.known()
            if sizes | {self._name: self._traced} == self._base
            if axis is None or allows(axis, sizes[self._name])
        }

    def safe_range(self, axis: Axis) -> Axis | None:
        if safe := self._bounded(axis):
            return safe
        for period in range(2 * axis.multiple, min(self._traced, _LARGEST_PERIOD) + 1):
            divides = self._traced % period == 0 and period % axis.multiple == 0
            if not (divides and self._repeats(axis, period)):
                continue
            if safe := self._bounded(replace(axis, multiple=period)):
                return safe
        return None

    def describe(self) -> str:
        outcomes = self.outcomes()
        wrong = sorted(size for size, is_right in outcomes.items() if not is_right)
        between = [
            size
            for size in sorted(outcomes)
            if outcomes[size]
            if any(min(size, self._traced) < bad < max(size, self._traced) for bad in wrong)
        ]
        if not between:
            return (
                f"It is wrong at {self._name}={listing(wrong)}. The model is too costly to try "
                "enough other sizes to tell a boundary from scattered faults."
            )
        between.sort(key=lambda size: min(abs(size - bad) for bad in wrong[:6]))
        return (
            f"The wrong sizes are scattered: it is wrong at {self._name}={listing(wrong)}, and "
            f"right at {listing(sorted(between[:4]))}. No range or multiple leaves them all out."
        )

    def _bounded(self, axis: Axis) -> Axis | None:
        """The sizes around the traced one, up to the nearest wrong size on each side.

        The test of the inside may come upon a boundary that no probe had crossed. The second search
        holds that to the same rules, and by then knows of any right sizes beyond it.
        """
        return self._search_bounds(axis) or self._search_bounds(axis)

    def _search_bounds(self, axis: Axis) -> Axis | None:
        safe, needs_dense_test = axis, False
        for direction in (-1, 1):
            wrong = [size for size, is_right in self._beyond(axis, direction) if not is_right]
            if not wrong:
                continue
            bound = self._last_right_size(axis, wrong[0])
            self._try_past(axis, bound, direction)
            outside = self._beyond(axis, direction, bound)
            blocks = [is_right for is_right, _ in itertools.groupby(right for _, right in outside)]
            if blocks == [False]:
                farthest = outside[-1][0]
                is_wide = farthest >= 1.5 * bound if direction > 0 else farthest <= bound / 2
                needs_dense_test |= not (is_wide or self._has_threshold(bound, outside[0][0]))
            elif blocks == [False, True] and self._has_threshold(bound, outside[0][0]):
                needs_dense_test = True
            else:
                return None
            safe = replace(safe, max=bound) if direction > 0 else replace(safe, min=bound)
        return safe if self._is_right_inside(safe, needs_dense_test) else None

    def _beyond(
        self, axis: Axis, direction: int, start: int | None = None
    ) -> list[tuple[int, bool]]:
        """The outcomes past `start`, or past the traced size, from near to far."""
        origin = self._traced if start is None else start
        past = [item for item in self.outcomes(axis).items() if (item[0] - origin) * direction > 0]
        return sorted(past, reverse=direction < 0)

    def _has_threshold(self, last_right: int, first_wrong: int) -> bool:
        low, high = sorted((last_right, first_wrong))
        return any(low <= size <= high for size in self._thresholds)

    def _last_right_size(self, axis: Axis, wrong: int) -> int:
        good, bad = self._traced // axis.multiple, wrong // axis.multiple
        while abs(good - bad) > 1:
            middle = (good + bad) // 2
            is_right = self._trials.is_right(self._at(middle * axis.multiple))
            good, bad = (middle, bad) if is_right else (good, middle)
        return good * axis.multiple

    def _try_past(self, axis: Axis, bound: int, direction: int) -> None:
        """Far sizes are tried too, since a strided model is wrong in runs of neighbouring sizes."""
        steps = bound // axis.multiple
        far = [round(steps * share) for share in (0.55, 0.3, 0.15, 0.8)]
        offsets = [*STEPS_PAST_A_BOUND[:3], *far, *STEPS_PAST_A_BOUND[3:]]
        self._run(axis, [bound + direction * n * axis.multiple for n in offsets], SERIES_BUDGET)

    def _is_right_inside(self, axis: Axis, must_be_dense: bool) -> bool:
        allowed = allowed_sizes(axis, self._traced)
        # In a random order, whatever part the budget pays for is spread over the whole range.
        sizes = random.Random(0).sample(allowed, min(len(allowed), _MOST_RUNS))
        budget = _DENSE_BUDGET if must_be_dense else SERIES_BUDGET
        for inside in self._trials.affordable(map(self._at, sizes), budget, LEAST_RUNS):
            if self._trials.is_right(inside) is False:
                return False
        outcomes = self.outcomes(axis)
        is_dense = len(outcomes) >= min(DENSE_RUNS, len(allowed))
        return all(outcomes.values()) and (is_dense or not must_be_dense)

    def _repeats(self, axis: Axis, period: int) -> bool:
        """Whether the remainder by `period` decides where the file is wrong."""
        by_distance = sorted(self.outcomes().items(), key=lambda item: abs(item[0] - self._traced))
        wrong = [size for size, is_right in by_distance if size and not is_right][:3]
        if not wrong or any(size % period == 0 for size in wrong):
            return False
        for size in wrong:
            others = [size + count * period for count in (1, -1, 2, -2, 3, 5)]
            # Below one period, broadcasting and padding make exceptions.
            outcomes = self._run(axis, [other for other in others if other > period], SERIES_BUDGET)
            if len(outcomes) < 2 or any(outcomes):
                return False
        # A range that stops before the next multiple would be the traced size in disguise.
        neighbours = self._run(axis, [self._traced + period, self._traced - period], SERIES_BUDGET)
        return any(neighbours)

    def _run(self, axis: Axis, sizes: Sequence[int], budget: float) -> list[bool]:
        wanted = [self._at(size) for size in dict.fromkeys(sizes) if allows(axis, size)]
        outcomes = map(self._trials.is_right, self._trials.affordable(wanted, budget, LEAST_RUNS))
        return [outcome for outcome in outcomes if outcome is not None]

    def _at(self, size: int) -> Sizes:
        return self._base | {self._name: size}

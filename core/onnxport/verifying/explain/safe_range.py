"""Finds a range of sizes in which a file is right, when it is wrong at some.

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
from dataclasses import dataclass, replace

from onnxport.errors import listing
from onnxport.probing.baseline import Baseline
from onnxport.spec import Axis, Sizes
from onnxport.verifying.explain.size_trials import SizeTrials

_BUDGET = 1e8
"""For each series of runs, in tensor elements as in `probing.sizes`."""
_DENSE_BUDGET = 4e9
_LEAST_RUNS = 6
_DENSE_RUNS = 64
"""So many right sizes leave a chance of 4% to miss a fault at one size in twenty."""
_MOST_RUNS = 256
_LARGEST_PERIOD = 512
_STEPS_PAST_A_BOUND = (1, 2, 3, 5, 8, 13, 4, 6, 7, 9, 10, 11, 12)


@dataclass(frozen=True)
class SizeFault:
    narrowed: Sequence[Axis] = ()
    """The axes that need narrowing, each to a range around its traced size."""
    unexplained: Sequence[str] = ()
    """The axes for which no range can be trusted."""
    text: str = ""
    """What was seen on those."""


def find_size_fault(trials: SizeTrials, baseline: Baseline) -> SizeFault:
    # A model may take only multiples of its stride, and the sizes between would be wasted runs.
    strides = {info.name: info.multiple for info in baseline.axis_infos()}
    declared = baseline.survey.axes
    axes = {name: replace(axis, multiple=strides[name]) for name, axis in declared.items()}
    narrowed = dict(axes)
    for name, axis in axes.items():
        search = _AxisSearch(trials, baseline, name)
        if all(search.outcomes().values()):
            continue
        if (safe := search.safe_range(axis)) is None:
            return SizeFault(unexplained=[name], text=search.describe())
        narrowed[name] = safe

    box = _BoxSearch(trials, baseline.survey.base)
    if len(axes) > 1 and (wrong := box.wrong_sizes_in(narrowed)):
        # Each axis is right alone, as with a limit on the area. The box must then shrink.
        smaller = box.without(wrong, narrowed, axes)
        if smaller is None or box.wrong_sizes_in(smaller):
            moved = [name for name in axes if wrong[name] != baseline.survey.base[name]]
            where = ", ".join(f"{name}={wrong[name]}" for name in moved)
            text = f"The wrong sizes are scattered, such as {where}. No range leaves them all out."
            return SizeFault(unexplained=moved, text=text)
        narrowed = smaller
    return SizeFault([axis for name, axis in narrowed.items() if axis != axes[name]])


def allowed_sizes(axis: Axis, traced: int) -> range:
    """An axis without a maximum is cut off well past the traced size."""
    step = axis.multiple
    end = max(4 * traced, traced + _DENSE_RUNS * step) if axis.max is None else axis.max
    return range(-(-axis.min // step) * step, end + 1, step)


def _allows(axis: Axis, size: int) -> bool:
    is_inside = axis.min <= size and (axis.max is None or size <= axis.max)
    return is_inside and size % axis.multiple == 0


class _AxisSearch:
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
            if axis is None or _allows(axis, sizes[self._name])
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
        offsets = [*_STEPS_PAST_A_BOUND[:3], *far, *_STEPS_PAST_A_BOUND[3:]]
        self._run(axis, [bound + direction * n * axis.multiple for n in offsets], _BUDGET)

    def _is_right_inside(self, axis: Axis, must_be_dense: bool) -> bool:
        allowed = allowed_sizes(axis, self._traced)
        # In a random order, whatever part the budget pays for is spread over the whole range.
        sizes = random.Random(0).sample(allowed, min(len(allowed), _MOST_RUNS))
        budget = _DENSE_BUDGET if must_be_dense else _BUDGET
        for inside in self._trials.affordable(map(self._at, sizes), budget, _LEAST_RUNS):
            if self._trials.is_right(inside) is False:
                return False
        outcomes = self.outcomes(axis)
        is_dense = len(outcomes) >= min(_DENSE_RUNS, len(allowed))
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
            outcomes = self._run(axis, [other for other in others if other > period], _BUDGET)
            if len(outcomes) < 2 or any(outcomes):
                return False
        # A range that stops before the next multiple would be the traced size in disguise.
        neighbours = self._run(axis, [self._traced + period, self._traced - period], _BUDGET)
        return any(neighbours)

    def _run(self, axis: Axis, sizes: Sequence[int], budget: float) -> list[bool]:
        wanted = [self._at(size) for size in dict.fromkeys(sizes) if _allows(axis, size)]
        outcomes = map(self._trials.is_right, self._trials.affordable(wanted, budget, _LEAST_RUNS))
        return [outcome for outcome in outcomes if outcome is not None]

    def _at(self, size: int) -> Sizes:
        return self._base | {self._name: size}


@dataclass(frozen=True)
class _BoxSearch:
    """Moves all axes at once."""

    trials: SizeTrials
    base: Sizes

    def wrong_sizes_in(self, box: dict[str, Axis]) -> Sizes | None:
        """A known failure, or else one at a corner of the box or at a random point in it."""
        for sizes, is_right in self.trials.known():
            if not is_right and all(_allows(box[name], size) for name, size in sizes.items()):
                return sizes
        allowed = {name: allowed_sizes(axis, self.base[name]) for name, axis in box.items()}
        generator = random.Random(0)
        # The corner of the axes that have a maximum is far cheaper than that of all axes.
        bounded = {name: sizes[-1] for name, sizes in allowed.items() if box[name].max is not None}
        points = [self.base | bounded, {name: sizes[0] for name, sizes in allowed.items()}]
        for _ in range(_DENSE_RUNS):
            points.append({name: generator.choice(sizes) for name, sizes in allowed.items()})
        affordable = self.trials.affordable(points, _BUDGET, _LEAST_RUNS)
        return next((sizes for sizes in affordable if self.trials.is_right(sizes) is False), None)

    def without(
        self, wrong: Sizes, box: dict[str, Axis], declared: dict[str, Axis]
    ) -> dict[str, Axis] | None:
        """Cut the box at the boundary between the traced sizes and `wrong`, if there is one."""
        for name, traced in self.base.items():
            if self.trials.is_right(wrong | {name: traced}) is False:
                wrong = wrong | {name: traced}
        moved = {name: size - self.base[name] for name, size in wrong.items()}
        moved = {name: distance for name, distance in moved.items() if distance}
        steps = max(abs(distance) // box[name].multiple for name, distance in moved.items())

        def point(step: int) -> Sizes:
            sizes = dict(self.base)
            for name, distance in moved.items():
                multiple = box[name].multiple
                sizes[name] += round(distance * step / steps / multiple) * multiple
            return sizes

        good, bad = 0, steps
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self.trials.is_right(point(middle)) else (good, middle)
        further = [point(bad + offset) for offset in (bad // 2 + 4, *_STEPS_PAST_A_BOUND)]
        allowed = [p for p in further if all(_allows(declared[name], p[name]) for name in p)]
        outside = list(map(self.trials.is_right, self.trials.affordable(allowed, _BUDGET, 4)))
        if any(outside) or outside.count(False) < 3:
            return None
        last = point(good)
        return box | {
            name: replace(box[name], max=last[name])
            if distance > 0
            else replace(box[name], min=last[name])
            for name, distance in moved.items()
        }

"""Finds the ranges of sizes in which a file is right, when it is wrong at others.

Any set of wrong sizes has a range around the traced size that holds none of the known ones. If the
wrong sizes are scattered, that range holds others, which the probes may well miss. So a range
counts only if its shape is explained, in one of three ways:

- A boundary: every size that was tried beyond it is wrong.
- A condition of the model: the wrong sizes are one block, which starts at one of its thresholds.
- A multiple: the wrong sizes repeat with that period, and none of them is a multiple of it.

Then the inside of the range is tried. That test has to be dense where the outside proves little:
when right sizes follow the block, or when the axis ends soon after the boundary. Each axis is
searched alone first, and the ranges that this gives are then tried together.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxport.building.inputs.plan import multiples_between
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import listing
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Probe, Prober, find_boundary
from onnxport.result import ProbeKind
from onnxport.spec import Axis, Sizes
from onnxport.verifying.check import FileCheck

_LEAST_RUNS = 6
_DENSE_RUNS = 64
"""So many right sizes leave a chance of 4% to miss a fault at one size in twenty."""
_STEPS_PAST_A_BOUND = (1, 2, 3, 5, 8, 13, 4, 6, 7, 9, 10, 11, 12)

_Key = frozenset[tuple[str, int]]
_MOST_RUNS = 256
_LARGEST_PERIOD = 512


@dataclass(frozen=True)
class SizeFault:
    narrowed: Sequence[Axis] = ()
    """The axes that need narrowing, each to a range around its traced size."""
    unexplained: Sequence[str] = ()
    """The axes for which no range can be trusted."""
    text: str = ""
    """What was seen on those."""


def find_size_fault(check: FileCheck, failed: Probe) -> SizeFault:
    """Work out which axes to narrow, if narrowing can help. The file should be loaded."""
    prober, trials = check.prober, _SizeTrials(check, failed)
    # A model may take only multiples of its stride, and the sizes between would be wasted runs.
    strides = {info.name: info.multiple for info in prober.axis_infos()}
    declared = prober.axes
    axes = {name: replace(axis, multiple=strides[name]) for name, axis in declared.items()}
    narrowed = dict(axes)
    for name, axis in axes.items():
        search = _AxisSearch(trials, prober, name)
        if all(search.outcomes().values()):
            continue
        if (safe := search.safe_range(axis)) is None:
            return SizeFault(unexplained=[name], text=search.describe())
        narrowed[name] = safe

    box = _BoxSearch(trials, prober.base)
    if len(axes) > 1 and (wrong := box.wrong_sizes_in(narrowed)):
        # Each axis is right alone, as with a limit on the area. The box must then shrink.
        smaller = box.without(wrong, narrowed, axes)
        if smaller is None or box.wrong_sizes_in(smaller):
            moved = [name for name in axes if wrong[name] != prober.base[name]]
            where = format_sizes(wrong, unlike=prober.base)
            text = f"The wrong sizes are scattered, such as {where}. No range leaves them all out."
            return SizeFault(unexplained=moved, text=text)
        narrowed = smaller
    return SizeFault([axis for name, axis in narrowed.items() if axis != axes[name]])


class _SizeTrials:
    """Runs a wrong file at further sizes, and remembers at which it is right."""

    def __init__(self, check: FileCheck, failed: Probe) -> None:
        prober = check.prober
        self._check, self._prober = check, prober
        self._largest_cost = max(
            prober.estimate(failed.sizes), 4 * prober.cost, Priority.LIKELY.limit
        )
        self._outcomes: dict[_Key, bool | None] = {frozenset(prober.base.items()): True}
        cheap = max(
            prober.estimate(failed.sizes), 4 * prober.cost, Priority.SWEEP.limit / _DENSE_RUNS
        )
        for probe in list(prober):
            # A wrong answer costs several reruns of the model, and a far corner says nothing about
            # any one axis. If the advised range holds it, the trial of that advice still runs it.
            moved = sum(size != prober.base[name] for name, size in probe.sizes.items())
            is_far_corner = moved > 1 and prober.estimate(probe.sizes) > cheap
            if probe.kind is ProbeKind.SIZE and not is_far_corner:
                key = frozenset(probe.sizes.items())
                self._outcomes[key] = self._outcomes.get(key, True) and check.seems_right(probe)

    def is_right(self, sizes: Sizes) -> bool | None:
        """Return whether the file is right at these sizes, or None if the model rejects them."""
        key = frozenset(sizes.items())
        if key not in self._outcomes:
            self._outcomes[key] = is_right_on_new_values(self._check, sizes)
        return self._outcomes[key]

    def known(self) -> list[tuple[Sizes, bool]]:
        """Return each set of sizes that has been run, and whether the file was right there."""
        return [
            ({name: dict(key)[name] for name in self._prober.base}, is_right)
            for key, is_right in self._outcomes.items()
            if is_right is not None
        ]

    def affordable(
        self, wanted: Iterable[Sizes], priority: Priority = Priority.SWEEP, least: int = _LEAST_RUNS
    ) -> Iterator[Sizes]:
        """Yield those that one allowance pays for, and at `least` a few that are not too costly."""
        allowance, is_spent = Allowance(priority), False
        for sizes in wanted:
            cost = self._prober.estimate(sizes)
            if frozenset(sizes.items()) not in self._outcomes:
                is_paid = not is_spent and allowance.pays(cost)
                if not (is_paid or (least > 0 and cost <= self._largest_cost)):
                    continue
                least, is_spent = least - 1, not is_paid
            yield sizes


def is_right_on_new_values(check: FileCheck, sizes: Sizes) -> bool | None:
    """Try the file on a probe that is not kept. Return None if the model rejects the sizes."""
    if (probe := check.prober.make_random(sizes)) is None:
        return None
    is_right = check.seems_right(probe)
    del check.verdicts[probe]
    return is_right


def _allowed_sizes(axis: Axis, traced: int) -> range:
    """Return the sizes of an axis. One without a maximum is cut off well past the traced size."""
    step = axis.multiple
    end = max(4 * traced, traced + _DENSE_RUNS * step) if axis.max is None else axis.max
    return multiples_between(axis.min, end, step)


def allows(axis: Axis, size: int) -> bool:
    is_inside = axis.min <= size and (axis.max is None or size <= axis.max)
    return is_inside and size % axis.multiple == 0


class _AxisSearch:
    """Moves one axis, with all others at their traced sizes."""

    def __init__(self, trials: _SizeTrials, prober: Prober, name: str) -> None:
        self._trials, self._base, self._name = trials, prober.base, name
        self._traced = self._base[name]
        self._thresholds = set().union(*prober.size_lines[name].values())

    def outcomes(self, axis: Axis | None = None) -> dict[int, bool]:
        """Return whether the file is right at each size that was run, and that `axis` allows."""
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
        """Return the sizes around the traced one, up to the nearest wrong size on each side.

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
        """Return the outcomes past `start`, or past the traced size, from near to far."""
        origin = self._traced if start is None else start
        past = [item for item in self.outcomes(axis).items() if (item[0] - origin) * direction > 0]
        return sorted(past, reverse=direction < 0)

    def _has_threshold(self, last_right: int, first_wrong: int) -> bool:
        low, high = sorted((last_right, first_wrong))
        return any(low <= size <= high for size in self._thresholds)

    def _last_right_size(self, axis: Axis, wrong: int) -> int:
        def is_right(steps: int) -> bool | None:
            return self._trials.is_right(self._at(steps * axis.multiple))

        steps, _ = find_boundary(self._traced // axis.multiple, wrong // axis.multiple, is_right)
        return steps * axis.multiple

    def _try_past(self, axis: Axis, bound: int, direction: int) -> None:
        """Try near and far sizes past a bound. A strided model is wrong in runs of neighbours."""
        steps = bound // axis.multiple
        far = [round(steps * share) for share in (0.55, 0.3, 0.15, 0.8)]
        offsets = [*_STEPS_PAST_A_BOUND[:3], *far, *_STEPS_PAST_A_BOUND[3:]]
        self._run(axis, [bound + direction * n * axis.multiple for n in offsets])

    def _is_right_inside(self, axis: Axis, must_be_dense: bool) -> bool:
        allowed = _allowed_sizes(axis, self._traced)
        # In a random order, whatever part the budget pays for is spread over the whole range.
        sizes = random.Random(0).sample(allowed, min(len(allowed), _MOST_RUNS))
        priority = Priority.BOUND if must_be_dense else Priority.SWEEP
        for inside in self._trials.affordable(map(self._at, sizes), priority):
            if self._trials.is_right(inside) is False:
                return False
        outcomes = self.outcomes(axis)
        is_dense = len(outcomes) >= min(_DENSE_RUNS, len(allowed))
        return all(outcomes.values()) and (is_dense or not must_be_dense)

    def _repeats(self, axis: Axis, period: int) -> bool:
        """Return whether the remainder by `period` decides where the file is wrong."""
        by_distance = sorted(self.outcomes().items(), key=lambda item: abs(item[0] - self._traced))
        wrong = [size for size, is_right in by_distance if size and not is_right][:3]
        if not wrong or any(size % period == 0 for size in wrong):
            return False
        for size in wrong:
            others = [size + count * period for count in (1, -1, 2, -2, 3, 5)]
            # Below one period, broadcasting and padding make exceptions.
            outcomes = self._run(axis, [other for other in others if other > period])
            if len(outcomes) < 2 or any(outcomes):
                return False
        # A range that stops before the next multiple would be the traced size in disguise.
        neighbours = self._run(axis, [self._traced + period, self._traced - period])
        return any(neighbours)

    def _run(self, axis: Axis, sizes: Sequence[int]) -> list[bool]:
        wanted = [self._at(size) for size in dict.fromkeys(sizes) if allows(axis, size)]
        outcomes = map(self._trials.is_right, self._trials.affordable(wanted))
        return [outcome for outcome in outcomes if outcome is not None]

    def _at(self, size: int) -> Sizes:
        return self._base | {self._name: size}


@dataclass(frozen=True)
class _BoxSearch:
    """Moves all axes at once, and cuts their ranges where every size beyond is wrong."""

    trials: _SizeTrials
    base: Sizes

    def wrong_sizes_in(self, box: dict[str, Axis]) -> Sizes | None:
        """Return a known failure, or else one at a corner of the box or at a random point in it."""
        for sizes, is_right in self.trials.known():
            if not is_right and all(allows(box[name], size) for name, size in sizes.items()):
                return sizes
        allowed = {name: _allowed_sizes(axis, self.base[name]) for name, axis in box.items()}
        generator = random.Random(0)
        # The corner of the axes that have a maximum is far cheaper than that of all axes.
        bounded = {name: sizes[-1] for name, sizes in allowed.items() if box[name].max is not None}
        points = [self.base | bounded, {name: sizes[0] for name, sizes in allowed.items()}]
        for _ in range(_DENSE_RUNS):
            points.append({name: generator.choice(sizes) for name, sizes in allowed.items()})
        affordable = self.trials.affordable(points)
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

        good, bad = find_boundary(0, steps, lambda step: self.trials.is_right(point(step)))
        further = [point(bad + offset) for offset in (bad // 2 + 4, *_STEPS_PAST_A_BOUND)]
        allowed = [p for p in further if all(allows(declared[name], p[name]) for name in p)]
        outside = list(map(self.trials.is_right, self.trials.affordable(allowed, least=4)))
        if any(outside) or outside.count(False) < 3:
            return None
        last = point(good)
        return box | {
            name: replace(box[name], max=last[name])
            if distance > 0
            else replace(box[name], min=last[name])
            for name, distance in moved.items()
        }

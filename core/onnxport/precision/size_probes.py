"""The inputs on which the gate compares values across the range of each axis.

They have the sizes of the verification, and sizes that double from there to the end of each axis.
The gate holds all tensors of a run at once, so it has a smaller budget than the verification.

Noise would be unfair to an int8 file whose ranges come from real samples. So where there are
samples, these inputs are the calibration samples, cropped or joined end to end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._support import context
from onnxport.building.inputs.plan import Plan, nearest_allowed
from onnxport.building.inputs.syntax import format_sizes
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe, ProbeSet
from onnxport.probing.sizes import SizeSurvey
from onnxport.result import AxisInfo, ProbeKind
from onnxport.spec import Array, Axis, Feed, Input, Sizes

_BUDGET = 5e8
"""The most elements that the float tensors of one run may hold, on the way to a declared end."""
_OPEN_BUDGET = 1e8
"""The same for an axis without an end."""
_CHEAP = 1e7
_INPUTS_AT_A_CHEAP_SIZE = 3
_OPEN_BATCH, _OPEN_LENGTH, _OPEN_SIDE = 16, 8192, 1024
"""How far an axis without an end is followed: a batch, a sequence, and one of several sides."""
_LARGEST_BATCH, _BATCH_VALUES = 1024, 2**18
"""The most rows and input values in one batch of held-out samples."""


@dataclass(frozen=True)
class SizeProbes:
    by_size: list[list[Probe]]
    """The probes at each size, smallest first."""
    noise: list[Probe]
    """The verification's other probes. On these, only a failure, a shape or a NaN counts."""
    batches: Sequence[Probe] = ()
    """The held-out samples, joined into large batches. They must pass the gate as they do alone."""

    @property
    def all(self) -> list[Probe]:
        return [probe for probes in self.by_size for probe in probes]

    def sizes(self) -> dict[str, list[int]]:
        probes = self.all
        names = probes[0].sizes if probes else ()
        return {name: sorted({probe.sizes[name] for probe in probes}) for name in names}


def probe_sizes(
    baseline: Baseline, samples: Sequence[Probe], cost_of: Callable[[Feed], float]
) -> SizeProbes:
    """`cost_of` runs the float32 graph, and counts the elements of its tensors."""
    context.progress("Probing the ends of each axis")
    maker = _Maker(ProbeSet(baseline.probes.model, baseline.probes.store), baseline, samples)
    survey = baseline.survey
    noise = [
        probe
        for probe in baseline.probes
        if probe.kind in (ProbeKind.VALUES, ProbeKind.SIZE)
        and (survey.estimate(probe.sizes) <= _BUDGET or _is_affordable(probe, survey, cost_of))
    ]
    for probe in noise:
        if probe.kind is ProbeKind.SIZE:
            maker.at(probe.sizes)
            if survey.estimate(probe.sizes) <= _CHEAP:
                maker.repeat(probe.sizes)

    infos, batches = baseline.axis_infos(), _batch_axes(survey)
    sides = [info.name for info in infos if info.name not in batches]
    # A long sequence is affordable in the smallest batch.
    start = survey.base | {i.name: max(i.min, 1) for i in infos if i.name in batches}
    if not maker.at(start):
        start = survey.base
    ends = {}
    for info in infos:
        end = _end(info, survey.base[info.name], sides)
        budget = _BUDGET if info.max else _OPEN_BUDGET
        ends[info.name] = _climb(maker, start, info, end, budget, cost_of)
    _probe_corner(maker, start, {name: ends[name] for name in sides}, cost_of)
    by_size = sorted(maker.made.values(), key=lambda same: survey.plan.elements(same[0].sizes))
    # Without samples, the probes at each size are noise already.
    return SizeProbes(by_size, [p for p in noise if samples or p.kind is ProbeKind.VALUES])


def in_batches(baseline: Baseline, held_out: Sequence[Probe]) -> list[Probe]:
    """Join the samples into large batches, as tables and time series are usually scored.

    Dynamic int8 has one scale for a whole batch, so one row with a large value coarsens all others.
    """
    plan, names = baseline.survey.plan, _batch_axes(baseline.survey)
    if len(names) != 1 or not any(map(holds_columns, plan.specs)):
        return []
    (info,) = [info for info in baseline.axis_infos() if info.name == names[0]]
    alike: dict[str, list[Probe]] = {}
    for probe in held_out:
        alike.setdefault(format_sizes({**probe.sizes, info.name: 1}), []).append(probe)
    made = ProbeSet(baseline.probes.model, baseline.probes.store)
    for probes in alike.values():
        row = plan.elements({**probes[0].sizes, info.name: 1})
        rows = min(info.max or _LARGEST_BATCH, _LARGEST_BATCH, _BATCH_VALUES // max(row, 1))
        count = max(rows // max(1, *(probe.sizes[info.name] for probe in probes)), 1)
        for start in range(0, len(probes), count):
            if len(group := probes[start : start + count]) > 1:
                sizes = {**group[0].sizes, info.name: sum(p.sizes[info.name] for p in group)}
                made.add(ProbeKind.SIZE, format_sizes(sizes), sizes, _resized(group, plan, sizes))
    return made.probes


def holds_columns(spec: Input) -> bool:
    """Whether the input is a table or a series, whose columns may have any scale."""
    return "float" in spec.dtype and len(spec.shape) <= 3 and spec.pixels is None


def _is_affordable(probe: Probe, survey: SizeSurvey, cost_of: Callable[[Feed], float]) -> bool:
    """Twice the example is always run, however large the model is."""
    is_near = all(size <= 2 * survey.base[name] for name, size in probe.sizes.items())
    return is_near or cost_of(probe.feed) <= _BUDGET


def _batch_axes(survey: SizeSurvey) -> list[str]:
    """The axes of that name, or else one that only stands first, in front of other free axes."""
    if named := [name for name in survey.axes if "batch" in name.lower()]:
        return named
    inner = survey.non_batch_axes()
    first = [name for name in survey.axes if name not in inner]
    return first if inner and len(first) == 1 else []


def _end(info: AxisInfo, example: int, sides: list[str]) -> int:
    if info.max is not None:
        return info.max
    if info.name not in sides:
        return max(_OPEN_BATCH, 2 * example)
    return max(_OPEN_LENGTH if len(sides) == 1 else _OPEN_SIDE, 4 * example)


def _climb(
    maker: _Maker,
    start: Sizes,
    info: AxisInfo,
    end: int,
    budget: float,
    cost_of: Callable[[Feed], float],
) -> int:
    """Double one axis up to its end or the budget, and return the largest size that was run.

    Each step's cost is foretold from the last two, since attention turns quadratic only late.
    """
    name, size = info.name, start[info.name]
    end = nearest_allowed(Axis(name, min=info.min, max=end, multiple=info.multiple), end)
    first = maker.at(start)
    cost, power = cost_of(first.feed) if first else 0.0, 1.0
    while size < end:
        target = min(max(2 * size, info.multiple), end)
        if cost * (target / max(size, 1)) ** power > budget:
            _tell_limit(maker, info, end, "larger sizes are too costly to run")
            break
        if not (probe := maker.at(start | {name: target})):
            _tell_limit(maker, info, end, f"the model rejects the input made for {target}")
            break
        new_cost = cost_of(probe.feed)
        if cost and new_cost and size:
            power = max(math.log(new_cost / cost) / math.log(target / size), 1)
        size, cost = target, new_cost
        if cost <= _CHEAP:
            maker.repeat(probe.sizes)
    return size


def _tell_limit(maker: _Maker, info: AxisInfo, end: int, reason: str) -> None:
    reached = max((same[0].sizes[info.name] for same in maker.made.values()), default=0)
    # Nothing was promised about an open batch, and the summary shows how far it was followed.
    if reached < end and (info.max or info.name not in _batch_axes(maker.baseline.survey)):
        context.caveat(
            f"The gate compared values up to {info.name}={reached}, not {end}: {reason}."
        )


def _probe_corner(
    maker: _Maker, start: Sizes, ends: Sizes, cost_of: Callable[[Feed], float]
) -> None:
    """Grow all sides together, since a count of pixels is largest only there."""
    sides, sizes = list(ends), start
    while len(sides) > 1 and (probe := maker.at(sizes)):
        larger = sizes | {name: min(2 * sizes[name], ends[name]) for name in sides}
        growth = math.prod(larger[name] / max(sizes[name], 1) for name in sides)
        is_declared = all(maker.plan.axes[name].max for name in sides)
        budget = _BUDGET if is_declared else _OPEN_BUDGET
        if larger == sizes:
            return
        # Attention over the pixels grows with the square of their number, at least in part.
        if cost_of(probe.feed) * growth**1.5 > budget:
            if is_declared:
                reached = format_sizes({name: sizes[name] for name in sides})
                context.caveat(
                    f"With all sides grown together, the gate compared values up to {reached}: "
                    "larger sizes are too costly to run."
                )
            return
        sizes = larger


@dataclass
class _Maker:
    probes: ProbeSet
    """A set of its own, so that the verification's record stays as it is."""
    baseline: Baseline
    samples: Sequence[Probe]
    made: dict[tuple[int, ...], list[Probe]] = field(default_factory=dict)
    _turns: Iterator[int] = field(default_factory=itertools.count)

    @property
    def plan(self) -> Plan:
        return self.baseline.survey.plan

    def at(self, sizes: Sizes) -> Probe | None:
        if self._key(sizes) not in self.made:
            self._add(sizes)
        return self.made.get(self._key(sizes), [None])[0]

    def repeat(self, sizes: Sizes) -> None:
        for _ in range(_INPUTS_AT_A_CHEAP_SIZE - len(self.made.get(self._key(sizes), []))):
            self._add(sizes)

    def _key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[name] for name in self.plan.axes)

    def _add(self, sizes: Sizes) -> None:
        label = format_sizes(sizes)
        for feed in self._feeds(sizes):
            if probe := self.probes.add(ProbeKind.SIZE, label, sizes, feed):
                self.probes.remove(probe)
                keep = self.probes.store.keep
                stored = replace(probe, feed=keep(feed), expected=keep(probe.expected))
                self.made.setdefault(self._key(sizes), []).append(stored)
                return

    def _feeds(self, sizes: Sizes) -> Iterator[Feed]:
        """Noise comes second, for a model that rejects cropped samples, as a graph network may."""
        usable = [probe for probe in self.samples if all(probe.sizes.values())]
        if usable:
            turn = next(self._turns) % len(usable)
            yield _resized([*usable[turn:], *usable[:turn]], self.plan, sizes)
        yield self.baseline.probes.draw(sizes)


def _resized(samples: Sequence[Probe], plan: Plan, sizes: Sizes) -> Feed:
    """Successive samples are joined along the axis that grows most, and mirrored on the others."""
    if not sizes:
        return samples[0].feed
    longest = max(sizes, key=lambda name: sizes[name] / samples[0].sizes[name])
    pieces, length = [samples[0]], samples[0].sizes[longest]
    while length < sizes[longest]:
        pieces.append(samples[len(pieces) % len(samples)])
        length += pieces[-1].sizes[longest]
    feed = []
    for index, (names, shape) in enumerate(
        zip(plan.declared_shapes(), plan.shapes(sizes), strict=True)
    ):
        array = samples[0].feed[index]
        if names.count(longest) == 1:
            axis = names.index(longest)
            arrays = [piece.feed[index] for piece in pieces]
            array = np.concatenate(
                [_fitted(a, (*shape[:axis], a.shape[axis], *shape[axis + 1 :])) for a in arrays],
                axis,
            )
        feed.append(_fitted(array, shape))
    return tuple(feed)


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    cropped = np.asarray(array[tuple(slice(size) for size in shape)])
    if cropped.shape == shape:
        return cropped.copy()
    missing = [(0, size - has) for size, has in zip(shape, cropped.shape, strict=True)]
    return np.pad(cropped, missing, "symmetric")

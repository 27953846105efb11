"""Chooses the inputs of the gate, and runs the model on them. Nothing else here makes a probe.

There are three kinds: the samples, of which some calibrate and choose among the trials, and the
others are held out; the user's example; and inputs across the range of each axis.

The last have the sizes of the verification, and sizes that double from there to the end of each
axis. The gate holds all tensors of a run at once, so it has a smaller budget than the verification.
Noise would be unfair to an int8 file whose ranges come from real samples. So where there are
samples, these inputs are the calibration samples, cropped or joined end to end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from onnxport._support import context
from onnxport.building.inputs.draw import (
    ENOUGH_ROWS,
    drawing_like_example,
    example_feed,
    is_placeholder,
)
from onnxport.building.inputs.plan import Plan, nearest_allowed
from onnxport.building.inputs.samples import Sample, as_samples
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import InputError
from onnxport.precision.fp16 import LARGEST
from onnxport.probing.prober import Probe, Prober
from onnxport.result import AxisInfo, ProbeKind
from onnxport.spec import Array, Axis, Feed, Input, Sizes

EXAMPLE = "the example"
_MAX_CALIBRATION = 128
_FEWEST_FILES = 4
_ENOUGH = 50
_FEWEST_IN_A_PART, _MOST_CHOOSING = 16, 512
"""With fewer on either side, the held-out samples must choose as well."""
_GENERATED = 32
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
_PROBES_PER_PATH = 2


@dataclass(frozen=True)
class Split:
    calibration: list[Probe]
    """These also rank the layers."""
    held_out: list[Probe]
    is_generated: bool = False
    choosing: Sequence[Probe] = ()
    """These choose among the trials. Those of the calibration are among them."""
    is_by_user: bool = False
    """Whether the user set the held-out samples apart, so that they may be of another kind."""


@dataclass(frozen=True)
class SizeProbes:
    """The inputs at sizes that the samples do not have."""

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


@dataclass(frozen=True)
class Example:
    probes: Sequence[Probe] = ()
    """The example as it was given, or in parts if the file takes no batch of its size."""
    is_varied: bool = False
    """Whether it has enough real rows for an r2 against its own variance."""


@dataclass(frozen=True)
class GateInputs:
    split: Split
    sized: SizeProbes
    example: Example
    choosing_batches: Sequence[Probe] = ()

    def for_choosing(self) -> GateInputs:
        """Return the same inputs, with the samples that choose in place of the held-out ones."""
        split = replace(self.split, held_out=list(self.split.choosing))
        return GateInputs(split, replace(self.sized, batches=self.choosing_batches), self.example)


def gather_inputs(
    prober: Prober,
    split: Split,
    paths: Sequence[Sequence[Probe]],
    method: str,
    cost_of: Callable[[Feed], float],
) -> GateInputs:
    """Add the example and the other sizes to the samples.

    `paths` has the verification's probes for each path through the model's branches. `cost_of` runs
    the float32 graph, and counts the elements of its tensors.
    """
    context.progress("Probing the ends of each axis")
    is_noise = split.is_generated and not prober.model.plan.tensors
    sweep = _SizeSweep(prober, [] if is_noise else split.calibration, cost_of)
    sized = _with_each_path(sweep.run(), paths, is_fp16=method == "fp16")
    example = _example(prober, is_calibrated=method == "static")
    if method != "dynamic":
        return GateInputs(split, sized, example)
    sized = replace(sized, batches=sweep.in_batches(split.held_out))
    # A miss in a batch has no score, so there is no telling it from samples that are harder.
    choosing = () if split.is_by_user else sweep.in_batches(split.choosing)
    return GateInputs(split, sized, example, choosing)


def _own_probes(prober: Prober) -> Prober:
    """Return a prober without probes, so that the verification's record stays as it is."""
    return Prober(prober.model, prober.store)


def count_samples(probes: Sequence[Probe]) -> int:
    return sum(probe.sample.count if probe.sample else 1 for probe in probes)


def holds_columns(spec: Input) -> bool:
    """Tell whether the input is a table or a series, whose columns may have any scale."""
    return "float" in spec.dtype and len(spec.shape) <= 3 and spec.pixels is None


def split_samples(prober: Prober, samples: list[Sample], held_out: list[Sample]) -> Split:
    """Split the samples, unless the user has. Without any, generate some."""
    if not samples and not held_out:
        return _generated(prober)
    probe_of = {probe.sample: probe for probe in prober}
    rng = np.random.default_rng(prober.model.seed)
    further, is_by_user = list[Sample](), bool(samples and held_out)
    if not is_by_user:
        samples, held_out = _divided(samples or held_out, rng, 4, _MAX_CALIBRATION)
        further, others = _divided(held_out, rng, 3, _MOST_CHOOSING - len(samples))
        if min(_count([*samples, *further]), _count(others)) < _FEWEST_IN_A_PART:
            further = []
        else:
            held_out = others
    can_choose = bool(further) or min(_count(samples), _count(held_out)) >= _FEWEST_IN_A_PART
    # Copies of one image count once, and not at all if calibration has seen it.
    seen, fresh = {row for sample in (*samples, *further) for row in sample.row_hashes()}, []
    for sample in held_out:
        if seen.isdisjoint(rows := sample.row_hashes()):
            fresh.append(sample)
            seen |= rows
    if len(fresh) < 2:
        raise InputError(
            "Too few samples are left for the gate: it needs some that calibration has not seen.",
            f"Give more, and different ones; {_ENOUGH} held out is a fair start. One array counts "
            "as several samples only if its first axis is named batch, as by --dynamic 0=batch",
        )
    order = rng.permutation(len(samples))
    calibration, choosing = (
        [probe_of[samples[i]] for i in sorted(order[:most])]
        for most in (_MAX_CALIBRATION, _MOST_CHOOSING if can_choose else 0)
    )
    choosing += [probe_of[sample] for sample in further]
    parts = Split(calibration, [probe_of[sample] for sample in fresh], False, choosing, is_by_user)
    if count_samples(parts.held_out) < _ENOUGH:
        context.notice(f"With under {_ENOUGH} samples held out, the gate's figure is rough.")
    return parts


def _count(samples: Sequence[Sample]) -> int:
    return sum(sample.count for sample in samples)


def _divided(
    samples: list[Sample], rng: np.random.Generator, shares: int, most: int
) -> tuple[list[Sample], list[Sample]]:
    """Set one of so many shares aside: whole files if it can, as their patches are alike."""
    by_file = len({sample.label for sample in samples}) >= _FEWEST_FILES
    keys = [sample.label if by_file else str(index) for index, sample in enumerate(samples)]
    shuffled = rng.permutation(sorted(set(keys)))
    chosen = set(shuffled[: min(-(-len(shuffled) // shares), max(most, 0))])
    return (
        [sample for key, sample in zip(keys, samples, strict=True) if key in chosen],
        [sample for key, sample in zip(keys, samples, strict=True) if key not in chosen],
    )


def _generated(prober: Prober) -> Split:
    context.notice("The gate ran on generated inputs. Give --samples for a figure on real ones.")
    model, made = prober.model, _own_probes(prober)
    like_example = drawing_like_example(model.plan)

    def add(feed: Feed) -> Probe | None:
        return made.add(ProbeKind.VALUES, "generated", model.sizes, feed)

    for number in range(_GENERATED + _GENERATED // 4):
        # A model may reject columns that were drawn apart, such as an end before its start.
        if not (model.plan.tensors and add(like_example(model.sizes, (model.seed, number, 1)))):
            add(prober.draw(model.sizes))
    probes = list(made)
    if not (fifth := len(probes) // 5):
        raise InputError(
            "The model rejects most generated inputs.", "Give real ones with --samples."
        )
    return Split(probes[:fifth], probes[fifth:], is_generated=True)


def _example(prober: Prober, is_calibrated: bool) -> Example:
    """Run the model on the example, if there is one. `is_calibrated` stands for static int8."""
    model = prober.model
    if (feed := example_feed(model.plan, model.seed)) is None:
        return Example()
    is_real = not is_placeholder(model.plan)
    if is_calibrated and not is_real:
        context.caveat(
            "The example is noise or a constant, and static int8 takes its ranges from the "
            "samples, so the gate left it out."
        )
        return Example()
    # The user may have narrowed an axis so that the example no longer fits.
    with suppress(InputError):
        made, samples = _own_probes(prober), list(as_samples(EXAMPLE, feed, model.plan))
        for sample in samples:
            made.add_sample(sample)
        rows = {row for sample in samples for row in sample.row_hashes()}
        return Example(list(made), is_real and len(rows) >= ENOUGH_ROWS)
    context.caveat("The example does not fit the file's inputs, so the gate left it out.")
    return Example()


def _with_each_path(
    sized: SizeProbes, paths: Sequence[Sequence[Probe]], is_fp16: bool
) -> SizeProbes:
    """Add probes for the paths that the others do not take.

    They are unlike real data. So for int8 only a failure, a shape or a NaN counts.
    """
    if len(paths) < 2:
        return sized
    context.caveat(
        "The gate's figures hold for the paths that its inputs take. Give --samples for each "
        "path that matters."
    )
    rare = [probes for probes in paths if not any(probe in sized.noise for probe in probes)]
    groups = [list(filter(_fits_fp16, probes))[:_PROBES_PER_PATH] for probes in rare]
    if is_fp16:
        return replace(sized, by_size=[*sized.by_size, *filter(None, groups)])
    return replace(sized, noise=[*sized.noise, *(probe for group in groups for probe in group)])


def _fits_fp16(probe: Probe) -> bool:
    arrays = (*probe.feed, *probe.expected)
    return all((np.abs(array) <= LARGEST).all() for array in arrays if array.dtype.kind == "f")


class _SizeSweep:
    """Makes probes from the example's sizes to the end of each axis, as far as the budget goes."""

    def __init__(
        self, prober: Prober, samples: Sequence[Probe], cost_of: Callable[[Feed], float]
    ) -> None:
        self._prober, self._samples, self._cost_of = prober, samples, cost_of
        self._plan, self._base, self._estimate = prober.model.plan, prober.base, prober.estimate
        self._axes = prober.axis_infos()
        self._batch_axes = _batch_axes(list(prober.axes), prober.non_batch_axes)
        self._sides = [axis.name for axis in self._axes if axis.name not in self._batch_axes]
        self._made: dict[tuple[int, ...], list[Probe]] = {}
        self._costs: dict[Probe, float] = {}
        self._turns = itertools.count()

    def run(self) -> SizeProbes:
        kinds = (ProbeKind.VALUES, ProbeKind.SIZE)
        noise = [p for p in self._prober if p.kind in kinds and self._is_affordable(p)]
        for probe in noise:
            if probe.kind is ProbeKind.SIZE:
                self._at(probe.sizes)
                if self._estimate(probe.sizes) <= _CHEAP:
                    self._repeat(probe.sizes)

        # A long sequence is affordable in the smallest batch.
        start = self._base | {
            a.name: max(a.min, 1) for a in self._axes if a.name in self._batch_axes
        }
        if not self._at(start):
            start = self._base
        ends = {axis.name: self._grow_one_axis(start, axis) for axis in self._axes}
        self._grow_all_sides(start, ends)
        by_size = sorted(self._made.values(), key=lambda same: self._plan.elements(same[0].sizes))
        # Without samples, the probes at each size are noise already.
        return SizeProbes(
            by_size, [p for p in noise if self._samples or p.kind is ProbeKind.VALUES]
        )

    def in_batches(self, held_out: Sequence[Probe]) -> list[Probe]:
        """Join the samples into large batches, as tables and time series are usually scored.

        Dynamic int8 has one scale for a whole batch, so one row's large value coarsens all others.
        """
        plan = self._plan
        if len(self._batch_axes) != 1 or not any(map(holds_columns, plan.specs)):
            return []
        (axis,) = [axis for axis in self._axes if axis.name in self._batch_axes]
        alike: dict[str, list[Probe]] = {}
        for probe in held_out:
            alike.setdefault(format_sizes({**probe.sizes, axis.name: 1}), []).append(probe)
        made = _own_probes(self._prober)
        for probes in alike.values():
            row = plan.elements({**probes[0].sizes, axis.name: 1})
            rows = min(axis.max or _LARGEST_BATCH, _LARGEST_BATCH, _BATCH_VALUES // max(row, 1))
            count = max(rows // max(1, *(probe.sizes[axis.name] for probe in probes)), 1)
            for start in range(0, len(probes), count):
                if len(group := probes[start : start + count]) > 1:
                    sizes = {**group[0].sizes, axis.name: sum(p.sizes[axis.name] for p in group)}
                    made.add(
                        ProbeKind.SIZE, format_sizes(sizes), sizes, _resized(group, plan, sizes)
                    )
        return list(made)

    def _is_affordable(self, probe: Probe) -> bool:
        """Tell whether a probe is within the budget. Up to twice the example always is."""
        is_near = all(size <= 2 * self._base[name] for name, size in probe.sizes.items())
        return is_near or self._estimate(probe.sizes) <= _BUDGET or self._cost(probe) <= _BUDGET

    def _end_of(self, axis: AxisInfo) -> int:
        example = self._base[axis.name]
        if axis.max is not None:
            end = axis.max
        elif axis.name in self._batch_axes:
            end = max(_OPEN_BATCH, 2 * example)
        else:
            end = max(_OPEN_LENGTH if len(self._sides) == 1 else _OPEN_SIDE, 4 * example)
        return nearest_allowed(Axis(axis.name, min=axis.min, max=end, multiple=axis.multiple), end)

    def _grow_one_axis(self, start: Sizes, axis: AxisInfo) -> int:
        """Double an axis up to its end or the budget, and return the largest size that was run.

        Each step's cost is foretold from the last two, since attention turns quadratic only late.
        """
        size, end = start[axis.name], self._end_of(axis)
        first = self._at(start)
        cost, power = self._cost(first) if first else 0.0, 1.0
        while size < end:
            target = min(max(2 * size, axis.multiple), end)
            if cost * (target / max(size, 1)) ** power > (_BUDGET if axis.max else _OPEN_BUDGET):
                self._tell_limit(axis, "larger sizes are too costly to run")
                break
            if not (probe := self._at(start | {axis.name: target})):
                self._tell_limit(axis, f"the model rejects the input made for {target}")
                break
            new_cost = self._cost(probe)
            if cost and new_cost and size:
                power = max(math.log(new_cost / cost) / math.log(target / size), 1)
            size, cost = target, new_cost
            if cost <= _CHEAP:
                self._repeat(probe.sizes)
        return size

    def _tell_limit(self, axis: AxisInfo, reason: str) -> None:
        reached = max((same[0].sizes[axis.name] for same in self._made.values()), default=0)
        # Nothing was promised about an open batch, and the summary shows how far it was followed.
        if reached < (end := self._end_of(axis)) and (axis.max or axis.name in self._sides):
            context.caveat(
                f"The gate compared values up to {axis.name}={reached}, not {end}: {reason}."
            )

    def _grow_all_sides(self, sizes: Sizes, ends: Sizes) -> None:
        """Double all sides together, since a count of pixels is largest only in that corner."""
        sides = self._sides
        is_declared = all(self._plan.axes[name].max for name in sides)
        while len(sides) > 1 and (probe := self._at(sizes)):
            larger = sizes | {name: min(2 * sizes[name], ends[name]) for name in sides}
            if larger == sizes:
                return
            growth = math.prod(larger[name] / max(sizes[name], 1) for name in sides)
            # Attention over the pixels grows with the square of their number, at least in part.
            if self._cost(probe) * growth**1.5 > (_BUDGET if is_declared else _OPEN_BUDGET):
                if is_declared:
                    reached = format_sizes({name: sizes[name] for name in sides})
                    context.caveat(
                        f"With all sides grown together, the gate compared values up to {reached}: "
                        "larger sizes are too costly to run."
                    )
                return
            sizes = larger

    def _cost(self, probe: Probe) -> float:
        if probe not in self._costs:
            self._costs[probe] = self._cost_of(probe.feed)
        return self._costs[probe]

    def _at(self, sizes: Sizes) -> Probe | None:
        """Return the first probe at these sizes, or None if the model rejects them."""
        if self._key(sizes) not in self._made:
            self._add(sizes)
        return self._made.get(self._key(sizes), [None])[0]

    def _repeat(self, sizes: Sizes) -> None:
        for _ in range(_INPUTS_AT_A_CHEAP_SIZE - len(self._made.get(self._key(sizes), []))):
            self._add(sizes)

    def _key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[name] for name in self._plan.axes)

    def _add(self, sizes: Sizes) -> None:
        probes = _own_probes(self._prober)
        for feed in self._feeds(sizes):
            if probe := probes.add(ProbeKind.SIZE, format_sizes(sizes), sizes, feed):
                keep = probes.store.keep
                on_disk = replace(probe, feed=keep(feed), expected=keep(probe.expected))
                self._made.setdefault(self._key(sizes), []).append(on_disk)
                return

    def _feeds(self, sizes: Sizes) -> Iterator[Feed]:
        """Yield resized samples, and then noise for a model that rejects them, as a GNN may."""
        usable = [probe for probe in self._samples if all(probe.sizes.values())]
        if usable:
            turn = next(self._turns) % len(usable)
            yield _resized([*usable[turn:], *usable[:turn]], self._plan, sizes)
        yield self._prober.draw(sizes)


def _batch_axes(names: list[str], inner: list[str]) -> list[str]:
    """Return the axes that only stand first and are named batch, or else the only such one."""
    if named := [name for name in names if "batch" in name.lower() and name not in inner]:
        return named
    first = [name for name in names if name not in inner]
    return first if inner and len(first) == 1 else []


def _resized(samples: Sequence[Probe], plan: Plan, sizes: Sizes) -> Feed:
    """Join samples along the axis that grows most, and crop or mirror them on the others."""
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

"""The prober: it runs the model, and owns the probes that every file is tried on.

A probe is a set of inputs with the model's own outputs. Any stage may ask for one at further sizes.
It then stays, so that a size at which one file was suspect is also tried on the next.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from onnxport._support.arrays import ArrayStore
from onnxport._torch import capture
from onnxport._torch.fake import CannotFake, ShapesOnly
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.building.inputs.samples import Sample
from onnxport.building.inputs.syntax import format_sizes
from onnxport.building.model.inference import seeded
from onnxport.building.model.location import Location
from onnxport.building.model.program import to_tensor
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.compare import Reruns
from onnxport.errors import InputError, brief
from onnxport.probing.budget import Priority
from onnxport.probing.input_values import resized_like
from onnxport.probing.reruns import with_every_result_moved, with_float64, with_last_bits_changed
from onnxport.probing.tie_breaks import with_other_tie_breaks, with_ties_as_wide_as_noise
from onnxport.probing.turn_limit import TurnLimit
from onnxport.result import AxisInfo, ProbeKind
from onnxport.spec import Array, Feed, Sizes

_GAINS = (1.0, 1.5, 0.6)
"""Successive probes scale their noise by these in turn, so that its spread is not a constant."""
_MOST_BYTES_IN_MEMORY = 2**20
_LARGEST_STRIDE = 128
_MAX_TRIES_NEAR_A_SIZE = 16
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "bad_alloc")
"""How torch words it on a CPU, where it raises a plain RuntimeError."""


@dataclass(frozen=True, eq=False)
class Probe:
    kind: ProbeKind
    label: str
    """For people only."""
    sizes: Sizes
    feed: Feed
    expected: Sequence[Array]
    output_shapes: list[tuple[int, ...]]
    sample: Sample | None = None

    @property
    def is_usual(self) -> bool:
        """Whether its values are noise or real data, and not chosen to be hard."""
        return self.kind not in (ProbeKind.EXTREME, ProbeKind.SPECIAL)

    @property
    def is_finite(self) -> bool:
        """Whether its inputs are free of NaN and infinity."""
        return all(np.isfinite(array).all() for array in self.feed)

    @property
    def has_finite_outputs(self) -> bool:
        return all(np.isfinite(output).all() for output in self.expected)


@dataclass(frozen=True)
class ShapeRun:
    """A run of the model on tensors that have a shape and no values."""

    sizes: Sizes
    output_shapes: Sequence[tuple[int, ...]]
    cost: int = 0
    """What a real run would cost."""


@dataclass(frozen=True)
class OutsideTurn:
    """Sizes outside the declared range, at which something that holds inside it stops holding."""

    axis: str
    sizes: Sizes
    can_be_run: bool


class TooLarge(Exception):
    """A size that has to be probed is beyond the budget, or beyond this machine's memory."""


class Prober:
    def __init__(self, model: PreparedModel, store: ArrayStore) -> None:
        self.model, self.store = model, store
        self.base, self.axes = model.sizes, model.plan.axes
        """The sizes of the example that the exporter gets, and the dynamic axes."""
        self.cost = 0.0
        """Of one run at those sizes, once it is measured."""
        self.growth: dict[str, float] = {}
        """Where it was measured, the power of an axis's size with which the cost grows."""
        self.templates: Sequence[Feed] = ()
        """Samples that take the place of ordinary noise, once they are set."""
        self.upper_limits: dict[str, int] = {}
        """The axes that can be verified only up to a size below their declared end."""
        self.size_lines: dict[str, dict[Location, set[int]]] = defaultdict(dict)
        """For each axis, the lines that read its size, and the sizes around their thresholds."""
        self.outside: list[OutsideTurn] = []
        self.unrun_ends: list[ShapeRun] = []
        """The ends of ranges that are too costly to run, so that only their shapes are known."""
        self.may_not_end = False
        """Whether values end a loop of the model, which some may never do."""
        self.caveats: list[str] = []
        """What could not be probed. That holds for every file, whichever attempt found it."""
        self._probes: list[Probe] = []
        self._rejections: list[tuple[Sizes, str]] = []
        self._out_of_memory: list[Sizes] = []
        self._shape_runs: dict[frozenset[tuple[str, int]], ShapeRun] = {}
        self._draws = itertools.count(1)
        self._reruns: dict[Probe, list[Iterator[list[Array]]]] = {}

    # The probes.

    def __iter__(self) -> Iterator[Probe]:
        """Yield each probe, with those that are added meanwhile."""
        return iter(self._probes)

    @property
    def first(self) -> Probe:
        return self._probes[0]

    @property
    def usual(self) -> list[Probe]:
        return [probe for probe in self._probes if probe.is_usual]

    def draw(self, sizes: Sizes, gain: float | None = None) -> Feed:
        """Return random inputs that no earlier call returned."""
        index = next(self._draws)
        noise = self.model.draw(sizes, index, gain or _GAINS[index % len(_GAINS)])
        return resized_like(noise, self.templates, index) if self.templates and not gain else noise

    def run(self, feed: Feed) -> list[Array]:
        """Return the outputs that the model gives on its first call, whatever has run since."""
        self.model.snapshot.restore()
        with seeded(self.model.seed), TurnLimit() if self.may_not_end else nullcontext():
            return self.model.run(feed)

    def make(
        self, kind: ProbeKind, label: str, sizes: Sizes, feed: Feed, sample: Sample | None = None
    ) -> Probe | None:
        """Return a probe without keeping it, or None if the model does not run on these inputs."""
        try:
            outputs = self.run(tuple(feed))
        except Exception as error:
            if not _is_out_of_memory(error):
                self._rejections.append((sizes, brief(error, 160)))
            elif sample or sizes == self.base:
                raise MemoryError from error
            else:
                self._note_out_of_memory(sizes)
            return None
        shapes = [output.shape for output in outputs]
        return Probe(kind, label, sizes, feed, self.stored(outputs, sample), shapes, sample)

    def stored(self, outputs: list[Array], sample: Sample | None) -> Sequence[Array]:
        """Move outputs to disk if they are large, or of a sample, since there may be thousands."""
        is_large = sum(output.nbytes for output in outputs) > _MOST_BYTES_IN_MEMORY
        return self.store.keep(outputs) if sample or is_large else outputs

    def make_random(self, sizes: Sizes) -> Probe | None:
        changed = format_sizes(sizes, unlike=self.base)
        kind = ProbeKind.SIZE if changed else ProbeKind.VALUES
        return self.make(kind, changed or "random values", sizes, self.draw(sizes))

    def keep(self, probe: Probe | None) -> Probe | None:
        """Make this one of the probes that every file is tried on."""
        if probe:
            self._probes.append(probe)
        return probe

    def add(self, kind: ProbeKind, label: str, sizes: Sizes, feed: Feed) -> Probe | None:
        return self.keep(self.make(kind, label, sizes, feed))

    def add_random(self, sizes: Sizes) -> Probe | None:
        return self.keep(self.make_random(sizes))

    def add_sample(self, sample: Sample) -> Probe:
        label = f"sample {sample.label}"
        probe = self.keep(self.make(ProbeKind.SAMPLE, label, sample.sizes, sample.feed, sample))
        if probe is None:
            raise InputError(
                f"The model rejects the {label}: {self.why_rejected(sample.sizes)}",
                "Check its values, or remove it.",
            )
        return probe

    def reruns(self, probe: Probe) -> Reruns:
        """Return the runs that show how far rounding alone moves the probe's outputs.

        Each is computed when it is first needed, and then kept for the next file to be checked.
        Those of samples are not kept, since there may be thousands.
        """
        runs = rerunning(self.model, probe.feed)
        if probe.sample:
            return Reruns(*runs)
        kept = self._reruns.setdefault(probe, runs)
        copies = []
        for index, source in enumerate(kept):
            kept[index], copy = itertools.tee(source)
            copies.append(copy)
        return Reruns(*copies)

    # Probes by size.

    def at(self, sizes: Sizes) -> Probe | None:
        """Return a probe at these sizes, made now if there is none. None if the model fails."""
        for probe in self._probes:
            if probe.sizes == sizes:
                return probe
        if self.why_rejected(sizes) or self.lacks_memory_for(sizes):
            return None
        return self.add_random(sizes)

    def require(self, sizes: Sizes) -> Probe | None:
        """Like `at`, but None only if the model rejects the sizes. Raises `TooLarge` otherwise."""
        probe = self.at(sizes) if self.affords(sizes, Priority.REQUIRED) else None
        if not (probe or self.affords(sizes, Priority.REQUIRED)):
            raise TooLarge
        return probe

    def nearest(self, name: str, target: float, start: Sizes | None = None) -> Probe | None:
        """Return a probe with one axis moved from `start` to the accepted size nearest `target`.

        A model that rejects sizes usually wants a multiple of its stride. The stride is not known,
        but it is a power of two or divides the example's size. So the candidates are the multiples
        of each such number that lie on either side of the target.
        """
        start, axis = start or self.base, self.axes[name]
        current = start[name]
        if nearest_allowed(axis, target) == current:
            return None
        strides = [
            n
            for n in range(1, _LARGEST_STRIDE + 1)
            if n.bit_count() == 1 or self.base[name] % n == 0
        ]
        multiples = {
            nearest_allowed(axis, (target // n + above) * n) for n in strides for above in (0, 1)
        }
        # A tiny target, such as a batch of 3, must not grow into a costly batch of 128.
        largest = max(4 * current, target + _LARGEST_STRIDE if target > 8 else target)
        candidates = [
            n for n in multiples if (n - current) * (target - current) > 0 and n <= largest
        ]
        candidates.sort(key=lambda size: (abs(size - target), size))
        for size in candidates[:_MAX_TRIES_NEAR_A_SIZE]:
            if probe := self.at(start | {name: size}):
                return probe
        return None

    def double_or_half(self, name: str, start: Sizes) -> Probe | None:
        size = start[name]
        other = self.nearest(name, size * 2, start) or self.nearest(name, size / 2, start)
        return other if other and other.sizes[name] and size else None

    def shapes_at(self, sizes: Sizes) -> ShapeRun:
        """Run the model on shapes alone, which costs the same at any size.

        Raises `CannotFake`, or else the error with which the model rejects these sizes.
        """
        if not self._runs_on_shapes:
            raise CannotFake
        if (key := frozenset(sizes.items())) not in self._shape_runs:
            self._shape_runs[key] = self._shape_run(sizes)
        return self._shape_runs[key]

    # The budget.

    def estimate(self, sizes: Sizes) -> float:
        """Return the cost of a run. Until measured, any axis but the batch counts as quadratic."""
        cost = self.cost
        for name, size in sizes.items():
            power = self.growth.get(name, 2 if name in self.non_batch_axes else 1)
            cost *= max(size / self.base[name], 1) ** power
        return cost

    def measure_growth(self, name: str, size: int, cost_ratio: float) -> None:
        """Note how much more a run costs with one axis at `size` than at the example's."""
        self.growth[name] = max(math.log(cost_ratio) / math.log(size / self.base[name]), 1)

    def affords(self, sizes: Sizes, priority: Priority) -> bool:
        return self.estimate(sizes) <= priority.limit and not self.lacks_memory_for(sizes)

    def lacks_memory_for(self, sizes: Sizes) -> bool:
        """Return whether memory ran out at these sizes, or at smaller ones."""
        return any(all(sizes[n] >= size for n, size in at.items()) for at in self._out_of_memory)

    # What the probes showed about the axes.

    @cached_property
    def non_batch_axes(self) -> list[str]:
        """The dynamic axes that stand anywhere but first in some input."""
        shapes = self.model.plan.declared_shapes()
        return [name for name in self.axes if any(name in shape[1:] for shape in shapes)]

    def why_rejected(self, sizes: Sizes) -> str:
        """Return the error that the model last raised at these sizes, or "" if it raised none."""
        return next((why for at, why in reversed(self._rejections) if at == sizes), "")

    def first_rejection(self, name: str) -> str:
        """Return the model's first error at another size of this axis than the example's."""
        return next((why for at, why in self._rejections if at[name] != self.base[name]), "")

    def sizes_tried(self, name: str) -> list[int]:
        return sorted({probe.sizes[name] for probe in self._probes})

    def sizes_rejected(self, name: str) -> list[int]:
        """Return the sizes that the model rejected while all other axes had the example's size."""
        rejected = (sizes for sizes, _ in self._rejections)
        alone = {sizes[name] for sizes in rejected if sizes | {name: self.base[name]} == self.base}
        return sorted(alone - set(self.sizes_tried(name)))

    def multiple_of(self, name: str) -> int:
        """Return the declared multiple, or a larger one if the model rejected sizes in between."""
        tried = self.sizes_tried(name)
        # A size of 1 is left out, since broadcasting can let it through where a multiple is needed.
        common = math.gcd(*(size for size in tried if size > 1)) or 1
        gaps = [size for size in self.sizes_rejected(name) if size > tried[0]]
        return common if any(size % common for size in gaps) else self.axes[name].multiple

    def end_axis_at(self, name: str, last: int) -> None:
        self.upper_limits[name] = min(last, self.upper_limits.get(name, last))

    def axis_infos(self) -> list[AxisInfo]:
        """Return each axis as declared, narrowed to the sizes that the model was seen to accept."""
        infos = []
        for name, axis in self.axes.items():
            tried, rejected = self.sizes_tried(name), self.sizes_rejected(name)
            multiple, high = self.multiple_of(name), self.upper_limits.get(name, axis.max)
            low = tried[0] if rejected and rejected[0] < tried[0] else axis.min
            infos.append(
                AxisInfo(name, low and max(multiple, low), high, multiple, tried, rejected)
            )
        return infos

    def _note_out_of_memory(self, sizes: Sizes) -> None:
        """Remember sizes that this machine cannot run. The model may well take them elsewhere."""
        self._out_of_memory.append(sizes)
        self.caveats.append(
            f"Memory ran out when the model ran at {format_sizes(sizes, unlike=self.base)}, so the "
            "file's values were not checked there."
        )

    @cached_property
    def _runs_on_shapes(self) -> bool:
        try:
            return self._shape_run(self.first.sizes).output_shapes == self.first.output_shapes
        except Exception:
            return False

    def _shape_run(self, sizes: Sizes) -> ShapeRun:
        model, mode = self.model, ShapesOnly()
        examples = [to_tensor(array) for array in self.first.feed]
        shapes = [
            (*shape, *example.shape[len(shape) :])  # A complex number is a pair.
            for shape, example in zip(model.plan.shapes(sizes), examples, strict=True)
        ]
        inputs = mode.inputs(shapes, [example.dtype for example in examples])
        model.snapshot.restore()
        try:
            # Libraries leave out their checks on values when they are told of a capture.
            with torch.no_grad(), capture.as_if_capturing(), mode:
                outputs = [tuple(output.shape) for output in model.program(*inputs)]
        finally:
            model.snapshot.restore()
        return ShapeRun(sizes, outputs, mode.cost)


def rerunning(model: PreparedModel, feed: Feed) -> list[Iterator[list[Array]]]:
    """Return the fields of `Reruns`."""
    kinds = (
        with_last_bits_changed,
        with_other_tie_breaks,
        with_every_result_moved,
        with_ties_as_wide_as_noise,
        with_float64,
    )
    return [kind(model, feed) for kind in kinds]


def find_boundary(good: int, bad: int, is_good: Callable[[int], object]) -> tuple[int, int]:
    """Bisect to the two neighbours between which `is_good` turns false, in either direction."""
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if is_good(middle) else (good, middle)
    return good, bad


def _is_out_of_memory(error: Exception) -> bool:
    is_of_torch = isinstance(error, RuntimeError) and any(t in str(error) for t in _OUT_OF_MEMORY)
    return is_of_torch or isinstance(error, MemoryError | torch.OutOfMemoryError)

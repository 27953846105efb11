"""Chooses the sizes at which a file is tried.

An exporter sees the model at one size. Whatever the model computed from that size in Python is a
constant in the graph, so a file can be right there and wrong elsewhere. Every size cannot be run,
so the sizes come from three sources:

1. Standard sizes, for every model. They catch a size that was frozen outright, and rounding that
   differs at odd sizes.
2. Both sides of each condition that the model's code puts on a size (see `size_conditions` and
   `size_guards`). They catch `if length > 512`, which no sampling would find.
3. A sweep over many small sizes, as far as a budget allows. It catches padding to a window, and
   other faults that come and go with the size.

The upper end of each range is left to `range_ends`, and rounding at every size to `size_analysis`.

The model itself may reject a size, as a U-Net rejects one that it cannot halve four times. That is
no fault of the file, so the nearest size that the model accepts is taken instead.

Budgets count the tensor elements that operators read and write, not seconds. So every machine
tries the same sizes, and writes the same record.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from onnxport.building.inputs.plan import Plan, nearest_allowed
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.probes import Probe, ProbeSet
from onnxport.spec import Axis, Sizes

REQUIRED_PROBE_BUDGET = 2e10
"""The most that is spent on a size at which the model is known to act differently."""
OPTIONAL_PROBE_BUDGET = 1e9
"""The most that is spent on a size which is only likely to matter."""
_SWEEP_BUDGET = 1e8
_SWEEP = (*range(1, 18), *(2**power + 1 for power in range(5, 14)), *range(18, 65))
"""In the order of their worth: the smallest, those just past a power of two, and then the gaps."""
_LARGEST_STRIDE = 128
_MAX_TRIES_NEAR_A_SIZE = 16


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """For many small runs, between which further threads would only spin while they wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass
class SizeSurvey:
    probes: ProbeSet
    plan: Plan
    base: Sizes
    """The sizes of the example that the exporter gets."""
    cost: float
    """The elements read and written by one run at those sizes."""
    growth: dict[str, float] = field(default_factory=dict)
    """Where it was measured, the power of an axis's size with which the cost grows."""

    @property
    def axes(self) -> dict[str, Axis]:
        return self.plan.axes

    def add_standard_sizes(self) -> None:
        larger = {name: self._vary_alone(axis) for name, axis in self.axes.items()}
        if len(self.axes) > 1:
            self.probes.at(larger)
            self.probes.at({name: min(self.sizes_tried(name)) for name in self.axes})
        for one, other in itertools.combinations(self.non_batch_axes(), 2):
            # A frozen reshape raises no error as long as the area stays the same. It only
            # scrambles the values.
            same_area = {one: self.base[one] * 2, other: self.base[other] // 2}
            swapped = {one: self.base[other], other: self.base[one]}
            for changed in (same_area, swapped):
                if all(
                    nearest_allowed(self.axes[name], size) == size for name, size in changed.items()
                ):
                    self.probes.at(self.base | changed)

    def _vary_alone(self, axis: Axis) -> int:
        """Try an odd size, the lower bound, half and double. Returns the next larger size run."""
        name, size, step = axis.name, self.base[axis.name], axis.multiple
        next_odd_multiple = size + (2 if size // step % 2 else 1) * step
        targets = [next_odd_multiple, axis.min, size / 2, size * 2]
        found = [probe.sizes[name] for target in targets if (probe := self.nearest(name, target))]
        allows_one_size = nearest_allowed(axis, 0) == nearest_allowed(axis, 2**62)
        if not found and not allows_one_size:
            raise self._no_other_size(name)
        return min((other for other in found if other > size), default=size)

    def add_sweep(self) -> None:
        """As many further sizes as the budget allows: dozens for a tiny model, none for most."""
        with _on_one_thread():
            for name, axis in self.axes.items():
                budget = _SWEEP_BUDGET / len(self.axes)
                for count in _SWEEP:
                    sizes = self.base | {name: nearest_allowed(axis, count * axis.multiple)}
                    if (cost := self.estimate(sizes)) <= budget:
                        budget -= cost
                        self.probes.at(sizes)

    def nearest(self, name: str, target: float, start: Sizes | None = None) -> Probe | None:
        """A probe with one axis moved from `start` to the accepted size nearest to `target`.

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
            if probe := self.probes.at(start | {name: size}):
                return probe
        return None

    def double_or_half(self, name: str, start: Sizes) -> Probe | None:
        size = start[name]
        other = self.nearest(name, size * 2, start) or self.nearest(name, size / 2, start)
        return other if other and other.sizes[name] and size else None

    def estimate(self, sizes: Sizes) -> float:
        """The cost of a run. Until measured, any axis but the batch counts as quadratic."""
        cost, non_batch = self.cost, self.non_batch_axes()
        for name, size in sizes.items():
            power = self.growth.get(name, 2 if name in non_batch else 1)
            cost *= max(size / self.base[name], 1) ** power
        return cost

    def non_batch_axes(self) -> list[str]:
        """The dynamic axes that stand anywhere but first in some input."""
        shapes = self.plan.declared_shapes()
        return [name for name in self.axes if any(name in shape[1:] for shape in shapes)]

    def sizes_tried(self, name: str) -> list[int]:
        return sorted({probe.sizes[name] for probe in self.probes})

    def sizes_rejected(self, name: str) -> list[int]:
        """The sizes that the model rejected while all other axes had the example's size."""
        rejected = (sizes for sizes, _ in self.probes.rejected)
        alone = {sizes[name] for sizes in rejected if sizes | {name: self.base[name]} == self.base}
        return sorted(alone - set(self.sizes_tried(name)))

    def multiple_of(self, name: str) -> int:
        """The declared multiple, or a larger one if the model rejected sizes in between."""
        tried = self.sizes_tried(name)
        # A size of 1 is left out, since broadcasting can let it through where a multiple is needed.
        common = math.gcd(*(size for size in tried if size > 1)) or 1
        gaps = [size for size in self.sizes_rejected(name) if size > tried[0]]
        return common if any(size % common for size in gaps) else self.axes[name].multiple

    def _no_other_size(self, name: str) -> VerificationError:
        reasons = (why for sizes, why in self.probes.rejected if sizes[name] != self.base[name])
        others = [other for other in self.axes if other != name]
        return VerificationError(
            f"The model takes no other size than {name}={self.base[name]}, so that axis cannot be "
            f"verified: {next(reasons, 'no other size is allowed')}",
            suggestions=[Suggestion("Fix the axis with", {"static": True, "dynamic": others})],
        )

"""The sizes that a file is recorded as right for, in the order in which they are gone through."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxport.building.inputs.plan import Plan, multiples_between
from onnxport.result import AxisInfo
from onnxport.spec import Sizes

_OPEN_END = 2048
"""An axis without an upper bound is gone through up to here, or to four times the example."""
_OPEN_BATCH_END = 64
_MAX_IN_A_ROW = 4096
"""Of a longer range, this many sizes are taken from its start, and then some from all over it."""
_RANDOM_PICKS = 1024
_LARGEST_COMMON_FACTOR = 16
_FAR_PICKS = 256
_FARTHEST_INPUT = 2**26
"""The values in an hour of sound."""


@dataclass(frozen=True)
class SizeSpace:
    plan: Plan
    base: Sizes
    axes: Mapping[str, AxisInfo]
    non_batch: Sequence[str]
    input_names: Mapping[int, str]
    """What the file calls the model's input at each position. It may lack an unused one."""

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the file's inputs, in which a complex number is a pair."""
        inputs = enumerate(zip(self.plan.specs, self.plan.shapes(sizes), strict=True))
        return {
            self.input_names[index]: (*shape, 2) if spec.dtype.startswith("complex") else shape
            for index, (spec, shape) in inputs
            if index in self.input_names
        }

    def range_of(self, name: str) -> range:
        axis = self.axes[name]
        open_end = _OPEN_END if name in self.non_batch else _OPEN_BATCH_END
        end = axis.max or max(open_end, 4 * self.base[name])
        return multiples_between(axis.min, end, axis.multiple)

    def along(self, name: str) -> Iterator[Sizes]:
        """Yield every size of one axis, with the others at the example's."""
        sizes = self.range_of(name)
        rest = sizes[_MAX_IN_A_ROW:]
        picks = random.Random(0).sample(rest, min(len(rest), _RANDOM_PICKS))
        return (self.base | {name: size} for size in (*sizes[:_MAX_IN_A_ROW], *picks))

    def far_along(self, name: str) -> Iterator[Sizes]:
        """Yield sizes past those of `along` on an open axis, as many in each decade as in any."""
        axis, last, rng = self.axes[name], self.range_of(name)[-1], random.Random(0)
        if axis.max is None and name in self.non_batch:
            per_step = self.plan.elements(self.base | {name: last}) / last
            growth = max(_FARTHEST_INPUT / per_step / last, 1)
            for _ in range(_FAR_PICKS):
                size = round(last * growth ** rng.random() / axis.multiple) * axis.multiple
                if self.plan.elements(self.base | {name: size}) <= _FARTHEST_INPUT:
                    yield self.base | {name: size}

    def spread_along(self, name: str) -> list[Sizes]:
        """Return a few sizes that show whether something depends on this axis at all."""
        sizes = self.range_of(name)
        picks = [sizes[(len(sizes) - 1) * eighths // 8] for eighths in (0, 1, 3, 5, 8)]
        return [self.base | {name: size} for size in picks]

    def combinations(self, names: Sequence[str]) -> Iterator[Sizes]:
        """Yield random sizes for several axes at once.

        Every other one has a common factor, where a ratio of sizes more often lands on a tie.
        """
        rng = random.Random(0)
        for number in range(2 * _RANDOM_PICKS):
            factor = rng.randint(2, _LARGEST_COMMON_FACTOR) if number % 2 else 1
            picks = {name: rng.choice(self.range_of(name)) for name in names}
            yield self.base | {
                name: multiple
                if (multiple := size - size % factor) in self.range_of(name)
                else size
                for name, size in picks.items()
            }

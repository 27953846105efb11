"""Finds sizes at which a file is wrong only when several axes move at once, and leaves them out.

A box is a range for each axis. As on a single axis, it is cut only at a boundary: every size that
was tried beyond the cut has to be wrong.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class BoxSearch:
    """Moves all axes at once."""

    trials: SizeTrials
    base: Sizes

    def wrong_sizes_in(self, box: dict[str, Axis]) -> Sizes | None:
        """A known failure, or else one at a corner of the box or at a random point in it."""
        for sizes, is_right in self.trials.known():
            if not is_right and all(allows(box[name], size) for name, size in sizes.items()):
                return sizes
        allowed = {name: allowed_sizes(axis, self.base[name]) for name, axis in box.items()}
        generator = random.Random(0)
        # The corner of the axes that have a maximum is far cheaper than that of all axes.
        bounded = {name: sizes[-1] for name, sizes in allowed.items() if box[name].max is not None}
        points = [self.base | bounded, {name: sizes[0] for name, sizes in allowed.items()}]
        for _ in range(DENSE_RUNS):
            points.append({name: generator.choice(sizes) for name, sizes in allowed.items()})
        affordable = self.trials.affordable(points, SERIES_BUDGET, LEAST_RUNS)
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
        further = [point(bad + offset) for offset in (bad // 2 + 4, *STEPS_PAST_A_BOUND)]
        allowed = [p for p in further if all(allows(declared[name], p[name]) for name in p)]
        outside = list(map(self.trials.is_right, self.trials.affordable(allowed, SERIES_BUDGET, 4)))
        if any(outside) or outside.count(False) < 3:
            return None
        last = point(good)
        return box | {
            name: replace(box[name], max=last[name])
            if distance > 0
            else replace(box[name], min=last[name])
            for name, distance in moved.items()
        }

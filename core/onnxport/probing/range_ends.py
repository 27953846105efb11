"""Checks the declared ends of each axis, and finds where the model stops if that is earlier.

An end is run like any other size where that is affordable. To learn what it costs, the model first
runs on shapes alone. If it costs too much, those shapes are what the file is held to.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from onnxport._support import context
from onnxport._torch.fake import CannotFake
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.errors import brief
from onnxport.probing.shape_runs import ShapeRunner
from onnxport.probing.sizes import OPTIONAL_PROBE_BUDGET, REQUIRED_PROBE_BUDGET, SizeSurvey
from onnxport.spec import Sizes

_END_BUDGET = 4e9
"""The most that is spent on an end whose shapes can be checked instead."""
_SHARES_OF_AN_END = (4, 16, 64, 256, 1024)


@dataclass(frozen=True)
class ShapeProbe:
    """The shapes of the model's outputs at some sizes."""

    sizes: Sizes
    output_shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class RangeEnds:
    upper_limits: dict[str, int] = field(default_factory=dict)
    """The axes on which the model stops before the declared end."""
    not_run: list[ShapeProbe] = field(default_factory=list)


def probe_range_ends(runner: ShapeRunner, survey: SizeSurvey) -> RangeEnds:
    return _EndSearch(runner, survey).run()


class _EndSearch:
    def __init__(self, runner: ShapeRunner, survey: SizeSurvey) -> None:
        self._runner, self._survey = runner, survey
        self._not_run: list[ShapeProbe] = []
        self._reason = ""
        """The model's error at the last size that it rejected."""

    def run(self) -> RangeEnds:
        survey, ends, limits = self._survey, {}, {}
        for name, axis in survey.axes.items():
            self._notice_rejected_start(name)
            if axis.max is None:
                continue
            step = survey.multiple_of(name)
            declared = axis.max // step * step
            context.progress(f"Probing the model at {name}={declared}")
            if corner := self._corner_of_a_shared_limit(name, declared):
                self._accepts(corner, is_end=True)
                self._run_towards(corner, name)
                continue
            ends[name] = self._last_accepted(name, declared, step)
            if ends[name] < declared:
                limits[name] = ends[name]
                context.notice(
                    f"The model itself stops at {name}={ends[name]}, so the recorded range ends "
                    f"there and not at {axis.max}. Past it: {self._reason}"
                )
            self._accepts(survey.base | {name: ends[name]}, is_end=True)
        if len(ends) > 1:
            self._accepts(survey.base | ends, is_end=True)
        return RangeEnds(limits, self._not_run)

    def _notice_rejected_start(self, name: str) -> None:
        """The start of a range is a standard size. One of 1 is the default, which claims little."""
        survey, axis = self._survey, self._survey.axes[name]
        start = survey.base | {name: nearest_allowed(axis, axis.min)}
        reasons = [why for sizes, why in survey.probes.rejected if sizes == start]
        smallest = survey.sizes_tried(name)[0]
        if axis.min != 1 and reasons and start[name] < smallest:
            context.notice(
                f"The model itself rejects {name}={start[name]}, so the recorded range starts at "
                f"{smallest}: {reasons[0]}"
            )

    def _corner_of_a_shared_limit(self, name: str, end: int) -> Sizes | None:
        """A cache, whose axis starts at 0, and the new tokens may count against one limit.

        Then each reaches its end only while the other is at its start.
        """
        survey = self._survey
        lengths = {other: survey.axes[other] for other in survey.non_batch_axes()}
        if name not in lengths or len(lengths) < 2 or all(a.min for a in lengths.values()):
            return None
        starts = {other: survey.sizes_tried(other)[0] for other in lengths}
        corner = survey.base | starts | {name: end}
        return corner if self._accepts(corner) else None

    def _run_towards(self, corner: Sizes, name: str) -> None:
        """The example is a few tokens long, and says little of a range of thousands."""
        axis = self._survey.axes[name]
        for size in (nearest_allowed(axis, corner[name] / share) for share in _SHARES_OF_AN_END):
            if size <= self._survey.sizes_tried(name)[-1]:
                return
            with suppress(Exception):
                if self._runner.at(corner | {name: size}).cost <= _END_BUDGET / 2:
                    self._runs(corner | {name: size})

    def _last_accepted(self, name: str, end: int, step: int) -> int:
        """By bisection, which assumes that a model takes all sizes up to some limit."""
        base = self._survey.base
        if self._accepts(base | {name: end}):
            return end
        good, bad = max(n for n in self._survey.sizes_tried(name) if n <= end) // step, end // step
        while bad - good > 1:
            middle = (good + bad) // 2
            is_accepted = self._accepts(base | {name: middle * step})
            good, bad = (middle, bad) if is_accepted else (good, middle)
        return good * step

    def _accepts(self, sizes: Sizes, is_end: bool = False) -> bool:
        """A size that can be neither run nor analysed counts as accepted, and as unchecked."""
        survey = self._survey
        estimate = survey.estimate(sizes)
        if estimate < OPTIONAL_PROBE_BUDGET:
            return self._runs(sizes)
        try:
            run = self._runner.at(sizes)
        except CannotFake:
            return estimate > REQUIRED_PROBE_BUDGET or self._runs(sizes)
        except Exception as error:
            self._reason = brief(error, 160)
            return False
        if is_end and run.cost <= _END_BUDGET:
            return self._runs(sizes)
        if is_end:
            self._not_run.append(ShapeProbe(sizes, run.output_shapes))
        return True

    def _runs(self, sizes: Sizes) -> bool:
        probes = self._survey.probes
        if probes.at(sizes):
            return True
        self._reason = next(why for rejected, why in probes.rejected if rejected == sizes)
        return False

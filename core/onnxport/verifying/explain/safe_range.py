"""Finds a range of sizes in which a file is right, when it is wrong at some."""

from __future__ import annotations

from dataclasses import replace

from onnxport.building.inputs.plan import nearest_allowed
from onnxport.probing.probes import Probe
from onnxport.probing.sizes import SizeSurvey
from onnxport.spec import Axis
from onnxport.verifying.check import FileCheck

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128)
_CHEAP_RUN = 1e6


def safe_axes(check: FileCheck, survey: SizeSurvey, failed: Probe) -> list[Axis]:
    """The axes that need narrowing, each around its traced size. Every bound has been tried."""
    with check.loaded():
        narrowed = [_narrowed(check, survey, axis) for axis in survey.axes.values()]
    if changed := [axis for axis in narrowed if axis != survey.axes[axis.name]]:
        return changed
    # The fault needs several axes to change at once, so holding one of them back avoids it.
    name = next(name for name, size in failed.sizes.items() if size != survey.base[name])
    axis, traced = survey.axes[name], survey.base[name]
    return [replace(axis, max=traced) if failed.sizes[name] > traced else replace(axis, min=traced)]


def _narrowed(check: FileCheck, survey: SizeSurvey, axis: Axis) -> Axis:
    base, traced = survey.base, survey.base[axis.name]

    def is_right(size: int) -> bool:
        probe = survey.probes.at(base | {axis.name: size})
        return probe is not None and check.passes(probe)

    def last_good_size_before(bad: int) -> int:
        good = traced
        while (size := nearest_allowed(axis, (good + bad) / 2)) not in (good, bad):
            good, bad = (size, bad) if is_right(size) else (good, size)
        return good

    on_this_axis = [
        probe
        for probe in survey.probes
        if probe.sizes | {axis.name: traced} == base and probe.is_usual
    ]
    wrong = {probe.sizes[axis.name] for probe in on_this_axis if not check.passes(probe)}
    if not wrong:
        return axis
    # If no wrong size is a multiple of some number, the file may be right at all its multiples.
    for multiple in sorted({*_MULTIPLES, traced}):
        is_possible = multiple > axis.multiple and traced % multiple == 0
        if is_possible and len(wrong) > 1 and all(size % multiple for size in wrong):
            count = 32 if survey.cost < _CHEAP_RUN else 3
            trials = [nearest_allowed(axis, traced + n * multiple) for n in range(1, count + 1)]
            if all(size % multiple == 0 and is_right(size) for size in trials):
                return replace(axis, multiple=multiple)
    below, above = [s for s in wrong if s < traced], [s for s in wrong if s > traced]
    return replace(
        axis,
        min=last_good_size_before(max(below)) if below else axis.min,
        max=last_good_size_before(min(above)) if above else axis.max,
    )

"""Finds the sizes at which a file that is wrong at some is right."""

from __future__ import annotations

from dataclasses import replace

from onnxport.building.inputs.plan import snap
from onnxport.probing.probes import Probe
from onnxport.spec import Axis
from onnxport.verifying.check import Check

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128)
_CHEAP = 1e6


def safe_axes(check: Check, failed: Probe) -> list[Axis]:
    """The axes that need narrowing, each around its traced size. Every bound has been tried."""
    survey = check.evidence.survey
    narrowed = [_safe(check, axis) for axis in survey.axes.values()]
    if changed := [axis for axis in narrowed if axis != survey.axes[axis.name]]:
        return changed
    # Only several axes at once bring the fault out. Holding one of them back avoids it.
    name = next(name for name, size in failed.sizes.items() if size != survey.base[name])
    bound = "max" if failed.sizes[name] > survey.base[name] else "min"
    return [replace(survey.axes[name], **{bound: survey.base[name]})]  # type: ignore[arg-type]


def _safe(check: Check, axis: Axis) -> Axis:
    reference, base = check.evidence.reference, check.evidence.survey.base
    traced = base[axis.name]

    def is_right(size: int) -> bool | None:
        probe = reference.at(base | {axis.name: size})
        return None if probe is None else check.passes(probe)

    alone = [p for p in reference.probes if p.sizes | {axis.name: traced} == base and not p.extreme]
    wrong = {probe.sizes[axis.name] for probe in alone if not check.passes(probe)}
    if not wrong:
        return axis
    for multiple in sorted({*_MULTIPLES, traced}):
        fits = multiple > axis.multiple and not traced % multiple
        if fits and len(wrong) > 1 and all(size % multiple for size in wrong):
            is_cheap = check.evidence.survey.cost < _CHEAP
            trials = [snap(axis, traced + n * multiple) for n in range(1, 33 if is_cheap else 4)]
            if all(size % multiple == 0 and is_right(size) for size in trials):
                return replace(axis, multiple=multiple)

    def edge(bad: int) -> int:
        good = traced
        while (size := snap(axis, (good + bad) / 2)) not in (good, bad):
            good, bad = (size, bad) if is_right(size) else (good, size)
        return good

    below, above = [s for s in wrong if s < traced], [s for s in wrong if s > traced]
    return replace(
        axis,
        min=edge(max(below)) if below else axis.min,
        max=edge(min(above)) if above else axis.max,
    )

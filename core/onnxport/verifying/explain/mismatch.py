"""The error for a file that computes something else than the model."""

from __future__ import annotations

from enum import StrEnum

from onnxport._support import context
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.prepared import PreparedModel
from onnxport.errors import Mismatch, Suggestion
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.probing.size_conditions import SizeConditions
from onnxport.probing.sizes import SizeSurvey
from onnxport.result import ProbeKind
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Axis
from onnxport.verifying.check import FileCheck
from onnxport.verifying.explain import divergence
from onnxport.verifying.explain.noise import noise_error
from onnxport.verifying.explain.safe_range import SizeFault, find_size_fault
from onnxport.verifying.explain.size_trials import SizeTrials, is_right_on_new_values
from onnxport.verifying.explain.tolerance import looks_like_rounding, sufficient_tolerance

_REDRAWS = 2
_MAX_LINES_SHOWN = 3


class Stage(StrEnum):
    """Where a difference from the model came in."""

    PATCH = "patch"
    EXPORT = "export"
    POST_PROCESSING = "post-processing"


_CAUSES = {
    Stage.PATCH: "Cause: a plugin's patch_for_export.",
    Stage.EXPORT: "Cause: the exporter.",
    Stage.POST_PROCESSING: "Cause: a plugin's post_process.",
}


def patch_is_wrong(model: PreparedModel, check: FileCheck, probe: Probe) -> bool:
    """Whether the patched model already differs from the model, before any export."""
    if model.patch is None:
        return False
    try:
        with model.patched() as program:
            actual = program.run(probe.feed)
    except Exception:
        return True
    reruns = check.probes.reruns(probe)
    return not check.comparison.judge(probe.expected, actual, reruns, probe.kind).passed


def mismatch_error(
    model: PreparedModel,
    baseline: Baseline,
    check: FileCheck,
    probe: Probe,
    stage: Stage | None,
    unoptimized: Runtime,
) -> Mismatch:
    """`unoptimized` is a runtime that computes every intermediate tensor of the file."""
    verdict = check.verdicts[probe]
    if verdict.too_noisy:
        return noise_error(model, check, probe)
    context.progress("Looking for the cause")
    fault, fix, suggestions = SizeFault(), "", []
    if stage in (Stage.PATCH, Stage.POST_PROCESSING):
        fix = "Fix the plugin, or tell its author."
    is_about_size = _is_about_size(check, probe)
    if is_about_size:
        with check.loaded():
            fault = find_size_fault(SizeTrials(check, baseline.survey, probe), baseline)
        suggestions += _size_suggestions(fault, baseline.survey)
    if not fix and not fault.narrowed and (tolerance := sufficient_tolerance(check, probe)):
        looser = Suggestion("If that error is acceptable, pass", {"tolerance": tolerance})
        suggestions.insert(0, looser)
    if fault.unexplained and not fix:
        fix = "Keep sizes out of Python, and compute them with whole numbers."
    axes = [*fault.narrowed, *(baseline.survey.axes[name] for name in fault.unexplained)]
    first = divergence.Divergence()
    if baseline.survey.estimate(probe.sizes) <= divergence.MAX_COST:
        runtime = None if stage is Stage.PATCH else unoptimized
        first = divergence.first_divergence(model, check, probe, runtime)
    at_other_size = probe.kind is ProbeKind.SIZE
    where = f"{'at' if at_other_size else 'on'} {probe.label}"
    lines = [
        f"The file is wrong {where}: {verdict.problem.rstrip('.')}.",
        _CAUSES[stage] if stage else "",
        "The error depends on the values, not only on the size."
        if at_other_size and not is_about_size
        else fault.text,
        size_lines(baseline.size_conditions, axes),
        first.text,
    ]
    return Mismatch(
        "\n".join(filter(None, lines)),
        fix,
        suggestions=suggestions,
        stage=stage and stage.value,
        inputs=dict(zip(model.plan.names, probe.feed, strict=True)),
        layers=first.layers,
    )


def size_lines(conditions: SizeConditions, axes: list[Axis]) -> str:
    """The lines with a threshold at a bound of these axes, or else all that read their size."""
    every, at_bound = [], []
    for axis in axes:
        for location, near_thresholds in conditions.lines[axis.name].items():
            every.append(location)
            if axis.max in near_thresholds or (axis.min > 1 and axis.min in near_thresholds):
                at_bound.append(location)
    by_line = {(location.file, location.line): location for location in at_bound or every}
    shown = list(by_line.values())[:_MAX_LINES_SHOWN]
    return "\n".join(["A size leaves the graph here:", *map(str, shown)]) if shown else ""


def _is_about_size(check: FileCheck, probe: Probe) -> bool:
    """Most probes have another size, so that is also where rounding and rare values show first."""
    if probe.kind is not ProbeKind.SIZE or looks_like_rounding(check, probe):
        return False
    with check.loaded():
        return not any(is_right_on_new_values(check, probe.sizes) for _ in range(_REDRAWS))


def _size_suggestions(fault: SizeFault, survey: SizeSurvey) -> list[Suggestion]:
    """The least restriction that may work, and then fixing every axis."""
    at_traced_size = "It is right at the traced size. Pass"
    all_fixed = Suggestion(at_traced_size, {"static": True, "dynamic": []})
    if fault.unexplained:
        # What is scattered on one side of an image may be so on the other, between the probes.
        suspect = {*fault.unexplained, *survey.non_batch_axes()}
        free = [name for name in survey.axes if name not in suspect]
        return [Suggestion(at_traced_size, {"static": True, "dynamic": free}), all_fixed]
    ranges = [format_dynamic(axis) for axis in fault.narrowed if axis.min != axis.max]
    if len(ranges) == len(fault.narrowed):
        wording, options = "It is right within a range. Add", {"dynamic": ranges}
        return [Suggestion(wording, options, is_measured_range=True), all_fixed]
    narrowed = {axis.name for axis in fault.narrowed}
    free = [name for name in survey.axes if name not in narrowed]
    some_fixed = Suggestion(
        "It is right only at the traced size. Keep sizes out of Python, or pass",
        {"static": True, "dynamic": [*free, *ranges]},
        is_measured_range=bool(ranges),
    )
    return [some_fixed, all_fixed]

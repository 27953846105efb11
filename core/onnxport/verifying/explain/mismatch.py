"""The error for a file that computes something else than the model."""

from __future__ import annotations

from enum import StrEnum

from onnxport._support import context
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.building.prepared import PreparedModel
from onnxport.errors import Mismatch
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.probing.size_conditions import SizeConditions
from onnxport.result import ProbeKind
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Axis, Sizes
from onnxport.verifying.check import FileCheck
from onnxport.verifying.explain import divergence
from onnxport.verifying.explain.safe_range import safe_axes

_LARGEST_TOLERABLE_ERROR = 0.01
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
    context.progress("Looking for the cause")
    verdict, is_about_size = check.verdicts[probe], probe.kind is ProbeKind.SIZE
    axes = safe_axes(check, baseline.survey, probe) if is_about_size else []
    if is_about_size:
        fix = _narrowing_advice(axes, model.sizes)
    elif stage in (Stage.PATCH, Stage.POST_PROCESSING):
        fix = "Fix the plugin, or tell its author."
    elif verdict.error is not None and verdict.error < _LARGEST_TOLERABLE_ERROR:
        fix = f"If that error is acceptable, pass --tolerance {2 * verdict.error:.1g}."
    else:
        fix = ""
    first = divergence.Divergence()
    if baseline.survey.estimate(probe.sizes) <= divergence.MAX_COST:
        runtime = None if stage is Stage.PATCH else unoptimized
        first = divergence.first_divergence(model, check, probe, runtime)
    where = f"{'at' if is_about_size else 'on'} {probe.label}"
    lines = [
        f"The file is wrong {where}: {verdict.problem.rstrip('.')}.",
        _CAUSES[stage] if stage else "",
        size_lines(baseline.size_conditions, axes),
        first.text,
    ]
    return Mismatch(
        "\n".join(filter(None, lines)),
        fix,
        stage=stage and stage.value,
        safe_dynamic=list(map(format_dynamic, axes)),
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


def _narrowing_advice(axes: list[Axis], example_sizes: Sizes) -> str:
    if len(example_sizes) == len(axes) and all(axis.min == axis.max for axis in axes):
        return "It is right only at the traced size. Pass --static, or keep sizes out of Python."
    flags = " ".join(f"--dynamic {format_dynamic(axis)}" for axis in axes)
    return f"It is right within a range. Add {flags}"

"""The error for a file that computes something else than the model."""

from __future__ import annotations

from onnxport._support import context
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.errors import Mismatch
from onnxport.probing.baseline import Evidence
from onnxport.probing.probes import Probe
from onnxport.spec import Axis
from onnxport.verifying.check import Check
from onnxport.verifying.explain.divergence import first_divergence
from onnxport.verifying.explain.safe_range import safe_axes

_STAGES = {
    "patch": "A plugin's patch brought it in.",
    "export": "The export brought it in.",
    "post-processing": "A plugin's post-processing brought it in.",
}


def patch_is_wrong(evidence: Evidence, probe: Probe) -> bool:
    subject, comparison = evidence.subject, evidence.comparison
    if not subject.host.implements("patch_for_export") or comparison is None:
        return False
    try:
        with subject.patched() as program:
            actual = program.run(probe.feed)
    except Exception:
        return True
    reruns = evidence.reference.reruns(probe)
    return not comparison.judge(probe.expected, actual, reruns, probe.extreme).passed


def mismatch(check: Check, probe: Probe, stage: str | None) -> Mismatch:
    context.progress("Looking for the cause")
    evidence, verdict = check.evidence, check.verdicts[probe]
    where = f"at {probe.label}" if "=" in probe.label else f"on {probe.label}"
    lines = [
        f"The file is wrong {where}: {verdict.problem.rstrip('.')}.",
        _STAGES.get(stage or "", ""),
    ]
    fix = "To look at the file, pass --keep-failed PATH."
    suspects, axes = "", []
    if "=" in probe.label:
        axes = safe_axes(check, probe)
        suspects = size_lines(evidence, axes)
        fix = _narrowing(evidence, axes)
    elif stage in ("patch", "post-processing"):
        fix = "Mend the plugin, or tell its author. " + fix
    elif verdict.error is not None and verdict.error < 0.01:
        fix = f"If you can live with that, pass --tolerance {2 * verdict.error:.1g}. {fix}"
    divergence, layers = first_divergence(check, probe, patched=stage == "patch")
    error = Mismatch("\n".join(filter(None, [*lines, suspects, divergence])), fix)
    error.layers = layers
    error.stage, error.safe_dynamic = stage, list(map(format_dynamic, axes))
    error.inputs = dict(zip(evidence.subject.plan.names, probe.feed, strict=True))
    return error


def size_lines(evidence: Evidence, axes: list[Axis]) -> str:
    """The code that reads the size of these axes, or that of it which turns at their bounds."""
    every, at_bound = [], []
    for axis in axes:
        for location, turns in evidence.survey.lines[axis.name].items():
            every.append(location)
            if axis.max in turns or (axis.min > 1 and axis.min in turns):
                at_bound.append(location)
    shown = {(location.file, location.line): location for location in at_bound or every}
    if not shown:
        return ""
    return "A size leaves the graph here:\n" + "\n".join(map(str, list(shown.values())[:3]))


def _narrowing(evidence: Evidence, axes: list[Axis]) -> str:
    base = evidence.survey.base
    if len(base) == len(axes) and all(axis.min == axis.max for axis in axes):
        return "It is right only at the traced size. Pass --static, or keep sizes out of Python."
    flags = " ".join(f"--dynamic {format_dynamic(axis)}" for axis in axes)
    return f"It is right within a range. Add {flags}"

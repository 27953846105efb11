"""The error for a file that computes something else than the model."""

from __future__ import annotations

import itertools
from dataclasses import replace
from enum import StrEnum

from onnxport._support import context
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.errors import Mismatch, Suggestion
from onnxport.probing.budget import Priority
from onnxport.probing.prober import Probe, Prober
from onnxport.result import ProbeKind
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Axis
from onnxport.verifying import divergence
from onnxport.verifying.check import FileCheck
from onnxport.verifying.safe_sizes import (
    SizeFault,
    find_size_fault,
    is_right_on_new_values,
)

_REDRAWS = 2
_MAX_LINES_SHOWN = 3
_TOLERANCES_FOR_NOISE = (0.05, 0.1, 0.2)
_LARGEST_TOLERABLE_ERROR = 0.01
_TOLERANCES = [float(f"{digit}e{power}") for power in range(-9, -1) for digit in (1, 2, 5)]
_NOISE_SPREAD = 10
"""Rounding errors on different inputs lie within this factor of each other."""
_MAX_SAMPLES = 32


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


def patch_is_wrong(check: FileCheck, probe: Probe) -> bool:
    """Return whether the patched model already differs from the model, before any export."""
    model = check.prober.model
    if model.patch is None:
        return False
    try:
        with model.patched() as program:
            actual = program.run(probe.feed)
    except Exception:
        return True
    reruns = check.prober.reruns(probe)
    return not check.comparison.judge(probe.expected, actual, reruns, probe.kind).passed


def mismatch_error(
    check: FileCheck,
    probe: Probe,
    stage: Stage | None,
    unoptimized: Runtime,
) -> Mismatch:
    """Explain why the file is wrong on this probe, and suggest cures.

    `unoptimized` is a runtime that computes every intermediate tensor of the file.
    """
    prober, verdict = check.prober, check.verdicts[probe]
    if verdict.too_noisy:
        return _noise_error(check, probe)
    context.progress("Looking for the cause")
    fault, fix, suggestions = SizeFault(), "", []
    if stage in (Stage.PATCH, Stage.POST_PROCESSING):
        fix = "Fix the plugin, or tell its author."
    is_about_size = _is_about_size(check, probe)
    if is_about_size:
        with check.loaded():
            fault = find_size_fault(check, probe)
        suggestions += _size_suggestions(fault, prober)
    if not fix and not fault.narrowed and (tolerance := _sufficient_tolerance(check, probe)):
        looser = Suggestion("If that error is acceptable, pass", {"tolerance": tolerance})
        suggestions.insert(0, looser)
    if fault.unexplained and not fix:
        fix = "Keep sizes out of Python, and compute them with whole numbers."
    axes = [*fault.narrowed, *(prober.axes[name] for name in fault.unexplained)]
    first = divergence.Divergence()
    if prober.affords(probe.sizes, Priority.INSPECTED):
        runtime = None if stage is Stage.PATCH else unoptimized
        first = divergence.first_divergence(check, probe, runtime)
    at_other_size = probe.kind is ProbeKind.SIZE
    where = f"{'at' if at_other_size else 'on'} {probe.label}"
    lines = [
        f"The file is wrong {where}: {verdict.problem.rstrip('.')}.",
        _CAUSES[stage] if stage else "",
        "The error depends on the values, not only on the size."
        if at_other_size and not is_about_size
        else fault.text,
        size_lines(prober, axes),
        first.text,
    ]
    return Mismatch(
        "\n".join(filter(None, lines)),
        fix,
        suggestions=suggestions,
        stage=stage and stage.value,
        inputs=dict(zip(check.prober.model.plan.names, probe.feed, strict=True)),
        layers=first.layers,
    )


def size_lines(prober: Prober, axes: list[Axis]) -> str:
    """Name the lines with a threshold at a bound of these axes, or else all that read them."""
    every, at_bound = [], []
    for axis in axes:
        for location, near_thresholds in prober.size_lines[axis.name].items():
            every.append(location)
            if axis.max in near_thresholds or (axis.min > 1 and axis.min in near_thresholds):
                at_bound.append(location)
    by_line = {(location.file, location.line): location for location in at_bound or every}
    shown = list(by_line.values())[:_MAX_LINES_SHOWN]
    return "\n".join(["A size leaves the graph here:", *map(str, shown)]) if shown else ""


def _is_about_size(check: FileCheck, probe: Probe) -> bool:
    """Return whether the size alone makes the file wrong.

    Most probes have another size, so that is also where rounding and rare values show first.
    """
    if probe.kind is not ProbeKind.SIZE or _looks_like_rounding(check, probe):
        return False
    with check.loaded():
        return not any(is_right_on_new_values(check, probe.sizes) for _ in range(_REDRAWS))


def _size_suggestions(fault: SizeFault, prober: Prober) -> list[Suggestion]:
    """Suggest the least restriction that may work, and then fixing every axis."""
    at_traced_size = "It is right at the traced size. Pass"
    all_fixed = Suggestion(at_traced_size, {"static": True, "dynamic": []})
    if fault.unexplained:
        # What is scattered on one side of an image may be so on the other, between the probes.
        suspect = {*fault.unexplained, *prober.non_batch_axes}
        free = [name for name in prober.axes if name not in suspect]
        return [Suggestion(at_traced_size, {"static": True, "dynamic": free}), all_fixed]
    ranges = [format_dynamic(axis) for axis in fault.narrowed if axis.min != axis.max]
    if len(ranges) == len(fault.narrowed):
        wording, options = "It is right within a range. Add", {"dynamic": ranges}
        return [Suggestion(wording, options, is_measured_range=True), all_fixed]
    narrowed = {axis.name for axis in fault.narrowed}
    free = [name for name in prober.axes if name not in narrowed]
    some_fixed = Suggestion(
        "It is right only at the traced size. Keep sizes out of Python, or pass",
        {"static": True, "dynamic": [*free, *ranges]},
        is_measured_range=bool(ranges),
    )
    return [some_fixed, all_fixed]


def _noise_error(check: FileCheck, probe: Probe) -> Mismatch:
    """Word the error for a model whose own rounding is too large for any comparison."""
    verdict = check.verdicts[probe]
    looser = [
        tolerance for tolerance in _TOLERANCES_FOR_NOISE if tolerance > 2 * (verdict.error or 1.0)
    ]
    return Mismatch(
        f"The model is too noisy to verify. On {probe.label}, {verdict.problem}.\n"
        "Cause: the model. Its own results move about as far when it only rounds differently.",
        "Check that its weights are trained, and declare the range that its real inputs have.",
        suggestions=[
            Suggestion("If a check this loose is acceptable, pass", {"tolerance": tolerance})
            for tolerance in looser[:1]
        ],
        inputs=dict(zip(check.prober.model.plan.names, probe.feed, strict=True)),
    )


def _looks_like_rounding(check: FileCheck, failed: Probe) -> bool:
    """Return whether probes that passed had nearly as large an error as this one."""
    error = check.verdicts[failed].error
    passed = [
        verdict.error or 0.0
        for probe, verdict in check.verdicts.items()
        if verdict.passed and probe.is_usual
    ]
    return _is_small(error) and (error or 0.0) <= _NOISE_SPREAD * max(passed, default=0.0)


def _sufficient_tolerance(check: FileCheck, failed: Probe) -> float | None:
    """Return a round tolerance at which all probes pass, unless one is off by too much."""
    error = check.verdicts[failed].error
    if error is None or not _is_small(error):
        return None
    # An element is also held to its own variation, so the largest error is only where to start.
    start = max(2 * error, check.comparison.tolerance)
    samples = itertools.islice((probe for probe in check.prober if probe.sample), _MAX_SAMPLES)
    waiting = [failed, *(probe for probe in check.prober if not probe.sample), *samples]
    for tolerance in (tolerance for tolerance in _TOLERANCES if tolerance > start):
        looser = check.anew(check.runtime, replace(check.comparison, tolerance=tolerance))
        with looser.loaded():
            waiting = list(itertools.dropwhile(looser.passes, waiting))
        if not waiting:
            return tolerance
        if not _is_small(looser.verdicts[waiting[0]].error):
            return None
    return None


def _is_small(error: float | None) -> bool:
    return error is not None and error < _LARGEST_TOLERABLE_ERROR

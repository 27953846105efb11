"""Runs a file's probes on each target, and words the error if one of them fails."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxport._support import context
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import Suggestion, VerificationError
from onnxport.graph import editing
from onnxport.probing.prober import Probe
from onnxport.probing.sizes import add_suspects
from onnxport.result import TargetCheck
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.runtimes.targets.web import IN_WEBGPU_BUNDLE
from onnxport.size_analysis.stage import SizeAnalysis
from onnxport.targeting.rounding import RoundingSweep
from onnxport.verifying.check import FileCheck
from onnxport.verifying.operators import place_of

_PROBES_AT_DEFAULT_PRECISION = 8
_SLIGHT_ERROR = 1e-2


@dataclass(frozen=True)
class Finding:
    target: TargetProcess
    result: TargetCheck
    probe: Probe | None = None
    """The first on which the target is wrong or fails."""
    error: float | None = None
    """The relative error on that probe, if there were values to compare."""
    is_loaded: bool = True

    @property
    def has_failed(self) -> bool:
        return self.result.verdict == "failed"


def check_targets(
    targets: Sequence[TargetProcess],
    verified: FileCheck,
    sizes: SizeAnalysis,
    python_floats: Collection[float],
    graph_path: Path,
    check_paths: Callable[[Runtime], object] | None = None,
) -> list[Finding]:
    """Hold each target to the model, by the rules by which the file was `verified`.

    `graph_path` is that file with external data, in a folder that may be written to. `check_paths`
    forces the file down each of its paths, and raises if it is wrong on one.
    """
    sweep = RoundingSweep(editing.load(graph_path), sizes.space, python_floats)
    findings = []
    for target in targets:
        context.progress(f"Checking the file in {target.description}")
        suspects = [] if target.info.why_not_run else sweep.suspects(target, graph_path)
        unprobed = [at for place in suspects or () if (at := add_suspects(verified.prober, place))]
        check = verified.anew(target)
        finding = _on_the_probes(target, check, check_paths)
        # The model's rerun in float64 may round as the target does, which would excuse it.
        excused = [*check.undecided, *(p for p, v in check.verdicts.items() if v.set_aside)]
        wrong = [p.sizes for p in excused if any(p.sizes in place for place in suspects or ())]
        if (wrong := wrong or unprobed) and not finding.has_failed:
            reason = f"at {format_sizes(wrong[0])}, it rounds a size otherwise than the model"
            finding = Finding(
                target, TargetCheck(target.name, target.description, "failed", reason)
            )
        if suspects is None and not finding.has_failed:
            reason = "how it rounds sizes was checked only at those of the probes"
            finding = replace(finding, result=replace(finding.result, reason=reason))
        findings.append(finding)
    return findings


def _on_the_probes(
    target: TargetProcess, check: FileCheck, check_paths: Callable[[Runtime], object] | None
) -> Finding:
    result = TargetCheck(target.name, target.description, "failed")
    try:
        if target.info.why_not_run:
            with active(target, check.path):
                unrun = replace(result, verdict="not run", reason=target.info.why_not_run)
                return Finding(target, unrun)
        failed = check.first_failure()
    except CannotLoad as error:
        outcome = "would not load" if target.info.why_not_run else "does not load"
        reason = f"it {outcome}: {error.message}"
        return Finding(target, replace(result, reason=reason), is_loaded=False)
    if failed:
        verdict = check.verdicts[failed]
        reason = f"on {failed.label}, {verdict.problem}"
        return Finding(target, replace(result, reason=reason), failed, verdict.error)
    try:
        if check_paths:
            check_paths(target)
    except VerificationError as error:
        return Finding(target, replace(result, reason=error.message))
    usual = [verdict for probe, verdict in check.verdicts.items() if probe.is_usual]
    result = replace(
        result,
        verdict="verified",
        probes=len(check.verdicts),
        undecided=len(check.undecided),
        largest_error=max(verdict.error or 0.0 for verdict in usual),
        default_precision=target.info.default_precision,
    )
    if result.default_precision:
        result = replace(result, default_precision_error=_at_default_precision(target, check))
    return Finding(target, result)


def _at_default_precision(target: TargetProcess, check: FileCheck) -> float | None:
    """Return the largest relative error, or None if the target fails or gives NaN."""
    usual = sorted((p for p in check.verdicts if p.is_usual), key=lambda p: p.sample is None)
    errors: list[float | None] = []
    target.at_default_precision = True
    try:
        with active(target, check.path):
            for probe in usual[:_PROBES_AT_DEFAULT_PRECISION]:
                actual = target.infer(check.inputs_for(probe))
                errors.append(check.comparison.largest_error(probe.expected, actual))
    except (CannotLoad, InferenceFailed):
        return None
    finally:
        target.at_default_precision = False
    return None if None in errors else max(error or 0.0 for error in errors)


class TargetFailed(VerificationError):
    """The file is right, and a target cannot load it or computes something else."""


def target_error(
    failures: Sequence[tuple[Finding, onnx.NodeProto | None]],
    sources: Mapping[str, str],
    fix: str,
) -> TargetFailed:
    """Word the failures, each with the node to blame. `sources` has the stack that made each."""
    lines = []
    for finding, node in failures:
        runtime, reason = finding.result.runtime, finding.result.reason.rstrip(".")
        lines.append(f"The graph is right, but fails on --target {finding.result.target}.")
        lines.append(f"With {runtime}, {reason}.")
        if node:
            verb = "goes wrong" if finding.is_loaded else "stops"
            name = f" (node {node.name})" if node.name else ""
            lines.append(f"It {verb} at the operator {node.op_type}{name}.")
            lines.append(place_of(node.name, sources))
    return TargetFailed("\n".join(filter(None, lines)), fix)


def possible_cures(
    findings: Sequence[Finding], targets: Sequence[str], has_free_axes: bool
) -> list[Suggestion]:
    """Suggest options for these failures. `targets` names all that were asked for."""
    cures = []
    if all(IN_WEBGPU_BUNDLE in finding.result.reason for finding in findings):
        plain = [re.sub(r"(?i)^web\s*(?==|$)", "web-wasm", name) for name in targets]
        wording = "If your page does not import the WebGPU bundle, replace your targets with"
        cures.append(Suggestion(wording, {"target": plain}))
    errors = [finding.error or math.inf for finding in findings]
    if max(errors) < _SLIGHT_ERROR:
        # Later probes may be further off than the one that failed first.
        tolerance = 10.0 ** math.ceil(math.log10(4 * max(errors)))
        cures.append(Suggestion("If so small an error will do, pass", {"tolerance": tolerance}))
    if has_free_axes:
        cures.append(Suggestion("At fixed sizes it works. Pass", {"static": True, "dynamic": []}))
    return cures

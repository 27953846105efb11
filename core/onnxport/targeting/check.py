"""Runs a file's probes on one target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxport._support import context
from onnxport.errors import VerificationError
from onnxport.probing.probes import Probe
from onnxport.result import TargetCheck
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.verifying.check import FileCheck

_PROBES_AT_DEFAULT_PRECISION = 8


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


def check_target(
    target: TargetProcess,
    verified: FileCheck,
    check_paths: Callable[[Runtime], object] | None = None,
) -> Finding:
    """The target is held to the model, by the rules by which the file was `verified`.

    `check_paths` forces the file down each of its paths, and raises if it is wrong on one.
    """
    context.progress(f"Checking the file in {target.description}")
    check = verified.on(target)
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
    """The largest relative error, on samples first. None if the target fails, or gives NaN."""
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

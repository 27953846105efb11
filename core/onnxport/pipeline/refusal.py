"""Words the error of a search that found no good file, from the history of its attempts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxport.branching.paths import CannotBranch, NothingToJoin
from onnxport.errors import ExportError, OnnxportError, Suggestion
from onnxport.exporting.lifting.lifts import CannotLift
from onnxport.exporting.protocol import ExportStrategy, UnsupportedOperator
from onnxport.exporting.strategies import (
    Constraints,
    available_exporters,
    why_opset_is_out_of_reach,
)
from onnxport.graph.interface import FrozenAxis
from onnxport.pipeline.attempts import Attempt
from onnxport.pipeline.check import Checker, CheckResult, Level
from onnxport.pipeline.search import FINAL_ERRORS, History
from onnxport.probing.assumptions.errors import leak_error
from onnxport.probing.prober import Prober
from onnxport.runtimes.protocol import CannotLoad
from onnxport.targeting.check import possible_cures, target_error
from onnxport.verifying.low_precision import blame_low_precision, half_precision_fix
from onnxport.verifying.mismatch import Stage, mismatch_error, size_lines
from onnxport.verifying.operators import unsupported_operator

_NO_FILE = (CannotBranch, CannotLift)
"""These say only that a way of exporting does not fit the model."""


def refusal(history: History) -> tuple[OnnxportError, Attempt | None]:
    """Return the error that best explains the failure, and the attempt that it is about."""
    if history.attempts and history.is_model_too_noisy:
        best: Attempt | None = history.last
    else:
        best = max(_failures(history), key=_progress_made, default=None)
    error = _cause(history, best)
    if history.attempts and history.last.passed:
        error = _with_working_opset(error, history.last.strategy.export, history.constraints.opset)
    if history.is_cut_short:
        error.message += "\nOther ways to export it are left, but too many attempts have failed."
    return error, best


def error_of(outcome: CheckResult, checker: Checker, stage: Stage | None) -> OnnxportError:
    """Explain why a file failed its check. `stage` is where that came in, if it is known."""
    if outcome.check and outcome.wrong_on:
        unoptimized = replace(checker.runtime, optimizes=False)
        return mismatch_error(outcome.check, outcome.wrong_on, stage, unoptimized)
    if outcome.error:
        return outcome.error
    fix = (
        "Compute that with other operators."
        if stage
        else "onnxport run with the same --target rewrites an operator that has another exact form."
    )
    error = target_error(outcome.culprits, outcome.candidate.sources, fix)
    names = [target.name for target in checker.targets]
    error.suggestions = possible_cures(outcome.failed_targets, names, bool(checker.prober.axes))
    return error


def tracing_strategy(constraints: Constraints) -> ExportStrategy | None:
    """Return the strategy that would export the model with its values frozen, if there is one."""
    return next((s for s in constraints.strategies() if s.exporter.freezes_values), None)


def _failures(history: History) -> list[Attempt]:
    """Return the attempts that could have given the file that was asked for."""
    return [
        attempt
        for attempt in history.exports
        if history.constraints.are_met_by(attempt.strategy.export)
        if not isinstance(attempt.error, _NO_FILE)
    ]


def _progress_made(attempt: Attempt) -> tuple[bool, bool, bool, bool, bool, int]:
    """Rank a failure. The file that got furthest shows the real obstacle."""
    outcome, prober = attempt.outcome, attempt.strategy.checker.prober
    probes_passed = list(prober).index(outcome.wrong_on) + 1 if outcome and outcome.wrong_on else 0
    return (
        attempt.failed_level is Level.ANSWERS,
        attempt.failed_level is Level.TARGETS,
        attempt.at_fault is not Stage.EXPORT,
        outcome is not None,
        attempt.failed_level is Level.SIZES,
        probes_passed,
    )


def _cause(history: History, best: Attempt | None) -> OnnxportError:
    checker, outcome = history.checker, best.outcome if best else None
    if history.attempts and isinstance(history.last.error, FINAL_ERRORS):
        return history.last.error
    if best and outcome and best.failed_level in (Level.TARGETS, Level.ANSWERS):
        return error_of(outcome, checker, best.at_fault)
    if best and outcome and outcome.wrong_on:
        error = error_of(outcome, checker, best.at_fault)
        error.suggestions = [
            # With an axis fixed, a cheaper strategy than this one usually works.
            s if "static" in s.options else replace(s, capture=best.strategy.export.capture)
            for s in error.suggestions
        ]
    else:
        error = _obstacle(history, outcome)
        error.suggestions = [*_other_exporters(error, history.constraints), *error.suggestions]
    if lifting := [attempt for attempt in history.exports if attempt.strategy.export.lifts]:
        _blame_loop(error, max(lifting, key=_progress_made), best)
    for attempt in history.attempts:
        if isinstance(why := attempt.error, CannotBranch) and not isinstance(why, NothingToJoin):
            error.message += f"\nThe branches cannot become If nodes: {why.message}."
    if not checker.baseline.analysis.leaks:
        blame_low_precision(error, checker.prober.model)
    return error


def _blame_loop(error: OnnxportError, lifting: Attempt, best: Attempt | None) -> None:
    """Say why lifting did not help. A loop that cannot be lifted is the cause itself."""
    why = lifting.error
    if not isinstance(why, _NO_FILE):
        if lifting is not best and lifting.reason not in error.message:
            error.message += f"\nWith Loop and If nodes, it fails too: {lifting.reason}"
    elif isinstance(why, CannotLift) and why.loop:
        is_elsewhere = why.location and why.location.short != why.loop.short
        place = f"\n{why.location}" if is_elsewhere else ""
        error.message = (
            f"This loop cannot become a Loop node:\n{why.loop}\n"
            f"That is because {why.message}.{place}"
        )
        error.fix = (
            "Let the loop hand only tensors and numbers from turn to turn, and lists of those, "
            "and compute with torch."
        )


def _obstacle(history: History, best: CheckResult | None) -> OnnxportError:
    """Say what kept every attempt from giving a file that runs."""
    analysis, failures = history.checker.baseline.analysis, _failures(history)
    # A file that does not load says less than a frozen value, which may be why it does not.
    if (
        best
        and best.error
        and (
            best.failed_level is Level.SIZES
            or not (best.candidate.baseline.analysis.leaks and best.check)
        )
    ):
        if isinstance(best.error, CannotLoad) and not best.error.fix:
            best.error.fix = half_precision_fix(best.candidate.graph)
        return best.error
    for attempt in failures:
        if isinstance(attempt.error, FrozenAxis):
            return _frozen_axis(attempt.error, history.checker.prober)
    attempts = [a for a in history.exports if not (a.passed or isinstance(a.error, _NO_FILE))]
    if missing := _missing_operators(attempts):
        error = unsupported_operator(missing, analysis.recording.operators)
        error.message = "\n".join([error.message, *_other_obstacles(attempts)])
        return error
    if leaks := (*analysis.leaks, *(analysis.bypassed if analysis.must_not_bypass else ())):
        tracing = tracing_strategy(history.constraints)
        frozen = leak_error(leaks, tracing.capture if tracing else None)
        if joined := [attempt for attempt in failures if attempt.strategy.export.branches]:
            reason = max(joined, key=_progress_made).reason
            frozen.message += f"\nExported path by path, it fails too: {reason}"
        return frozen
    return _every_exporter_failed(attempts)


def _with_working_opset(error: OnnxportError, works: ExportStrategy, asked: int) -> OnnxportError:
    if why := why_opset_is_out_of_reach(asked):
        error = ExportError(f"The model cannot be exported at opset {asked}. {why}")
    error.fix = ""
    error.suggestions = [Suggestion("It works with", {"opset": works.opset}, works.capture)]
    return error


def _other_exporters(error: OnnxportError, constraints: Constraints) -> list[Suggestion]:
    if isinstance(error, CannotLoad) and "--custom-ops" in error.fix:
        return []
    others = [e for e in available_exporters() if e not in constraints.exporters]
    return [Suggestion("It works with", {"exporter": exporter.name}) for exporter in others]


def _frozen_axis(frozen: FrozenAxis, prober: Prober) -> ExportError:
    lines = size_lines(prober, [prober.axes[frozen.axis]])
    others = [name for name in prober.axes if name != frozen.axis]
    return ExportError(
        f"{frozen.message}\n{lines}".strip(),
        suggestions=[Suggestion("Pass", {"static": True, "dynamic": others})],
    )


def _missing_operators(attempts: Sequence[Attempt]) -> list[UnsupportedOperator]:
    """Return the missing operators, without those that an attempt at a newer opset got past."""
    missing, exports = [], [attempt.strategy.export for attempt in attempts]
    for attempt, export in zip(attempts, exports, strict=True):
        if isinstance(error := attempt.error, UnsupportedOperator):
            newest = max(other.opset for other in exports if other.exporter == export.exporter)
            if error.first_opset is None or newest < error.first_opset:
                missing.append(error)
    return missing


def _other_obstacles(attempts: Sequence[Attempt]) -> list[str]:
    """Say why each exporter failed that lacks no operator, since it may have the one named."""
    return [
        f"{name} fails for another reason: {own[0].reason}"
        for name, own in _by_exporter(attempts).items()
        if not any(isinstance(attempt.error, UnsupportedOperator) for attempt in own)
    ]


def _every_exporter_failed(attempts: Sequence[Attempt]) -> ExportError:
    errors: dict[str, OnnxportError] = {}
    for name, own in _by_exporter(attempts).items():
        if found := [attempt.error for attempt in own if attempt.error]:
            # An operator that is missing here was no obstacle at the next opset.
            others = (error for error in found if not isinstance(error, UnsupportedOperator))
            errors[name] = next(others, found[-1])
    reasons = [f"  {name}: {error.message}" for name, error in errors.items()]
    failure = ExportError(
        "\n".join(["The model cannot be exported.", *reasons]), "-v shows the traceback."
    )
    if first := next(iter(errors.values()), None):
        failure.__cause__ = first.__cause__ or first
    return failure


def _by_exporter(attempts: Sequence[Attempt]) -> dict[str, list[Attempt]]:
    groups: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        groups.setdefault(attempt.strategy.export.exporter.name, []).append(attempt)
    return groups

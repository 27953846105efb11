"""Tries the export strategies, cheapest first, until one gives a good file."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxport._support import context
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError, Mismatch, OnnxportError
from onnxport.exporting.jobs import ExportJobs
from onnxport.exporting.protocol import ExportStrategy, Failure, UnsupportedOperator
from onnxport.exporting.strategies import (
    StrategyQueue,
    exporters_for,
    why_not_the_cheapest,
    why_opset_is_out_of_reach,
)
from onnxport.graph.interface import FrozenAxis
from onnxport.options import Options, first_opset
from onnxport.pipeline.candidates import Candidate, CandidateMaker
from onnxport.probing.baseline import Baseline
from onnxport.probing.size_guards import probe_past_guards
from onnxport.probing.trace_analysis.analysis import leak_error
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad
from onnxport.verifying.explain.mismatch import Stage, mismatch_error, size_lines
from onnxport.verifying.explain.operators import unsupported_operator


@dataclass(frozen=True)
class Attempt:
    strategy: ExportStrategy
    candidate: Candidate
    rewrites: list[str]


class ExportSearch:
    def __init__(
        self, model: PreparedModel, baseline: Baseline, jobs: ExportJobs, options: Options
    ) -> None:
        self.model, self.baseline, self.jobs, self.options = model, baseline, jobs, options
        self.analysis = baseline.analysis

    def run(self) -> Candidate:
        """The first good candidate, or else one with the error that best explains the failure."""
        queue = StrategyQueue(self.options, not self.analysis.leaks, self.analysis.can_be_captured)
        failures: list[Attempt] = []
        while strategy := queue.take():
            attempt = self._attempt(strategy)
            candidate, meets_request = attempt.candidate, queue.meets_request(strategy)
            if candidate.is_good and meets_request:
                return replace(candidate, repairs=self._repairs(attempt))
            if candidate.is_good:
                return self._rejection(failures, working_opset=strategy.opset)
            if meets_request:
                failures.append(attempt)
            if candidate.at_fault is not Stage.EXPORT:
                # A plugin is at fault, and would be with any other strategy.
                break
            queue.add_retries(Failure(strategy, candidate.error, bool(attempt.rewrites)))
        return self._rejection(failures)

    def _attempt(self, strategy: ExportStrategy) -> Attempt:
        context.progress(f"Exporting with {strategy}")
        rewrites: list[str] = []
        try:
            graph = self.jobs.export(strategy, self.baseline.example, self.analysis.harmless_values)
            rewrites = graph.rewrites
            if self.analysis.is_eager and self.model.sizes:
                probe_past_guards(self.baseline.survey, graph.guards)
            candidate = CandidateMaker(self.model, self.baseline, self.options).make(graph.path)
        except ExportError as error:
            candidate = Candidate(error=error)
        return Attempt(strategy, replace(candidate, exporter=strategy.exporter.name), rewrites)

    def _repairs(self, attempt: Attempt) -> list[str]:
        """What it took, beyond a plain export."""
        strategy, default_opset, leaks = attempt.strategy, self.options.opset, self.analysis.leaks
        frozen_at = leaks[0].location.short if leaks else None
        repairs = [why_not_the_cheapest(strategy, self.options, frozen_at)]
        if strategy.opset != default_opset:
            repairs.append(f"raised the opset to {strategy.opset}")
            why = why_opset_is_out_of_reach(default_opset)
            context.notice(
                f"The file has opset {strategy.opset}, not {default_opset}. {why}".strip()
            )
        if attempt.rewrites:
            repairs.append(f"rewrote {', '.join(attempt.rewrites)}")
        return list(filter(None, [*repairs, *attempt.candidate.repairs]))

    def _rejection(self, failures: list[Attempt], working_opset: int | None = None) -> Candidate:
        """`working_opset` is an opset that was not asked for, at which the export succeeded."""
        best = max((a.candidate for a in failures), key=self._progress_made, default=Candidate())
        error = self._error(best, failures)
        if working_opset:
            if why := why_opset_is_out_of_reach(self.options.opset):
                error = ExportError(
                    f"The model cannot be exported at opset {self.options.opset}. {why}"
                )
            error.fix = f"It works with --opset {working_opset}"
        elif (
            best.file and not self.options.keep_failed and isinstance(error, Mismatch | CannotLoad)
        ):
            error.fix = _joined(error.fix, "To look at the file, pass --keep-failed PATH.")
        if self.options.keep_failed and not best.file and self.analysis.leaks:
            best = self._with_values_frozen()
        if self.options.keep_failed and not best.file:
            context.notice("No file was exported, so --keep-failed has none to keep.")
        return replace(best, error=error)

    def _with_values_frozen(self) -> Candidate:
        """The file that the analysis ruled out, for a user who wants to see it all the same."""
        for exporter in exporters_for(self.options):
            if exporter.traces:
                return self._attempt(ExportStrategy(exporter, first_opset(self.options))).candidate
        return Candidate()

    def _progress_made(self, candidate: Candidate) -> tuple[bool, bool, int]:
        """Of several wrong files, the one that got furthest shows the real obstacle."""
        failed = candidate.failed
        probes_passed = list(self.baseline.probes).index(failed) + 1 if failed else 0
        return candidate.at_fault is not Stage.EXPORT, candidate.file is not None, probes_passed

    def _error(self, best: Candidate, failures: list[Attempt]) -> OnnxportError:
        model, baseline, leaks = self.model, self.baseline, self.analysis.leaks
        if best.check and best.failed:
            unoptimized = OnnxRuntime.from_options(self.options, optimizes=False)
            return mismatch_error(
                model, baseline, best.check, best.failed, best.at_fault, unoptimized
            )
        # A file that does not load says less than a frozen value, which may be why it does not.
        if best.file and best.error and not (leaks and best.check):
            return best.error
        errors = [attempt.candidate.error for attempt in failures]
        if frozen := next((error for error in errors if isinstance(error, FrozenAxis)), None):
            lines = size_lines(baseline.size_conditions, [model.plan.axes[frozen.axis]])
            return ExportError(f"{frozen.message}\n{lines}".strip(), "Pass --static.")
        error: OnnxportError
        if missing := next((e for e in errors if isinstance(e, UnsupportedOperator)), None):
            error = unsupported_operator(missing, self.analysis.recording.operators)
        else:
            error = leak_error(leaks) if leaks else _every_exporter_failed(failures)
        if self.options.exporter != "auto":
            error.fix = f"Without --exporter, the other exporter is tried too.\n{error.fix}"
        return error


def _every_exporter_failed(failures: list[Attempt]) -> ExportError:
    first_errors: dict[str, OnnxportError] = {}
    for attempt in failures:
        if attempt.candidate.error:
            first_errors.setdefault(attempt.strategy.exporter.name, attempt.candidate.error)
    reasons = [f"  {name}: {error.message}" for name, error in first_errors.items()]
    failure = ExportError(
        "\n".join(["The model cannot be exported.", *reasons]), "-v shows the traceback."
    )
    if first := next(iter(first_errors.values()), None):
        failure.__cause__ = first.__cause__ or first
    return failure


def _joined(advice: str, more: str) -> str:
    """The advice goes last, since it may end in a flag that is meant to be copied."""
    return f"{more}\n{advice}".strip()

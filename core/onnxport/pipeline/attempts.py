"""Tries the export strategies, cheapest first, until one gives a good file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxport._support import context
from onnxport.branching.export import BranchExport
from onnxport.branching.paths import CannotBranch, NothingToJoin
from onnxport.building.prepared import PreparedModel
from onnxport.errors import ExportError, Mismatch, OnnxportError, Suggestion, VerificationError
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
from onnxport.pipeline.candidates import Candidate, CandidateMaker, PathCheck
from onnxport.probing.baseline import Baseline
from onnxport.probing.size_guards import probe_past_guards
from onnxport.probing.trace_analysis.leak_error import leak_error
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.spec import Sizes
from onnxport.targeting.failure import TargetFailed
from onnxport.verifying.explain.low_precision import blame_low_precision
from onnxport.verifying.explain.mismatch import Stage, mismatch_error, size_lines
from onnxport.verifying.explain.operators import half_precision_fix, unsupported_operator


@dataclass(frozen=True)
class Attempt:
    strategy: ExportStrategy
    candidate: Candidate
    rewrites: list[str]


class ExportSearch:
    def __init__(
        self,
        model: PreparedModel,
        baseline: Baseline,
        jobs: ExportJobs,
        options: Options,
        targets: Sequence[TargetProcess] = (),
        trial: Suggestion | None = None,
    ) -> None:
        """In the `trial` of a suggestion, the strategies that are unlikely to work are skipped."""
        self.model, self.baseline, self.jobs, self.options = model, baseline, jobs, options
        self.analysis = baseline.analysis
        self.targets, self.trial = targets, trial
        self._wrong_sizes: list[Sizes] = []
        """Where a file without branches was wrong."""
        self._why_no_branches: CannotBranch | None = None

    def run(self) -> Candidate:
        """The first good candidate, or else one with the error that best explains the failure."""
        newest = min((target.info.newest_opset for target in self.targets), default=None)
        may_trace, may_capture = not self.analysis.leaks, self.analysis.can_be_captured
        queue = StrategyQueue(self.options, may_trace, may_capture, newest)
        if self.analysis.may_branch_on_values:
            # torch.export can follow a number into arithmetic, but never a truth value.
            is_truth = any(isinstance(leak.value, bool) for leak in self.analysis.leaks)
            queue.add_branching(first=is_truth)
        failures: list[Attempt] = []
        at_other_opsets: list[Attempt] = []
        while strategy := queue.take():
            meets_request = queue.meets_request(strategy)
            if self.trial and not (meets_request and self._is_worth_a_trial(strategy, failures)):
                continue
            attempt = self._attempt(strategy)
            candidate = attempt.candidate
            if isinstance(candidate.error, CannotBranch):
                # That holds whichever exporter makes the graphs.
                queue.drop_branching()
                self._why_no_branches = candidate.error
                continue
            if candidate.is_good and meets_request:
                return replace(candidate, repairs=self._repairs(attempt))
            if candidate.is_good:
                return self._rejection(failures, [], working_opset=strategy.opset)
            if candidate.is_model_too_noisy:
                return self._rejection([attempt], [])
            context.setback(f"{strategy} failed: {_reason(candidate)}")
            (failures if meets_request else at_other_opsets).append(attempt)
            if candidate.at_fault is not Stage.EXPORT:
                # A plugin is at fault, and would be with any other strategy.
                break
            if isinstance(candidate.error, TargetFailed):
                # The graph is right. Only another exporter may write it with other operators.
                queue.drop_exporter(strategy.exporter)
                continue
            queue.add_retries(Failure(strategy, candidate.error, bool(attempt.rewrites)))
            if self._may_be_about_a_size_branch(attempt):
                assert candidate.failed is not None
                self._wrong_sizes.append(candidate.failed.sizes)
                queue.add_next(replace(strategy, branches=True))
        return self._rejection(failures, at_other_opsets)

    def _may_be_about_a_size_branch(self, attempt: Attempt) -> bool:
        failed, strategy = attempt.candidate.failed, attempt.strategy
        is_first_trace = (
            strategy.exporter.traces and not strategy.branches and not self._wrong_sizes
        )
        has_branches = bool(self.analysis.recording.conditions)
        return is_first_trace and has_branches and bool(failed and failed.sizes != self.model.sizes)

    def _is_worth_a_trial(self, strategy: ExportStrategy, failures: list[Attempt]) -> bool:
        """The expected strategy at any opset, and the others only if that gave no file at all."""
        expected = self.trial.strategy if self.trial else None
        if expected is None:
            return True
        if (strategy.exporter, strategy.strict) == (expected.exporter, expected.strict):
            return True
        return bool(failures) and not any(attempt.candidate.file for attempt in failures)

    def _attempt(self, strategy: ExportStrategy) -> Attempt:
        context.progress(f"Exporting with {strategy}")
        if strategy.branches:
            return self._attempt_path_by_path(strategy)
        rewrites: list[str] = []
        try:
            graph = self.jobs.export(strategy, self.baseline.example, self.analysis.harmless_values)
            rewrites = graph.rewrites
            if self.analysis.is_eager and self.model.sizes:
                probe_past_guards(self.baseline.survey, graph.guards)
            candidate = self._maker(self.baseline).make(graph.path)
        except ExportError as error:
            candidate = Candidate(error=error)
        return Attempt(strategy, replace(candidate, exporter=strategy.exporter.name), rewrites)

    def _attempt_path_by_path(self, strategy: ExportStrategy) -> Attempt:
        export = BranchExport(self.model, self.baseline, self.jobs, self.options, strategy)
        try:
            joined = export.run(self._wrong_sizes)
            maker = self._maker(joined.sizes.baseline, joined.checks.check_paths)
            candidate = maker.best_repair(joined.sizes, joined.folder, joined.sources)
        except (ExportError, VerificationError) as error:
            candidate = Candidate(error=error)
        return Attempt(
            strategy, replace(candidate, exporter=strategy.exporter.name), export.rewrites
        )

    def _maker(self, baseline: Baseline, check_paths: PathCheck | None = None) -> CandidateMaker:
        return CandidateMaker(self.model, baseline, self.options, self.targets, check_paths)

    def _repairs(self, attempt: Attempt) -> list[str]:
        """What it took, beyond a plain export."""
        strategy, default_opset, leaks = attempt.strategy, self.options.opset, self.analysis.leaks
        frozen_at = leaks[0].location.short if leaks and not strategy.branches else None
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

    def _rejection(
        self,
        failures: list[Attempt],
        at_other_opsets: list[Attempt],
        working_opset: int | None = None,
    ) -> Candidate:
        """`working_opset` is an opset that was not asked for, at which the export succeeded."""
        right = [a.candidate for a in failures if isinstance(a.candidate.error, TargetFailed)]
        if right and not working_opset:
            return right[0]
        furthest = max(failures, key=self._progress_made, default=None)
        best = furthest.candidate if furthest else Candidate()
        mismatch = self._wrong_file(furthest) if furthest else None
        error = mismatch or self._no_right_file(best, failures, at_other_opsets)
        if self._why_no_branches and not isinstance(self._why_no_branches, NothingToJoin):
            error.message += (
                f"\nThe branches cannot become If nodes: {self._why_no_branches.message}."
            )
        if not working_opset and not self.analysis.leaks:
            blame_low_precision(error, self.model)
        if working_opset:
            if why := why_opset_is_out_of_reach(self.options.opset):
                error = ExportError(
                    f"The model cannot be exported at opset {self.options.opset}. {why}"
                )
            # That attempt was the test of this advice.
            error.fix, error.suggestions = f"It works with --opset {working_opset}", ()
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
        strategy = self._tracing_strategy()
        return self._attempt(strategy).candidate if strategy else Candidate()

    def _tracing_strategy(self) -> ExportStrategy | None:
        tracers = [exporter for exporter in exporters_for(self.options) if exporter.traces]
        return ExportStrategy(tracers[0], first_opset(self.options)) if tracers else None

    def _progress_made(self, attempt: Attempt) -> tuple[bool, bool, int]:
        """Of several wrong files, the one that got furthest shows the real obstacle."""
        candidate, failed = attempt.candidate, attempt.candidate.failed
        probes_passed = list(self.baseline.probes).index(failed) + 1 if failed else 0
        return candidate.at_fault is not Stage.EXPORT, candidate.file is not None, probes_passed

    def _wrong_file(self, attempt: Attempt) -> Mismatch | None:
        candidate = attempt.candidate
        if not (candidate.check and candidate.failed):
            return None
        unoptimized = OnnxRuntime.from_options(self.options, optimizes=False)
        error = mismatch_error(
            self.model,
            self.baseline,
            candidate.check,
            candidate.failed,
            candidate.at_fault,
            unoptimized,
        )
        error.suggestions = [
            # With an axis fixed, a cheaper strategy than this one usually works.
            found if "static" in found.options else replace(found, strategy=attempt.strategy)
            for found in error.suggestions
        ]
        return error

    def _no_right_file(
        self, best: Candidate, failures: list[Attempt], at_other_opsets: list[Attempt]
    ) -> OnnxportError:
        error = self._obstacle(best, failures, at_other_opsets)
        is_foreign = isinstance(error, CannotLoad) and "--custom-ops" in error.fix
        if self.options.exporter != "auto" and not is_foreign:
            everything = exporters_for(self.options.model_copy(update={"exporter": "auto"}))
            others = [
                Suggestion("It works with", {"exporter": exporter.name})
                for exporter in everything
                if exporter.name != self.options.exporter
            ]
            error.suggestions = [*others, *error.suggestions]
        return error

    def _obstacle(
        self, best: Candidate, failures: list[Attempt], at_other_opsets: list[Attempt]
    ) -> OnnxportError:
        leaks = self.analysis.leaks
        # A file that does not load says less than a frozen value, which may be why it does not.
        if best.file and best.error and not (leaks and best.check):
            if isinstance(best.error, CannotLoad) and not best.error.fix:
                best.error.fix = half_precision_fix(best.file.graph())
            return best.error
        errors = [attempt.candidate.error for attempt in failures]
        if frozen := next((error for error in errors if isinstance(error, FrozenAxis)), None):
            return self._frozen_axis(frozen)
        attempts = [*failures, *at_other_opsets]
        if missing := _missing_operators(attempts):
            error = unsupported_operator(missing, self.analysis.recording.operators)
            error.message = "\n".join([error.message, *_other_obstacles(attempts)])
            return error
        if leaks:
            refusal = leak_error(leaks, self._tracing_strategy())
            if joined := [attempt for attempt in failures if attempt.strategy.branches]:
                reason = _reason(max(joined, key=self._progress_made).candidate)
                refusal.message += f"\nExported path by path, it fails too: {reason}"
            return refusal
        return _every_exporter_failed(attempts)

    def _frozen_axis(self, frozen: FrozenAxis) -> ExportError:
        axes = self.model.plan.axes
        lines = size_lines(self.baseline.size_conditions, [axes[frozen.axis]])
        others = [name for name in axes if name != frozen.axis]
        return ExportError(
            f"{frozen.message}\n{lines}".strip(),
            suggestions=[Suggestion("Pass", {"static": True, "dynamic": others})],
        )


def _reason(candidate: Candidate) -> str:
    if candidate.check and candidate.failed:
        problem = candidate.check.verdicts[candidate.failed].problem
        return f"The file is wrong ({candidate.failed.label}): {problem}"
    return candidate.error.message if candidate.error else ""


def _missing_operators(attempts: list[Attempt]) -> list[UnsupportedOperator]:
    """Without those that an attempt at a newer opset got past."""
    missing = []
    for attempt in attempts:
        if isinstance(error := attempt.candidate.error, UnsupportedOperator):
            exporter = attempt.strategy.exporter
            newest = max(a.strategy.opset for a in attempts if a.strategy.exporter == exporter)
            if error.first_opset is None or newest < error.first_opset:
                missing.append(error)
    return missing


def _other_obstacles(attempts: list[Attempt]) -> list[str]:
    """Why each exporter failed that lacks no operator, since it may have the one that is named."""
    lacking = {
        attempt.strategy.exporter.name
        for attempt in attempts
        if isinstance(attempt.candidate.error, UnsupportedOperator)
    }
    reasons: dict[str, str] = {}
    for attempt in attempts:
        if (name := attempt.strategy.exporter.name) not in lacking:
            reasons.setdefault(name, _reason(attempt.candidate))
    return [f"{name} fails for another reason: {reason}" for name, reason in reasons.items()]


def _every_exporter_failed(failures: list[Attempt]) -> ExportError:
    first_errors: dict[str, OnnxportError] = {}
    for attempt in failures:
        name, error = attempt.strategy.exporter.name, attempt.candidate.error
        # An operator that is missing here was no obstacle at the next opset.
        if error and (
            name not in first_errors or isinstance(first_errors[name], UnsupportedOperator)
        ):
            first_errors[name] = error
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

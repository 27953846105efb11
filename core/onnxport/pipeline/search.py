"""The search for a good file: try a strategy, and let the history of attempts choose the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from onnxport._support import context
from onnxport.branching.paths import CannotBranch, WrongCondition
from onnxport.building.model.source_files import is_own_code
from onnxport.errors import Suggestion
from onnxport.exporting.lifting.lifts import CannotLift
from onnxport.exporting.protocol import ExportStrategy, FailedExport
from onnxport.exporting.strategies import Constraints
from onnxport.graph import editing
from onnxport.graph.exact_forms import EXACT_RULES, EXACT_STATISTICS, NON_FINITE
from onnxport.graph.portable.catalogue import MISSING_KERNELS, PORTABLE_RULES
from onnxport.graph.rules import rewritten
from onnxport.pipeline.attempts import Attempt, Strategy
from onnxport.pipeline.check import Checker, Level
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.errors import FalseAssumption
from onnxport.probing.assumptions.lifting import has_loops, may_lift
from onnxport.probing.assumptions.recording import Kind
from onnxport.probing.assumptions.sizes import UncheckedGuard
from onnxport.probing.assumptions.state import KeepsState
from onnxport.runtimes.protocol import CannotLoad
from onnxport.size_analysis.rounding import Repair
from onnxport.spec import Sizes
from onnxport.targeting.size_rules import size_rules
from onnxport.targeting.without_float64 import lacks_float64, replace_float64
from onnxport.verifying.mismatch import Stage

FINAL_ERRORS = (UncheckedGuard, KeepsState)
"""These are about the model, and end the search."""
_SLIGHT_ERROR = 1e-2


@dataclass
class History:
    """The attempts so far, on the probes of one checker."""

    checker: Checker
    constraints: Constraints
    trial: Suggestion | None = None
    """The advice that is being tried. Then strategies that are unlikely to work are skipped."""
    attempts: list[Attempt] = field(default_factory=list)
    is_probed_anew: bool = False
    is_cut_short: bool = False
    """The budget ran out while there were strategies left."""

    def add(self, attempt: Attempt) -> None:
        if attempt.strategy.checker is not self.checker:
            # What failed on other probes says nothing about these.
            self.checker, self.attempts, self.is_probed_anew = attempt.strategy.checker, [], True
        self.attempts.append(attempt)

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def good(self) -> Attempt | None:
        """The attempt whose file passed, unless its opset is not the one that was asked for."""
        passed = (attempt for attempt in self.attempts if attempt.passed)
        return next((a for a in passed if self.constraints.are_met_by(a.strategy.export)), None)

    def of_export(self, export: ExportStrategy) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.strategy.export == export]

    def representative(self, export: ExportStrategy) -> Attempt:
        """Return the attempt that says most about an export.

        That is the one which got past the probes last. Otherwise it is the plainest, since repairs
        that did not help would only cloud the cause.
        """
        attempts = self.of_export(export)
        if right := [attempt for attempt in attempts if _is_right_graph(attempt)]:
            return right[-1]
        return next((attempt for attempt in attempts if not attempt.faulty_pass), attempts[0])

    @property
    def exports(self) -> list[Attempt]:
        """The representative attempt of each export, in order."""
        exports = dict.fromkeys(attempt.strategy.export for attempt in self.attempts)
        return list(map(self.representative, exports))

    @property
    def has_right_graph(self) -> bool:
        """Whether the last export gave a graph that is right in ONNX Runtime."""
        return _is_right_graph(self.representative(self.last.strategy.export))

    @property
    def is_model_too_noisy(self) -> bool:
        outcome = self.last.outcome
        return bool(outcome and outcome.is_model_too_noisy) and not self.has_right_graph


def search(
    history: History, attempt: Callable[[Strategy], Attempt], retries: Iterator[object]
) -> None:
    """Add attempts to the history until one passes, or no strategy or no retry is left."""
    strategy = next_export(history)
    while strategy:
        history.add(attempt(strategy))
        if history.last.passed or history.last.failed_level is Level.ANSWERS:
            # Wrong answers of a right graph lie in the plugin's steps, which no strategy changes.
            return
        if not isinstance(history.last.error, CannotBranch | CannotLift):
            context.setback(f"{strategy.export} failed: {history.last.reason}")
        strategy = next_strategy(history)
        if strategy and next(retries, None) is None:
            history.is_cut_short = True
            return


def next_strategy(history: History) -> Strategy | None:
    if history.is_model_too_noisy:
        # Then no other file could be verified either.
        return _with_stable_inputs(history)
    return next(filter(None, (remedy(history) for remedy in REMEDIES)), None)


def _with_stable_inputs(history: History) -> Strategy | None:
    stable = None if history.is_probed_anew else history.checker.with_stable_inputs()
    return next_export(replace(history, checker=stable, attempts=[])) if stable else None


def without_faulty_pass(history: History) -> Strategy | None:
    strategy, name = history.last.strategy, history.last.faulty_pass
    if name is None or name in strategy.faulty_passes:
        return None
    return replace(strategy, faulty_passes=(*strategy.faulty_passes, name))


def without_float64(history: History) -> Strategy | None:
    """Replace the float64 of a right graph, if a target does not have that type."""
    if (right := _failing_on_a_target(history)) is None or right is not history.last:
        return None
    assert right.outcome and right.optimized
    candidate, folder = right.outcome.candidate, right.optimized.parent
    unloaded = (found.target for found in right.outcome.failed_targets if not found.is_loaded)
    if (target := next((t for t in unloaded if lacks_float64(t, folder)), None)) is None:
        return None
    assert candidate.sizes
    model, example = history.checker.prober.model, candidate.baseline.example
    found = replace_float64(editing.load(right.optimized), candidate.sizes.space, model, example)
    if found is None:
        return None
    repair = Repair(found.model, [*right.repairs, f"{found.description} for {target.name}"])
    caveats = (*right.strategy.caveats, *filter(None, [found.caveat]))
    return replace(right.strategy, repair=repair, rules=(), caveats=caveats)


def with_portable_rule(history: History) -> Strategy | None:
    """Write one kind of node in another exact form, if the graph is right and a target fails.

    No table says what each release of each runtime gets wrong. So the rules for the node at fault
    are tried first, and then the others, since the blame can be misplaced.
    """
    if (right := _failing_on_a_target(history)) is None:
        return None
    assert right.outcome and right.optimized
    tried = {attempt.strategy.portable_rule for attempt in history.of_export(right.strategy.export)}
    floats = right.outcome.candidate.baseline.analysis.recording.python_floats
    left = [r for r in (*PORTABLE_RULES, *size_rules(floats)) if r.description not in tried]
    choices = [(rule, finding, node) for finding, node in right.outcome.culprits for rule in left]
    choices.sort(key=lambda choice: not (choice[2] and choice[0].is_for(choice[2])))
    model = editing.load(right.optimized)
    for rule, finding, _ in choices:
        portable, applied = rewritten(model, [rule])
        if applied:
            done = [*right.repairs, f"{rule.description} for {finding.target.name}"]
            repair = Repair(portable, done)
            return replace(right.strategy, repair=repair, rules=(), portable_rule=rule.description)
    return None


def with_missing_kernels(history: History) -> Strategy | None:
    """Write in another form each node whose dtype ONNX Runtime lacks, if the file does not load."""
    strategy = history.last.strategy
    if not isinstance(history.last.error, CannotLoad) or MISSING_KERNELS[0] in strategy.rules:
        return None
    if not (strategy.repair and rewritten(strategy.repair.model, MISSING_KERNELS)[1]):
        return None
    return replace(strategy, rules=(*strategy.rules, *MISSING_KERNELS))


def without_one_rule(history: History) -> Strategy | None:
    """Leave out each exact rule in turn, in case it gave a node that is forbidden or missing."""
    export = history.last.strategy.export
    first = history.representative(export)
    if not (_has_unusable_node(first) and _has_unusable_node(history.last)):
        return None
    tried = [attempt.strategy.rules for attempt in history.of_export(export)]
    for rule in first.applied_rules:
        if (rules := tuple(r for r in first.strategy.rules if r is not rule)) not in tried:
            caveat = (
                f"The file is not usable once onnxport has {rule.description}. So it has the "
                "exporter's own nodes there, which may be less exact on rare values."
            )
            return replace(first.strategy, rules=rules, caveats=(caveat,))
    return None


def next_size_repair(history: History) -> Strategy | None:
    strategy = history.last.strategy
    if strategy.graph is None or history.has_right_graph:
        return None
    tried = [attempt.strategy.repair for attempt in history.of_export(strategy.export)]
    left = [repair for repair in strategy.graph.repairs if all(repair is not t for t in tried)]
    return replace(strategy, repair=left[0], rules=EXACT_RULES, caveats=()) if left else None


def with_non_finite_values(history: History) -> Strategy | None:
    """Pass NaN and infinity through each node as torch does, if the file is wrong on those."""
    last = history.last
    probe = last.outcome.wrong_on if last.outcome else None
    if probe is None or NON_FINITE in last.strategy.rules or probe.is_finite:
        return None
    return replace(last.strategy, rules=(*last.strategy.rules, NON_FINITE))


def with_float64_sums(history: History) -> Strategy | None:
    """Sum each norm's statistics exactly. That is slower, so only a file that needs it gets it."""
    last = history.last
    if history.has_right_graph or _has_tried_sums(history) or not _is_slightly_off(last):
        return None
    assert last.strategy.repair
    if not rewritten(last.strategy.repair.model, [EXACT_STATISTICS])[1]:
        return None
    return replace(last.strategy, rules=(*last.strategy.rules, EXACT_STATISTICS))


def next_export(history: History) -> Strategy | None:
    """Export the model in the cheapest way that is left."""
    constraints = history.constraints
    wanted, failures = _first_exports(constraints, history.checker), history.exports
    on_a_branch = next(filter(_size_that_may_branch, failures), None)
    for failure in failures:
        export = failure.strategy.export
        if failure.at_fault is not Stage.EXPORT or isinstance(failure.error, FINAL_ERRORS):
            # A plugin or the model is at fault, and would be with any other strategy.
            return None
        if isinstance(failure.error, WrongCondition):
            wanted = [other for other in wanted if not other.lifts]
        if export.lifts and isinstance(failure.error, CannotBranch | CannotLift):
            wanted = [o for o in wanted if not o.lifts or o.hides_export != export.hides_export]
        elif isinstance(failure.error, CannotBranch):
            # That holds whichever exporter makes the graphs.
            wanted = [o for o in wanted if not o.branches or o.hides_export != export.hides_export]
        elif failure.failed_level is Level.TARGETS:
            # The graph is right. Only another exporter may write it with other operators.
            wanted = [other for other in wanted if other.exporter != export.exporter]
        else:
            failed = FailedExport(export, failure.error, bool(failure.rewrites))
            retries = export.exporter.retries(failed, constraints.avoids_operators)
            wanted[:0] = [retry for retry in retries if retry not in wanted]
            if failure is on_a_branch:
                wanted.insert(0, replace(export, branches=True))
    left = constraints.untried(wanted, [failure.strategy.export for failure in failures])
    for export in left:
        if _is_worth_trying(export, history):
            wrong_at = _size_that_may_branch(on_a_branch) if on_a_branch else None
            return Strategy(history.checker, export, wrong_at)
    return None


REMEDIES: tuple[Callable[[History], Strategy | None], ...] = (
    without_faulty_pass,
    without_float64,
    with_portable_rule,
    with_missing_kernels,
    without_one_rule,
    with_non_finite_values,
    next_size_repair,
    with_float64_sums,
    next_export,
)
"""What may follow a failed attempt, cheapest first. The first that offers a strategy is taken.

Each must recognize its own earlier attempts in the history, and offer no strategy twice.
"""


def _first_exports(constraints: Constraints, checker: Checker) -> list[ExportStrategy]:
    """Return the strategies that would freeze none of the model's values."""
    analysis = checker.baseline.analysis
    others = _without_lifts(constraints, analysis)
    lifted = [
        replace(export, lifts=True, hides_export=analysis.must_not_bypass)
        for export in constraints.strategies()
        if export.exporter.tracer.sizes_are_tensors and analysis.tracer.sizes_are_tensors
    ]
    if analysis.analyser and has_loops(analysis, checker.prober):
        return [*lifted, *others]
    if analysis.analyser and analysis.analyser.counted_lines:
        # The loop seems to leave the same operators at any count, so a plain trace may be right.
        plain = [e for e in others[:1] if e.exporter.freezes_values and not e.branches]
        return [*plain, *lifted, *others[len(plain) :]]
    return [*others, *lifted] if may_lift(analysis) else others


def _without_lifts(constraints: Constraints, analysis: Assumptions) -> list[ExportStrategy]:
    whole = [
        export
        for export in constraints.strategies()
        if (not analysis.leaks if export.exporter.freezes_values else analysis.can_be_captured)
    ]
    # The bytecode capture cannot be steered.
    by_path = [replace(e, branches=True) for e in constraints.strategies() if not e.strict]
    if any(found.condition.kind is Kind.COUNTED for found in analysis.on_sizes):
        # Each path would still fix the turns of that loop.
        by_path = []
    as_run = [replace(export, hides_export=True) for export in by_path]
    if analysis.must_not_bypass:
        return as_run
    # A library's code for an export was written for it, and its other code may be hard to export.
    as_run = as_run if any(is_own_code(escape.line[0]) for escape in analysis.bypassed) else []
    if not analysis.may_branch_on_values:
        return [*whole[:1], *as_run, *whole[1:]]
    # torch.export can follow a number into arithmetic, but never into a decision.
    is_truth = any(leak.is_truth or leak.assumption for leak in analysis.leaks)
    return [*by_path, *as_run, *whole] if is_truth else [*whole, *by_path, *as_run]


def _size_that_may_branch(attempt: Attempt) -> Sizes | None:
    """Return the sizes at which a trace is wrong, if the model may take another branch there."""
    export, checker = attempt.strategy.export, attempt.strategy.checker
    is_one_trace = export.exporter.freezes_values and not export.branches
    if not (is_one_trace and attempt.outcome):
        return None
    if isinstance(attempt.error, FalseAssumption):
        return attempt.error.branches_at
    probe = attempt.outcome.wrong_on
    return probe.sizes if probe and probe.sizes != checker.prober.base else None


def _is_worth_trying(export: ExportStrategy, history: History) -> bool:
    """In a trial, allow the expected strategy, and the others only if that gave no file at all."""
    if history.trial is None:
        return True
    if not history.constraints.are_met_by(export):
        return False
    if history.trial.capture in (None, export.capture):
        return True
    return bool(history.attempts) and not any(attempt.outcome for attempt in history.attempts)


def _failing_on_a_target(history: History) -> Attempt | None:
    """Return the last export's latest right graph, if it has one that a target fails on."""
    attempt = history.representative(history.last.strategy.export)
    return attempt if attempt.failed_level is Level.TARGETS and attempt.optimized else None


def _has_unusable_node(attempt: Attempt) -> bool:
    return attempt.failed_level is Level.OPERATORS or isinstance(attempt.error, CannotLoad)


def _is_right_graph(attempt: Attempt) -> bool:
    return attempt.passed or attempt.failed_level in (Level.TARGETS, Level.ANSWERS)


def _has_tried_sums(history: History) -> bool:
    attempts = history.of_export(history.last.strategy.export)
    return any(EXACT_STATISTICS in attempt.strategy.rules for attempt in attempts)


def _is_slightly_off(attempt: Attempt) -> bool:
    outcome = attempt.outcome
    if not (outcome and outcome.check and outcome.wrong_on and attempt.at_fault is Stage.EXPORT):
        return False
    error = outcome.check.verdicts[outcome.wrong_on].error
    return error is not None and error < _SLIGHT_ERROR

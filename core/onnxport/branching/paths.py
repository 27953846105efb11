"""Finds the paths through a model's branches on values, by forcing each decision both ways."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxport.building.model.outputs import Keys
from onnxport.building.weights.tracking import WeightUsage
from onnxport.errors import ExportError, brief, listing
from onnxport.exporting.steering.decisions import (
    STEERABLE_CALLS,
    BranchChoices,
    Decision,
    DecisionKey,
)
from onnxport.exporting.steering.program import SteeredProgram, SteeredRun
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.leaks import find_leaks
from onnxport.probing.assumptions.recorder import Call
from onnxport.probing.assumptions.recording import Escape, Overrides, Recording
from onnxport.probing.prober import Prober
from onnxport.probing.unusual import unusual_feeds
from onnxport.spec import Feed, Sizes

MAX_PATHS = 32

Decisions = tuple[Decision, ...]
Forced = Mapping[DecisionKey, bool]


class CannotBranch(ExportError):
    """The message is a reason why the model's branches cannot become If nodes."""


class WrongCondition(CannotBranch):
    """The exporter computes a condition wrongly, and would in any other file."""


class NothingToJoin(CannotBranch):
    """What is wrong with the model's export is no branch, so the user need not hear of If."""


@dataclass(frozen=True, eq=False)
class CodePath:
    """One way through the model's branches."""

    decisions: Decisions
    """All that the model takes on it, in order, with those that never go the other way."""
    sizes: Sizes
    example: Feed
    """Inputs at those sizes on which the model runs when it is sent down this path."""
    recording: Recording
    hooked_count: int
    """How many functions were instrumented in that run."""
    selects_nothing: bool
    """The model runs on it only if its selections are made empty."""

    @property
    def on_values(self) -> Decisions:
        return tuple(decision for decision in self.decisions if not decision.is_on_size)


def forcing(decisions: Sequence[Decision]) -> Forced:
    """Return the outcomes to force. The code behind a decision on a size relies on that size."""
    return {d.key: d.outcome for d in decisions if not d.is_on_size}


class PathFinder:
    def __init__(self, prober: Prober, analysis: Assumptions, hides_export: bool) -> None:
        assert analysis.analyser
        self.paths: list[CodePath] = []
        self.accepted: list[Escape] = []
        """The values that leak on some path, at lines that the user allowed with `--accept`."""
        self.tracer = analysis.tracer
        self.has_met_a_library = False
        self._lifting = analysis.lifts.applied_to if analysis.lifts else None
        self.program = (
            self._lifting(prober.model.program) if self._lifting else prober.model.program
        )
        """The unpatched model, with the code in which its decisions were found."""
        self._prober, self._model, self._analyser = prober, prober.model, analysis.analyser
        self._leaks = (*analysis.leaks, *(analysis.bypassed if hides_export else ()))
        self._instrumented = self._analyser.recorder.instrumented
        self._choices = BranchChoices(
            frozenset(leak.key for leak in self._leaks if leak.call in STEERABLE_CALLS),
            frozenset(analysis.recording.size_branches),
            instrumented=self._instrumented,
            hides_export=hides_export,
        )
        self._starts: list[tuple[Sizes, Feed, Forced]] = []
        self._output_keys = set[frozenset[Keys]]()
        self._lines_of_last_run = set[tuple[str, int]]()
        self._lines_on_paths = set[tuple[str, int]]()

    def choices_for(self, path: CodePath) -> BranchChoices:
        return replace(
            self._choices, forced=forcing(path.decisions), selects_nothing=path.selects_nothing
        )

    def add(self, sizes: Sizes, feed: Feed, forced: Forced) -> None:
        """Add every path that values can lead to at these sizes, after the `forced` decisions."""
        self._starts.append((sizes, feed, forced))
        new = self._explore(sizes, feed, forced)
        # A further branch changes the decisions on every path that passes it, so all start anew.
        while self._is_outdated() or self._reveal_branches(new):
            self.paths.clear()
            new = [path for start in self._starts for path in self._explore(*start)]
        if len(self._output_keys) > 1:
            raise CannotBranch("the paths return their outputs under different keys")

    def require_every_leak_met(self) -> None:
        """Refuse a branch on a value that lies behind a condition on sizes that was not met."""
        for leak in self._leaks:
            if leak.line not in self._lines_on_paths:
                raise CannotBranch(
                    f"the sizes that lead to {leak.location.short} cannot be worked out"
                )

    def require_weights_loaded(self) -> None:
        """Refuse a path that reads weights which the checkpoint lacks."""
        model, usage = self._model, WeightUsage()
        for path in self.paths if model.unloaded else ():
            steered = SteeredRun(self.choices_for(path), parts=["outputs"], tracer=self.tracer)
            model.snapshot.restore()
            SteeredProgram(self.program, steered).inside(lambda: usage).run(path.example)
        for weights in model.unloaded:
            weights.require_unused(usage.unused(model.program.model))

    def observe(self, feed: Feed, forced: Forced) -> Decisions | None:
        """Return the decisions that the model takes on these inputs, or None if it raises."""
        recording, decisions = self._run(feed, forced)
        return None if recording.error else decisions

    def as_run(self, path: CodePath) -> Call:
        """Return the call that sends the unpatched model down a path's branches on values."""
        choices = replace(self.choices_for(path), size_sites=frozenset())
        return Call(
            path.example, steered=SteeredRun(choices, parts=["outputs"]), lifting=self._lifting
        )

    def record(self, path: CodePath, feed: Feed, overrides: Overrides | None = None) -> Recording:
        return self._run(feed, forcing(path.decisions), path.selects_nothing, overrides)[0]

    def _explore(self, sizes: Sizes, feed: Feed, start: Forced) -> list[CodePath]:
        found, pending = list[CodePath](), [start]
        while pending:
            forced = pending.pop()
            path = self._follow(sizes, feed, forced)
            if any(path.decisions == known.decisions for known in self.paths):
                continue
            found.append(path)
            self.paths.append(path)
            for index, decision in enumerate(path.decisions):
                if not decision.is_on_size and decision.key not in forced:
                    other_way = {decision.key: not decision.outcome}
                    pending.append({**forcing(path.decisions[:index]), **other_way})
            if len(self.paths) + len(pending) > MAX_PATHS:
                raise CannotBranch(f"more than {MAX_PATHS} paths lead through them")
        return found

    def _follow(self, sizes: Sizes, feed: Feed, forced: Forced) -> CodePath:
        """Run one path. Its code may rely on its conditions, and need inputs that meet them."""
        others = ((other, False) for other in unusual_feeds(self._prober, sizes))
        errors = []
        for example, selects_nothing in itertools.chain([(feed, False), (feed, True)], others):
            recording, decisions = self._run(example, forced, selects_nothing)
            if not recording.error:
                hooked_count = len(self._instrumented)
                self._lines_on_paths |= self._lines_of_last_run
                return CodePath(decisions, sizes, example, recording, hooked_count, selects_nothing)
            errors.append(recording.error)
        raise CannotBranch(
            f"on one path the model fails with every input that was tried ({brief(errors[0])})"
        )

    def _run(
        self,
        feed: Feed,
        forced: Forced,
        selects_nothing: bool = False,
        overrides: Overrides | None = None,
    ) -> tuple[Recording, Decisions]:
        steered = SteeredRun(replace(self._choices, forced=forced, selects_nothing=selects_nothing))
        call = Call(feed, overrides or {}, steered, lifting=self._lifting)
        recording = self._analyser.recorder.as_exported(call, self.tracer)
        if not (overrides or recording.error):
            self._output_keys.add(frozenset(steered.output_keys))
        self.has_met_a_library |= any(steered.libraries_met)
        self._lines_of_last_run = steered.lines | {e.line for e in recording.escapes.values()}
        if not recording.size_branches <= (known := self._choices.size_sites):
            self._choices = replace(self._choices, size_sites=known | recording.size_branches)
            return self._run(feed, forced, selects_nothing, overrides)
        return recording, tuple(steered.taken)

    def _reveal_branches(self, paths: list[CodePath]) -> bool:
        """Analyse each path as a model of its own. Raises if one has a leak that is no branch."""
        unsteerable = list[Escape]()
        for path in paths:
            leaks = self._leaks_on(path)
            if self._steer(leaks):
                return True
            unsteerable += leaks
        if unsteerable:
            raise self._leak_error(unsteerable)
        return False

    def _leaks_on(self, path: CodePath) -> list[Escape]:
        def is_suspect(escape: Escape) -> bool:
            # A steered condition is forced on the path, so no override could change it.
            return not (escape.is_truth and escape.key in self._choices.value_sites)

        leaks = list[Escape]()
        rerun = partial(self.record, path, path.example)
        for leak in find_leaks(path.recording, rerun, is_suspect):
            (self.accepted if self._analyser.accepts(leak.location) else leaks).append(leak)
        return leaks

    def _steer(self, leaks: list[Escape]) -> bool:
        """Steer those that may be branches from now on. Returns whether any is new."""
        known = self._choices.value_sites
        branches = {leak.key for leak in leaks if leak.call in STEERABLE_CALLS} - known
        self._choices = replace(self._choices, value_sites=known | branches)
        return bool(branches)

    def _is_outdated(self) -> bool:
        """Return whether a path was followed before one of its functions was instrumented."""
        return any(path.hooked_count < len(self._instrumented) for path in self.paths)

    def _leak_error(self, leaks: Sequence[Escape]) -> CannotBranch:
        known = {leak.location.short for leak in self._leaks}
        if new := sorted({leak.location.short for leak in leaks} - known):
            return CannotBranch(f"on one path a value also leaves the graph at {listing(new)}")
        return NothingToJoin("the value does more than choose a path")

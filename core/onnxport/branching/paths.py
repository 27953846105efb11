"""Finds the paths through a model's branches on values, by forcing each decision both ways."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxport.building.inputs.draw import made_consistent, takes_gain
from onnxport.building.model.outputs import Keys
from onnxport.building.weights.tracking import WeightUsage
from onnxport.errors import ExportError, brief, listing
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.steering.decisions import (
    STEERABLE_CALLS,
    BranchChoices,
    Decision,
    DecisionKey,
)
from onnxport.exporting.steering.program import SteeredProgram, SteeredRun
from onnxport.probing.prober import Prober
from onnxport.probing.trace_analysis.analysis import TraceAnalysis
from onnxport.probing.trace_analysis.leaks import find_leaks
from onnxport.probing.trace_analysis.recorder import Escape, Overrides, Recording, record
from onnxport.spec import Feed, Sizes

MAX_PATHS = 32
_GAINS = (1e2, 1e4, 1e6, 1e-3)

Decisions = tuple[Decision, ...]
Forced = Mapping[DecisionKey, bool]


class CannotBranch(ExportError):
    """The message is a reason why the model's branches cannot become If nodes."""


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
    stand_in_count: int
    """How many names were replaced in that run."""
    selects_nothing: bool
    """The model runs on it only if its selections are made empty."""

    @property
    def on_values(self) -> Decisions:
        return tuple(decision for decision in self.decisions if not decision.is_on_size)


def forcing(decisions: Sequence[Decision]) -> Forced:
    """Return the outcomes to force. The code behind a decision on a size relies on that size."""
    return {d.key: d.outcome for d in decisions if not d.is_on_size}


class PathFinder:
    def __init__(
        self, prober: Prober, analysis: TraceAnalysis, opset: int, accept: Sequence[str]
    ) -> None:
        self.paths: list[CodePath] = []
        self.accepted: list[Escape] = []
        """The values that leak on some path, at lines that the user allowed with `--accept`."""
        self.tracer = analysis.tracer
        self._prober, self._model, self._leaks = prober, prober.model, analysis.leaks
        self._opset, self._accept = opset, accept
        value_sites = frozenset(leak.key for leak in analysis.leaks if leak.call in STEERABLE_CALLS)
        self._choices = BranchChoices(value_sites, analysis.recording.size_branches)
        self._starts: list[tuple[Sizes, Feed, Forced]] = []
        self._output_keys = set[frozenset[Keys]]()
        self._lines_of_last_run = set[tuple[str, int]]()
        self._lines_on_paths = set[tuple[str, int]]()

    @property
    def has_library_stand_ins(self) -> bool:
        """Whether `math` or NumPy was replaced. No exporter follows those by itself."""
        return not all(stand_in.is_built_in for stand_in in self._choices.stand_ins)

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
            if (leak.location.file, leak.location.line) not in self._lines_on_paths:
                raise CannotBranch(
                    f"the sizes that lead to {leak.location.short} cannot be worked out"
                )

    def require_weights_loaded(self) -> None:
        """Refuse a path that reads weights which the checkpoint lacks."""
        model, usage = self._model, WeightUsage()
        for path in self.paths if model.unloaded else ():
            steered = SteeredRun(self.choices_for(path), parts=["outputs"], tracer=self.tracer)
            model.snapshot.restore()
            SteeredProgram(model.program, steered).inside(lambda: usage).run(path.example)
        for weights in model.unloaded:
            weights.require_unused(usage.unused(model.program.model))

    def observe(self, feed: Feed, forced: Forced) -> Decisions | None:
        """Return the decisions that the model takes on these inputs, or None if it raises."""
        recording, decisions = self._run(feed, forced)
        return None if recording.error else decisions

    def record(self, path: CodePath, feed: Feed, overrides: Overrides | None = None) -> Recording:
        return self._run(feed, forcing(path.decisions), path.selects_nothing, overrides)[0]

    def unusual_feeds(self, sizes: Sizes) -> Iterator[Feed]:
        """Yield inputs that may take a path which noise does not."""
        model, probes = self._model, self._prober
        yield from [p.feed for p in probes if p.sizes == sizes and (p.sample or not p.is_usual)]
        if not any(map(takes_gain, model.plan.specs)):
            return
        for gain in _GAINS:
            noise = model.draw(sizes, 0, gain)
            for change in (np.positive, np.abs, lambda array: -np.abs(array)):
                inputs = zip(model.plan.specs, noise, strict=True)
                feed = tuple(np.asarray(change(a)) if takes_gain(spec) else a for spec, a in inputs)
                yield made_consistent(model.plan, feed, np.random.default_rng(model.seed))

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
        others = ((other, False) for other in self.unusual_feeds(sizes))
        errors = []
        for example, selects_nothing in itertools.chain([(feed, False), (feed, True)], others):
            recording, decisions = self._run(example, forced, selects_nothing)
            if not recording.error:
                stand_in_count = len(self._choices.stand_ins)
                self._lines_on_paths |= self._lines_of_last_run
                return CodePath(
                    decisions, sizes, example, recording, stand_in_count, selects_nothing
                )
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
        rewrites = StandardRewrites(self._model.plan, self._opset, self.tracer.sizes_are_tensors)
        steered = SteeredRun(replace(self._choices, forced=forced, selects_nothing=selects_nothing))
        with self._model.patched(rewrites.active) as program:
            recording = record(SteeredProgram(program, steered), feed, self.tracer, overrides or {})
        if not (overrides or recording.error):
            self._output_keys.add(frozenset(steered.output_keys))
        escapes = recording.escapes.values()
        self._lines_of_last_run = steered.lines | {
            (e.location.file, e.location.line) for e in escapes
        }
        choices = self._choices
        # A model that imports a name on each call undoes its stand-in, and would miss it for ever.
        missing = [
            stand_in for stand_in in steered.missing_stand_ins if stand_in not in choices.stand_ins
        ]
        if missing or not recording.size_branches <= choices.size_sites:
            self._choices = replace(
                choices,
                size_sites=choices.size_sites | recording.size_branches,
                stand_ins=(*choices.stand_ins, *missing),
            )
            return self._run(feed, forced, selects_nothing, overrides)
        return recording, tuple(steered.taken)

    def _reveal_branches(self, paths: list[CodePath]) -> bool:
        """Analyse each path as a model of its own. Raises if one has a leak that is no branch.

        A truth value is tested in one run and a number in dozens. Each new branch starts the search
        anew, so the numbers wait until the truth values reveal no more.
        """
        for path in paths:
            if self._steer(self._leaks_on(path, with_numbers=False)):
                return True
        for path in paths:
            leaks = self._leaks_on(path, with_numbers=True)
            if self._steer(leaks):
                return True
            if leaks:
                raise self._leak_error(leaks)
        return False

    def _leaks_on(self, path: CodePath, with_numbers: bool) -> list[Escape]:
        def is_suspect(escape: Escape) -> bool:
            if isinstance(escape.value, bool):
                # A steered condition is forced on the path, so no override could change it.
                return escape.key not in self._choices.value_sites
            return with_numbers

        leaks = list[Escape]()
        rerun = partial(self.record, path, path.example)
        for leak in find_leaks(path.recording, rerun, is_suspect):
            is_accepted = any(map(leak.location.is_named_by, self._accept))
            (self.accepted if is_accepted else leaks).append(leak)
        return leaks

    def _steer(self, leaks: list[Escape]) -> bool:
        """Steer those that may be branches from now on. Returns whether any is new."""
        known = self._choices.value_sites
        branches = {leak.key for leak in leaks if leak.call in STEERABLE_CALLS} - known
        self._choices = replace(self._choices, value_sites=known | branches)
        return bool(branches)

    def _is_outdated(self) -> bool:
        """Return whether a path was followed before a name that it may call was replaced."""
        return any(path.stand_in_count < len(self._choices.stand_ins) for path in self.paths)

    def _leak_error(self, leaks: Sequence[Escape]) -> CannotBranch:
        known = {leak.location.short for leak in self._leaks}
        if new := sorted({leak.location.short for leak in leaks} - known):
            return CannotBranch(f"on one path a value also leaves the graph at {listing(new)}")
        return NothingToJoin("the value does more than choose a path")

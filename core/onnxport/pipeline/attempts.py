"""Makes one attempt: export, repair, optimize, post-process, check, and find the stage at fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from onnxport._runner import cache
from onnxport._support import context
from onnxport.branching.export import BranchExport
from onnxport.branching.regions import RegionChecks
from onnxport.errors import ExportError, OnnxportError, VerificationError, brief
from onnxport.exporting.jobs import ExportJobs
from onnxport.exporting.protocol import ExportStrategy
from onnxport.fusing import stage as fusing
from onnxport.graph import editing, interface, metadata, store
from onnxport.graph.exact_forms import EXACT_RULES
from onnxport.graph.packing import ModelFile
from onnxport.graph.rules import Rule, rewritten
from onnxport.optimizing import passes
from onnxport.pipeline.check import Candidate, Checker, CheckResult, Level, PathCheck
from onnxport.probing.assumptions.lifting import Lifter
from onnxport.probing.baseline import Baseline
from onnxport.probing.guards import add_sizes_past_guards
from onnxport.runtimes.protocol import Runtime
from onnxport.size_analysis.rounding import Repair
from onnxport.size_analysis.stage import SizeAnalysis, analyse_sizes
from onnxport.spec import Sizes
from onnxport.verifying.check import CheckedPath
from onnxport.verifying.limits import axes_wrong_outside, limit_rule
from onnxport.verifying.mismatch import Stage, patch_is_wrong


@dataclass(frozen=True, eq=False)
class AnalysedGraph:
    """What an exporter made. Several attempts may start from it."""

    repairs: Sequence[Repair]
    """The graph with each way to repair its rounding of sizes, likeliest first."""
    sizes: SizeAnalysis | None
    baseline: Baseline
    folder: Path
    """Where its weights are."""
    sources: Mapping[str, str]
    """For each exported node's name, the stack trace that made it."""
    rewrites: Sequence[str]
    check_paths: PathCheck | None = None
    notes: context.Notes = field(default_factory=context.Notes)


@dataclass(frozen=True)
class Strategy:
    """One way to make a file."""

    checker: Checker
    export: ExportStrategy
    wrong_at: Sizes | None = None
    """Where a file without branches was wrong, so that a path may start there."""
    graph: AnalysedGraph | None = None
    """An earlier attempt's, which spares the export."""
    repair: Repair | None = None
    """The form of that graph to start from, if not its likeliest."""
    rules: tuple[Rule, ...] = field(default_factory=lambda: EXACT_RULES)
    faulty_passes: tuple[str, ...] = ()
    """The optimizer passes that were seen to change the results."""
    portable_rule: str = ""
    """The description of the last rule that was applied for the sake of a target."""
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attempt:
    strategy: Strategy
    """With the graph and the repair filled in, if it got that far."""
    outcome: CheckResult | None = None
    export_error: OnnxportError | None = None
    """Why there is no file to check."""
    rewrites: Sequence[str] = ()
    repairs: Sequence[str] = ()
    """What was done to the exporter's graph, in words."""
    applied_rules: Sequence[Rule] = ()
    optimized: Path | None = None
    """The graph before a plugin's `post_process`."""
    at_fault: Stage = Stage.EXPORT
    faulty_pass: str | None = None
    notes: context.Notes = field(default_factory=context.Notes)
    """Its notices and caveats, which reach the user only if this attempt's file or error does."""

    @property
    def passed(self) -> bool:
        return self.outcome is not None and self.outcome.passed

    @property
    def failed_level(self) -> Level | None:
        return self.outcome.failed_level if self.outcome else None

    @property
    def error(self) -> OnnxportError | None:
        return self.outcome.error if self.outcome else self.export_error

    @property
    def reason(self) -> str:
        return self.outcome.reason if self.outcome else self.error.message if self.error else ""


@dataclass(frozen=True)
class FileMaker:
    jobs: ExportJobs
    skipped_passes: frozenset[str]
    output: Path
    """Where the file will be written. Its name goes into that of a data file."""
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    def attempt(self, strategy: Strategy) -> Attempt:
        """Carry out a strategy. Whatever goes wrong with it leaves the others to be tried."""
        rewrites: list[str] = []
        with context.set_aside() as notes:
            try:
                graph = strategy.graph or self._export(strategy, rewrites)
                strategy = replace(
                    strategy, graph=graph, repair=strategy.repair or graph.repairs[0]
                )
                attempt = self._finish(strategy)
            except (ExportError, VerificationError) as error:
                attempt = Attempt(strategy, export_error=error, rewrites=rewrites)
        return replace(attempt, notes=notes)

    def _export(self, strategy: Strategy, rewrites: list[str]) -> AnalysedGraph:
        """Export the model and analyse the graph's sizes. This adds to `rewrites` as it goes."""
        context.progress(f"Exporting with {strategy.export}")
        export = self._export_each_path if strategy.export.branches else self._export_whole
        export = self._export_lifted if strategy.export.lifts else export
        with context.set_aside() as notes, _odd_graphs_failing():
            return replace(export(strategy, strategy.checker.baseline, rewrites), notes=notes)

    def _export_lifted(
        self, strategy: Strategy, baseline: Baseline, rewrites: list[str]
    ) -> AnalysedGraph:
        """Lift the loops and branches. The branches that are left are exported path by path."""
        prober, how = strategy.checker.prober, strategy.export
        assert baseline.comparison
        lifted = Lifter(prober, baseline.analysis, baseline.example, how.hides_export).lifted()
        checks = RegionChecks(prober, lifted, baseline)
        by_path = how.branches or lifted.analysis.leaks
        export = self._export_each_path if by_path else self._export_whole
        graph = export(strategy, checks.baseline, rewrites)
        repairs = [Repair(r.model, [*checks.descriptions, *r.descriptions]) for r in graph.repairs]

        def check_paths(file: ModelFile, runtime: Runtime) -> list[CheckedPath]:
            paths = graph.check_paths(file, runtime) if graph.check_paths else ()
            return [*paths, *checks.check(file, runtime)]

        sources = {**graph.sources, **checks.sources_in(repairs[0].model)}
        return replace(graph, repairs=repairs, sources=sources, check_paths=check_paths)

    def _export_whole(
        self, strategy: Strategy, baseline: Baseline, rewrites: list[str]
    ) -> AnalysedGraph:
        prober, analysis = strategy.checker.prober, baseline.analysis
        exported = self.jobs.export(
            strategy.export, baseline.example, analysis.harmless_values, lifts=analysis.lifts
        )
        rewrites += exported.rewrites
        if analysis.needs_guards:
            add_sizes_past_guards(prober, exported.guards)
        proto, folder = store.load(exported.path, weights=False), exported.path.parent
        sources = {node.name: node.doc_string for node in store.nodes(proto)}
        _declare_interface(proto, baseline)
        model = editing.from_proto(proto, folder)
        if baseline.comparison is None:
            return AnalysedGraph([Repair(model)], None, baseline, folder, sources, rewrites)
        sizes = analyse_sizes(model, prober, analysis.recording.python_floats)
        return AnalysedGraph(sizes.repairs, sizes, baseline, folder, sources, rewrites)

    def _export_each_path(
        self, strategy: Strategy, baseline: Baseline, rewrites: list[str]
    ) -> AnalysedGraph:
        checker, how = strategy.checker, strategy.export
        export = BranchExport(checker.prober, baseline, self.jobs, how, rewrites)
        joined = export.run(strategy.wrong_at, checker.runtime)
        return AnalysedGraph(
            joined.sizes.repairs,
            joined.sizes,
            joined.baseline,
            joined.folder,
            joined.sources,
            rewrites,
            joined.checks.check_paths,
        )

    def _finish(self, strategy: Strategy) -> Attempt:
        graph, repair, checker = strategy.graph, strategy.repair, strategy.checker
        assert graph and repair
        context.adopt(graph.notes)
        for caveat in strategy.caveats:
            context.caveat(caveat)
        for name in strategy.faulty_passes:
            passes.report_left_out(name, "changed the results")
        with _odd_graphs_failing():
            model, applied = rewritten(repair.model, strategy.rules)
            raw = editing.save(model, graph.folder / f"attempt{next(self._numbers)}.onnx")
        skipped = self.skipped_passes.union(strategy.faulty_passes)
        optimized = passes.optimize(raw, skipped, checker.forbidden)
        last = unfused = [raw, *optimized.values()][-1]
        fusions: list[str] = []
        if fusing.NAME not in skipped:
            inputs, provider = graph.baseline.inputs, checker.runtime.provider
            sizes, forbidden = checker.prober.base, checker.forbidden
            last, fusions = fusing.fuse(last, inputs, sizes, provider, forbidden)
            optimized |= {fusing.NAME: last} if fusions else {}
        limited, limits = self._with_limits(last, strategy)
        outcome = checker.check(self._candidate(_post_process(limited, strategy), strategy))
        attempt = Attempt(
            strategy,
            outcome,
            rewrites=graph.rewrites,
            repairs=[*(r.description for r in applied), *repair.descriptions, *fusions, *limits],
            applied_rules=applied,
            optimized=last,
        )
        if fusions and outcome.failed_level not in (None, Level.PROBES):
            # Only the check of the answers writes the cache in place.
            plain = self._candidate(_post_process(unfused, strategy), strategy)
            with context.set_aside():
                is_to_blame = checker.check(plain).passed
            return replace(attempt, faulty_pass=fusing.NAME) if is_to_blame else attempt
        if outcome.failed_level is not Level.PROBES or outcome.is_model_too_noisy:
            return attempt
        return self._with_stage_at_fault(attempt, outcome, raw, optimized)

    def _with_limits(self, path: Path, strategy: Strategy) -> tuple[Path, list[str]]:
        """Make the file fail outside the range of each axis where it would be wrong there."""
        checker, prober = strategy.checker, strategy.checker.prober
        assert strategy.graph
        if not (prober.outside and (comparison := strategy.graph.baseline.comparison)):
            return path, []
        file = ModelFile.pack(path, self.output)
        names = axes_wrong_outside(file, prober, comparison, checker.runtime)
        rules = [limit_rule(prober.axes[name], prober.model.plan) for name in names]
        model, applied = rewritten(editing.load(path), rules)
        limited = editing.save(model, path.with_stem(f"{path.stem}-limited")) if applied else path
        return limited, [rule.description for rule in applied]

    def _with_stage_at_fault(
        self, attempt: Attempt, outcome: CheckResult, raw: Path, optimized: Mapping[str, Path]
    ) -> Attempt:
        """Go back through the stages, to find the first one after which the file is wrong."""
        context.progress("Looking for the stage at fault")

        def compare(path: Path) -> CheckResult:
            candidate = self._candidate(path, attempt.strategy)
            return attempt.strategy.checker.compare(candidate, outcome.wrong_on)

        if not (unoptimized := compare(raw)).passed:
            check, probe = unoptimized.check, unoptimized.wrong_on
            stage = (
                Stage.PATCH if check and probe and patch_is_wrong(check, probe) else Stage.EXPORT
            )
            return replace(attempt, outcome=unoptimized, at_fault=stage)
        for name, path in optimized.items():
            if not compare(path).passed:
                return replace(attempt, faulty_pass=name)
        return replace(attempt, at_fault=Stage.POST_PROCESSING)

    def _candidate(self, path: Path, strategy: Strategy) -> Candidate:
        file, graph = ModelFile.pack(path, self.output), strategy.graph
        assert graph
        return Candidate(
            file,
            file.graph(),
            graph.baseline,
            graph.sizes,
            strategy.checker.prober.model.steps,
            range(len(graph.baseline.inputs)),
            graph.sources,
            graph.check_paths,
            strategy.export.exporter.freezes_values,
        )


@contextmanager
def _odd_graphs_failing() -> Iterator[None]:
    """Fail only this attempt if an exporter's graph is one that a library cannot work on."""
    try:
        yield
    except (OnnxportError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ExportError(f"Its graph cannot be processed: {brief(error)}") from error


def _post_process(path: Path, strategy: Strategy) -> Path:
    """Add the metadata, and call the plugins' `post_process` hooks."""
    assert strategy.graph
    model = strategy.checker.prober.model
    # Only a plugin's hook needs the weights in memory.
    proto = store.load(path, weights=model.post_process is not None)
    marks = {k: text for k, text in metadata.facts(proto).items() if k == cache.METADATA_KEY}
    _declare_interface(proto, strategy.graph.baseline)
    metadata.describe(proto, {**model.metadata, **marks})
    finished = model.post_process(proto) if model.post_process else proto
    return store.save(finished, path.with_stem(f"{path.stem}-final"))


def _declare_interface(proto: onnx.ModelProto, baseline: Baseline) -> None:
    interface.strip_sources(proto)
    interface.declare(proto, baseline.inputs, baseline.outputs)

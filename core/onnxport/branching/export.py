"""Exports each path through a model's branches, and joins the graphs."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxport._support import context
from onnxport.branching.checking import PathChecks
from onnxport.branching.paths import CodePath, Decisions, NothingToJoin, PathFinder
from onnxport.branching.size_paths import SizePaths
from onnxport.branching.tree import PathTree
from onnxport.errors import listing
from onnxport.exporting.jobs import ExportJobs
from onnxport.exporting.protocol import ExportStrategy
from onnxport.exporting.steering.program import SteeredRun
from onnxport.graph import editing, interface, store
from onnxport.graph.joining.weight_pool import WeightPool
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.recording import Kind
from onnxport.probing.baseline import Baseline
from onnxport.probing.guards import add_sizes_past_guards
from onnxport.probing.prober import Prober
from onnxport.probing.special_values import add_non_finite_values_at, add_values_special_to
from onnxport.runtimes.protocol import Runtime
from onnxport.size_analysis.rounding import Repair
from onnxport.size_analysis.stage import SizeAnalysis, analyse_sizes, combined
from onnxport.spec import Sizes


@dataclass(frozen=True)
class JoinedGraph:
    sizes: SizeAnalysis
    """Its repairs are the joined graphs to try."""
    baseline: Baseline
    """With the outputs and the accepted lines of all paths."""
    folder: Path
    """Where their weights are."""
    sources: dict[str, str]
    """For each node that was exported, the stack trace that made it."""
    checks: PathChecks


class BranchExport:
    def __init__(
        self,
        prober: Prober,
        baseline: Baseline,
        jobs: ExportJobs,
        strategy: ExportStrategy,
        rewrites: list[str],
    ) -> None:
        """What is rewritten on any path is added to `rewrites`, even if the export then fails."""
        self._prober, self._baseline, self._model = prober, baseline, prober.model
        self._jobs, self._strategy, self._rewrites = jobs, strategy, rewrites
        self._finder = PathFinder(prober, baseline.analysis, strategy.hides_export)
        self._folder = jobs.new_folder()
        self._pool = WeightPool(self._folder)
        self._exported: dict[Decisions, SizeAnalysis] = {}
        self._operators_seen = set(baseline.analysis.recording.value_operators)
        self._on_sizes = list(baseline.analysis.on_sizes)
        self._sources: dict[str, str] = {}

    def run(self, wrong_at: Sizes | None, runtime: Runtime) -> JoinedGraph:
        """Export and join every path. A file without branches was wrong at the sizes `wrong_at`."""
        prober, baseline, finder = self._prober, self._baseline, self._finder
        assert baseline.comparison is not None
        context.progress("Looking for the paths through the model's branches")
        finder.add(prober.base, baseline.example, {})
        if wrong_at:
            finder.add(wrong_at, prober.draw(wrong_at), {})
        first, *others = finder.paths
        # A frozen `len(x)` may have spoilt the file before any probe reached the branch.
        may_help = first.hooked_count or finder.has_met_a_library
        if not (others or baseline.analysis.leaks or may_help):
            raise NothingToJoin("it takes one path at every size that was tried")
        space = self._analysed(first).space
        size_paths = SizePaths(finder, self._graph_of, self._prober, space)
        size_paths.search()
        finder.require_every_leak_met()
        finder.require_weights_loaded()

        analyses = {path: self._analysed(path) for path in finder.paths}
        tree = PathTree(finder.paths)
        graphs = {path: self._graph_of(path) for path in tree.paths}
        checks = PathChecks(prober, baseline.comparison.tolerance, finder, tree, size_paths.fits)
        checks.check_conditions(graphs, self._folder, runtime)
        accepted = (*baseline.analysis.accepted, *(escape.location for escape in finder.accepted))
        frozen = baseline.analysis.unlifted(
            b for b in self._on_sizes if b.condition.kind is not Kind.COMPARED
        )
        analysis = replace(baseline.analysis, accepted=accepted, on_sizes=frozen)
        baseline = replace(baseline, outputs=checks.output_infos(), analysis=analysis)
        attempts = max(len(analysis.repairs) for analysis in analyses.values())
        repairs = [self._joined(tree, analyses, attempt, baseline) for attempt in range(attempts)]
        caveats = [*size_paths.caveats, *checks.caveats]
        sizes = combined(list(analyses.values()), repairs, caveats)
        return JoinedGraph(sizes, baseline, self._folder, self._sources, checks)

    def _graph_of(self, path: CodePath) -> ir.Model:
        return self._analysed(path).repairs[0].model

    def _analysed(self, path: CodePath) -> SizeAnalysis:
        """Export a path, and analyse its sizes. That analysis would not look inside an If."""
        if path.decisions not in self._exported:
            self._probe_new_conditions(path)
            self._probe_new_operators(path)
            floats = path.recording.python_floats
            self._exported[path.decisions] = analyse_sizes(self._export(path), self._prober, floats)
        return self._exported[path.decisions]

    def _probe_new_conditions(self, path: CodePath) -> None:
        """Look for the path's state and conditions on sizes, which the probing has not seen."""
        analyser = self._baseline.analysis.analyser
        if analyser and path.on_values:
            self._on_sizes += analyser.search_path(self._finder.as_run(path), path.sizes)

    def _probe_new_operators(self, path: CodePath) -> None:
        """Probe with the values that are special to operators on this path alone."""
        new = path.recording.value_operators - self._operators_seen
        self._operators_seen |= new
        if not (self._baseline.analysis.accepted or self._finder.accepted):
            add_values_special_to(new, self._prober, path.sizes)
            if path.recording.expects_non_finite and all(p.is_finite for p in self._prober):
                add_non_finite_values_at(self._prober, path.sizes)

    def _export(self, path: CodePath) -> ir.Model:
        baseline = self._baseline
        context.progress(f"Exporting path {len(self._exported) + 1} with {self._strategy}")
        steered = SteeredRun(self._finder.choices_for(path), path.decisions)
        harmless_values = Assumptions(path.recording).harmless_values
        exported = self._jobs.export(
            self._strategy, path.example, harmless_values, steered, baseline.analysis.lifts
        )
        self._rewrites += [name for name in exported.rewrites if name not in self._rewrites]
        if baseline.analysis.needs_guards:
            add_sizes_past_guards(self._prober, exported.guards)
        graph = store.load(exported.path, weights=False)
        self._pool.take_over(graph, exported.path.parent)
        shutil.rmtree(exported.path.parent)
        self._sources |= {node.name: node.doc_string for node in store.nodes(graph)}
        interface.strip_sources(graph)
        names = [
            *self._model.output_names,
            *steered.names("conditions"),
            *steered.names("operands"),
        ]
        outputs = zip(names, interface.read(graph.graph.output), strict=True)
        interface.declare(graph, baseline.inputs, [interface.of_any_size(*o) for o in outputs])
        return editing.from_proto(graph, self._folder)

    def _joined(
        self,
        tree: PathTree,
        analyses: dict[CodePath, SizeAnalysis],
        attempt: int,
        baseline: Baseline,
    ) -> Repair:
        """Join the paths, each with the repair at this place in its list, or else its last."""
        chosen = {path: sizes.repairs[: attempt + 1][-1] for path, sizes in analyses.items()}
        graphs = {path: editing.to_proto(repair.model) for path, repair in chosen.items()}
        graph = tree.joined(graphs, self._model.output_names)
        interface.declare(graph, baseline.inputs, baseline.outputs)
        lines = dict.fromkeys(d.location.short for forks in tree.forks.values() for d in forks)
        joining = [f"joined {len(graphs)} paths with If, for {listing(lines)}"] if lines else []
        others = [text for repair in chosen.values() for text in repair.descriptions]
        return Repair(
            editing.from_proto(graph, self._folder), list(dict.fromkeys([*joining, *others]))
        )

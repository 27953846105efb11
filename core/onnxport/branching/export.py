"""Exports each path through a model's branches, and joins the graphs."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path as FilePath

import onnx

from onnxport._support import context
from onnxport.branching.checking import PathChecks
from onnxport.branching.paths import Decisions, NothingToJoin, Path, PathFinder
from onnxport.branching.size_paths import SizePaths
from onnxport.branching.tree import PathTree
from onnxport.building.prepared import PreparedModel
from onnxport.errors import listing
from onnxport.exporting.jobs import ExportJobs
from onnxport.exporting.protocol import ExportStrategy
from onnxport.exporting.steering.program import Course
from onnxport.graph import interface, store
from onnxport.graph.exact_forms import with_exact_forms
from onnxport.graph.joining.weight_pool import WeightPool
from onnxport.options import Options
from onnxport.probing.baseline import Baseline
from onnxport.probing.size_conditions import ConditionSearch
from onnxport.probing.size_guards import probe_past_guards
from onnxport.probing.special_values import add_special_values
from onnxport.probing.trace_analysis.analysis import TraceAnalysis
from onnxport.size_analysis.rounding import Repair
from onnxport.size_analysis.stage import SizeAnalysis, analyse_sizes, combined


@dataclass(frozen=True)
class JoinedGraph:
    sizes: SizeAnalysis
    """Its repairs are the joined graphs to try, and its baseline has the outputs of all paths."""
    folder: FilePath
    """Where their weights are."""
    sources: dict[str, str]
    """For each node that was exported, the stack trace that made it."""
    rewrites: list[str]
    checks: PathChecks


class BranchExport:
    def __init__(
        self,
        model: PreparedModel,
        baseline: Baseline,
        jobs: ExportJobs,
        options: Options,
        strategy: ExportStrategy,
    ) -> None:
        self._model, self._baseline, self._jobs = model, baseline, jobs
        self._options, self._strategy = options, strategy
        self._finder = PathFinder(model, baseline, options)
        self._folder = jobs.new_folder()
        self._pool = WeightPool(self._folder)
        self._exported: dict[Decisions, SizeAnalysis] = {}
        self._conditions_seen = set(baseline.analysis.recording.conditions)
        self._operators_seen = baseline.analysis.recording.value_operators
        self._sources: dict[str, str] = {}
        self.rewrites: list[str] = []

    def run(self, suspect_sizes: list[dict[str, int]]) -> JoinedGraph:
        """`suspect_sizes` are those at which a file without branches was wrong."""
        model, baseline, finder = self._model, self._baseline, self._finder
        context.progress("Looking for the paths through the model's branches")
        finder.add(model.sizes, baseline.example, {})
        for suspect in suspect_sizes:
            finder.add(suspect, baseline.probes.draw(suspect), {})
        first, *others = finder.paths
        # A frozen `len(x)` may have spoilt the file before any probe reached the branch.
        may_help = (first.shadow_count and first.decisions) or finder.carries_functions
        if not (others or baseline.analysis.leaks or may_help):
            raise NothingToJoin("it takes one path at every size that was tried")
        space = self._analysed(first).space
        size_paths = SizePaths(finder, self._graph_of, baseline.survey, space)
        size_paths.search()
        finder.require_every_leak_met()
        finder.require_weights_loaded()

        analyses = {path: self._analysed(path) for path in finder.paths}
        tree = PathTree(finder.paths)
        graphs = {path: self._graph_of(path) for path in tree.paths}
        checks = PathChecks(model, baseline, self._options, finder, tree, size_paths.fits)
        checks.check_conditions(graphs, self._folder)
        baseline = replace(baseline, outputs=checks.output_infos())
        attempts = max(len(analysis.repairs) for analysis in analyses.values())
        repairs = [self._joined(tree, analyses, attempt, baseline) for attempt in range(attempts)]
        caveats = [*size_paths.caveats, *checks.caveats]
        sizes = combined(list(analyses.values()), baseline, repairs, caveats)
        return JoinedGraph(sizes, self._folder, self._sources, self.rewrites, checks)

    def _graph_of(self, path: Path) -> onnx.ModelProto:
        return self._analysed(path).repairs[0].model

    def _analysed(self, path: Path) -> SizeAnalysis:
        """Sizes are analysed before the join, since that analysis does not look inside an If."""
        if path.decisions not in self._exported:
            self._probe_new_conditions(path)
            self._probe_new_operators(path)
            graph, exact_forms = with_exact_forms(self._export(path))
            sizes = analyse_sizes(
                graph, self._baseline, range(len(self._baseline.inputs)), path.recording
            )
            self._exported[path.decisions] = sizes.after(exact_forms)
        return self._exported[path.decisions]

    def _probe_new_conditions(self, path: Path) -> None:
        """The probing saw only the conditions on sizes that lie on the example's path."""
        found, baseline = path.recording.conditions, self._baseline
        new = {key: found[key] for key in found if key not in self._conditions_seen}
        self._conditions_seen.update(new)
        record = partial(self._finder.record, path)
        search = ConditionSearch(baseline.survey, record, baseline.size_conditions)
        search.run(replace(path.recording, conditions=new), path.sizes)

    def _probe_new_operators(self, path: Path) -> None:
        """The same goes for the operators that special values matter to."""
        new = path.recording.value_operators - self._operators_seen
        self._operators_seen |= new
        if not self._baseline.analysis.accepted:
            add_special_values(self._model, self._baseline.probes, new, path.sizes)

    def _export(self, path: Path) -> onnx.ModelProto:
        baseline = self._baseline
        context.progress(f"Exporting path {len(self._exported) + 1} with {self._strategy}")
        course = Course(self._finder.route_of(path), path.decisions)
        harmless_values = TraceAnalysis(path.recording).harmless_values
        exported = self._jobs.export(self._strategy, path.example, harmless_values, course)
        self.rewrites += [name for name in exported.rewrites if name not in self.rewrites]
        if baseline.analysis.is_eager and self._model.sizes:
            probe_past_guards(baseline.survey, exported.guards)
        graph = store.load(exported.path, weights=False)
        self._pool.take_over(graph, exported.path.parent)
        shutil.rmtree(exported.path.parent)
        self._sources |= {node.name: node.doc_string for node in store.nodes(graph)}
        interface.strip_sources(graph)
        names = [*self._model.output_names, *course.names("conditions"), *course.names("operands")]
        outputs = zip(names, interface.read(graph.graph.output), strict=True)
        interface.declare(graph, baseline.inputs, [interface.of_any_size(*o) for o in outputs])
        return graph

    def _joined(
        self, tree: PathTree, analyses: dict[Path, SizeAnalysis], attempt: int, baseline: Baseline
    ) -> Repair:
        """Each path with the repair that comes at this place in its list, or else its last."""
        chosen = {path: sizes.repairs[: attempt + 1][-1] for path, sizes in analyses.items()}
        graphs = {path: repair.model for path, repair in chosen.items()}
        graph = tree.joined(graphs, self._model.output_names)
        interface.declare(graph, baseline.inputs, baseline.outputs)
        lines = dict.fromkeys(d.location.short for forks in tree.forks.values() for d in forks)
        joining = [f"joined {len(graphs)} paths with If, for {listing(lines)}"] if lines else []
        others = [text for repair in chosen.values() for text in repair.descriptions]
        return Repair(graph, list(dict.fromkeys([*joining, *others])))

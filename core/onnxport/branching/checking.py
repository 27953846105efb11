"""Verifies what the ordinary probes cannot: the paths that they do not take, and the conditions.

A rare path, such as that of `if x.max() > 50`, is forced in both the model and the file, and the
two are compared on the usual probes. That leaves its condition unchecked, which is false on all of
them in any case. So the two sides of each comparison are held to the model's too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path as FilePath

import numpy as np
import onnx

from onnxport._support import context
from onnxport.branching.paths import CannotBranch, Path, PathFinder, forcing
from onnxport.branching.tree import PathTree
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.compare import TOLERANCE, Comparison
from onnxport.errors import VerificationError
from onnxport.exporting.steering.decisions import Decision
from onnxport.exporting.steering.program import Course, Part, SteeredProgram
from onnxport.graph import store
from onnxport.graph.dataflow import with_only_outputs
from onnxport.graph.joining.forcing import force, select_nothing
from onnxport.graph.model_file import ModelFile
from onnxport.options import Options
from onnxport.probing import shapes
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe, ProbeSet
from onnxport.probing.sizes import OPTIONAL_PROBE_BUDGET
from onnxport.probing.soundness import measure_scales
from onnxport.result import PathInfo, ProbeKind, TensorInfo
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Sizes
from onnxport.verifying.check import CheckedPath, FileCheck

_MAX_SAMPLES = 32
"""Of more samples, the rest are compared with the file but not traced to their paths."""
_MIN_OTHER_SIZES = 12
"""A path is checked on so many probes at other sizes than the example's, whatever they cost."""
_TESTS_FOR_NON_FINITE = frozenset({"isnan", "isinf", "isfinite"})


class PathChecks:
    def __init__(
        self,
        model: PreparedModel,
        baseline: Baseline,
        options: Options,
        finder: PathFinder,
        tree: PathTree,
        fits: Callable[[Path, Sizes], bool],
    ) -> None:
        """`fits` tells whether sizes meet what a path assumes about sizes."""
        self._model, self._baseline, self._options = model, baseline, options
        self._finder, self._tree, self._fits = finder, tree, fits
        samples = [probe for probe in baseline.probes if probe.sample][:_MAX_SAMPLES]
        self.caveats: list[str] = []
        self._probes = self._affordable([p for p in baseline.probes if not p.sample]) + samples
        self._taking = self._probes_by_path()
        """For each path, the probes that take it without being forced."""
        self._forced = {
            path: self._steered_probes(path, "outputs", self._others_for(path))
            for path in tree.paths
            if path.on_values
        }
        for path, taking in self._taking.items():
            others = [*taking, *self._forced.get(path, ())]
            if all(probe.feed is path.example for probe in others):
                raise CannotBranch(f"no input was found to check the path {self._label(path)}")
            reached = [probe.sizes for probe in others]
            wanted = self._others_for(path) if path.on_values else []
            if any(probe.is_usual and probe.sizes not in reached for probe in wanted):
                self.caveats.append(
                    f"The path {self._label(path)} was checked at fewer sizes than the rest, "
                    "since the model fails on it with noise."
                )

    def output_infos(self) -> list[TensorInfo]:
        """A path that no probe takes may give an output another shape."""
        real = self._baseline.probes
        forced = [probe for probes in self._forced.values() for probe in probes]
        by_path = (path.recording.outputs for path in self._tree.paths)
        varies = [any(o.data_dependent_shape for o in own) for own in zip(*by_path, strict=False)]
        return shapes.output_infos(self._model, replace(real, probes=[*real, *forced]), varies)

    def check_conditions(self, graphs: Mapping[Path, onnx.ModelProto], folder: FilePath) -> None:
        """`graphs` are those of the paths, with their weights in `folder`."""
        for path in self._forced:
            sources = [*self._taking[path], *self._others_for(path, at_every_size=True)]
            probes = self._steered_probes(path, "operands", sources)
            graph = with_only_outputs(graphs[path], probes.model.output_names)
            runtime = OnnxRuntime.from_options(self._options)
            if problem := self._problem(path, graph, folder / "conditions.onnx", probes, runtime):
                raise CannotBranch(f"on the path {self._label(path)}, a condition {problem}")

    def check_paths(self, file: ModelFile, runtime: Runtime) -> list[CheckedPath]:
        """Raises if the file is wrong on a forced path."""
        for number, (path, probes) in enumerate(self._forced.items(), 1):
            if not probes.probes:
                continue
            context.progress(f"Verifying path {number} of {len(self._forced)} by forcing it")
            graph, branches = file.graph(), self._tree.branches
            force(
                graph, {branches[k]: v for k, v in forcing(path.decisions).items() if k in branches}
            )
            forced = file.graph_path.with_stem("forced")
            if problem := self._problem(path, graph, forced, probes, runtime):
                raise VerificationError(
                    f"Forced down the path {self._label(path)}, the file {problem}."
                )
        return [CheckedPath(self._info(path), self._taking[path]) for path in self._tree.paths]

    def _info(self, path: Path) -> PathInfo:
        decisions = list(map(_in_words, self._tree.forks[path]))
        forced_on = len(self._forced[path].probes) if path in self._forced else 0
        return PathInfo(decisions, len(self._taking[path]), forced_on)

    def _label(self, path: Path) -> str:
        return f"where {' and '.join(map(_in_words, self._tree.forks[path] or path.on_values))}"

    def _affordable(self, probes: list[Probe]) -> list[Probe]:
        """Checking a path on values takes several traced runs for each probe.

        The standard sizes come first among the probes, and those that the paths asked for last. So
        what a budget cannot cover is taken out of the middle, though never an axis's largest size.
        """
        paths, survey = self._tree.paths, self._baseline.survey
        if not any(path.on_values for path in paths):
            return probes
        chosen = {probe for probe in probes if probe.kind is not ProbeKind.SIZE}
        for path in paths:
            fitting = [p for p in probes if p.kind is ProbeKind.SIZE and self._fits(path, p.sizes)]
            chosen.update(fitting[:_MIN_OTHER_SIZES])
            for axis in survey.axes if fitting else ():
                sizes = [probe.sizes[axis] for probe in fitting]
                chosen.add(fitting[sizes.index(max(sizes))])
            budget = OPTIONAL_PROBE_BUDGET
            for probe in reversed(fitting[_MIN_OTHER_SIZES:]):
                if (cost := survey.estimate(probe.sizes)) <= budget:
                    budget -= cost
                    chosen.add(probe)
        if len(chosen) < len(probes):
            self.caveats.append(
                f"The file was compared on all probes, but only {len(chosen)} of {len(probes)} "
                "were used to check its conditions and to force its paths."
            )
        return [probe for probe in probes if probe in chosen]

    def _probes_by_path(self) -> dict[Path, list[Probe]]:
        paths, finder = self._tree.paths, self._finder
        if not any(path.on_values for path in paths):
            return {path: [p for p in self._probes if self._fits(path, p.sizes)] for path in paths}
        survey = self._baseline.survey
        limit = max(OPTIONAL_PROBE_BUDGET, 4 * survey.cost)
        by_decisions = {path.decisions: list[Probe]() for path in paths}
        for probe in self._probes:
            if survey.estimate(probe.sizes) <= limit:
                by_decisions.get(finder.observe(probe.feed, {}) or (), []).append(probe)
        label = "values that take a rare path"
        for sizes in {tuple(path.sizes.items()): path.sizes for path in paths}.values():
            for feed in finder.unusual_feeds(sizes):
                if all(by_decisions.values()):
                    break
                taking = by_decisions.get(finder.observe(feed, {}) or ())
                if taking == []:
                    new = survey.probes.add(ProbeKind.EXTREME, label, sizes, feed)
                    taking += [new] if new else []
        for path in paths:
            if not by_decisions[path.decisions]:
                by_decisions[path.decisions] += self._non_finite_probes(path)
        return {path: by_decisions[path.decisions] for path in paths}

    def _non_finite_probes(self, path: Path) -> list[Probe]:
        """For a path that mends NaN or infinity. Its condition is false on all other inputs."""
        if _TESTS_FOR_NON_FINITE.isdisjoint(path.recording.operators):
            return []
        probes, found = self._baseline.probes, []
        for value in (np.nan, np.inf, -np.inf):
            feed = tuple(np.array(array) for array in path.example)
            for array in feed:
                if array.dtype.kind == "f" and array.size:
                    array.flat[array.size // 2] = value
            if self._finder.observe(feed, {}) != path.decisions:
                continue
            if probe := probes.add(ProbeKind.SPECIAL, f"one value of {value}", path.sizes, feed):
                # Runtimes differ in how a NaN spreads, if the model lets it through.
                if _is_finite(probe):
                    found.append(probe)
                else:
                    probes.remove(probe)
        return found

    def _others_for(self, path: Path, at_every_size: bool = False) -> list[Probe]:
        """The probes to force down the path, with noise only at sizes where none takes it."""
        taking = self._taking[path]
        covered = [] if at_every_size else [probe.sizes for probe in taking if probe.is_usual]
        return [
            probe
            for probe in self._probes
            if probe not in taking and self._fits(path, probe.sizes)
            if (probe.sizes not in covered if probe.is_usual else probe.kind is ProbeKind.SPECIAL)
        ]

    def _steered_probes(self, path: Path, part: Part, sources: Sequence[Probe]) -> ProbeSet:
        """The answers of the unpatched model on the path, where it gives any."""
        route = replace(self._finder.route_of(path), size_sites=frozenset())
        # Only inside a trace is the length of a selection a tensor, and so a decision to steer.
        for in_tracer in (False, True) if self._finder.is_traced else (False,):
            course = Course(route, path.on_values, [part], in_tracer)
            model = replace(self._model, program=SteeredProgram(self._model.program, course))
            probes = ProbeSet(model, self._baseline.probes.store)
            if trial := probes.add(ProbeKind.VALUES, "", path.sizes, path.example):
                probes.remove(trial)
                break
        else:
            return probes
        for source in sources:
            if in_tracer and part == "operands" and source.kind is ProbeKind.EXTREME:
                # Saturated scores tie, so like a selection itself, its length proves nothing here.
                continue
            is_natural = source in self._taking[path]
            # Code behind a branch may rely on its condition, which other values may then meet.
            others = self._finder.unusual_feeds(source.sizes) if source.is_usual else ()
            for feed in itertools.chain([source.feed], others):
                if probe := probes.add(source.kind, source.label, source.sizes, feed):
                    if is_natural or part == "operands" or _is_finite(probe):
                        break
                    probes.remove(probe)
        return probes

    def _problem(
        self,
        path: Path,
        graph: onnx.ModelProto,
        target: FilePath,
        probes: ProbeSet,
        runtime: Runtime,
    ) -> str:
        """Empty if the graph gives the answers of the probes."""
        if not probes.probes:
            return "cannot be checked, since the unpatched model takes other decisions"
        tolerance = self._options.tolerance or TOLERANCE
        comparison = Comparison(probes.model.output_names, measure_scales(probes), tolerance)
        if path.selects_nothing:
            select_nothing(graph)
        file = ModelFile.pack(store.save(graph, target), target)
        order = range(len(graph.graph.input))
        check = FileCheck(file.path, graph, runtime, probes, comparison, order)
        if failed := check.first_failure():
            return f"is wrong ({failed.label}): {check.verdicts[failed].problem.rstrip('.')}"
        return ""


def _is_finite(probe: Probe) -> bool:
    return all(np.isfinite(output).all() for output in probe.expected)


def _in_words(decision: Decision) -> str:
    return f"{decision.location.short} is {str(decision.outcome).lower()}"

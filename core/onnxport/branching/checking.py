"""Verifies what the ordinary probes cannot: the paths that they do not take, and the conditions.

A rare path, such as that of `if x.max() > 50`, is forced in both the model and the file, and the
two are compared on the usual probes. That leaves its condition unchecked, which is false on all of
them in any case. So the two sides of each comparison are held to the model's too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxport._support import context
from onnxport._torch.tracer import Tracer
from onnxport.branching.paths import CannotBranch, CodePath, PathFinder, WrongCondition, forcing
from onnxport.branching.tree import PathTree
from onnxport.comparing.compare import Comparison
from onnxport.errors import VerificationError
from onnxport.exporting.steering.decisions import Decision
from onnxport.exporting.steering.program import Part, SteeredProgram, SteeredRun
from onnxport.graph import editing, store
from onnxport.graph.exact_forms import EXACT_RULES, NON_FINITE
from onnxport.graph.joining.writing import force, select_nothing
from onnxport.graph.packing import ModelFile
from onnxport.graph.rules import apply_rules
from onnxport.probing.baseline import output_infos
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Probe, Prober
from onnxport.probing.soundness import measure_scales
from onnxport.probing.unusual import unusual_feeds
from onnxport.result import PathInfo, ProbeKind, TensorInfo
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Sizes
from onnxport.verifying.check import CheckedPath, FileCheck

_MAX_SAMPLES = 32
"""Of more samples, the rest are compared with the file but not traced to their paths."""
_MIN_OTHER_SIZES = 12
"""A path is checked on so many probes at other sizes than the example's, whatever they cost."""


class PathChecks:
    def __init__(
        self,
        prober: Prober,
        tolerance: float,
        finder: PathFinder,
        tree: PathTree,
        fits: Callable[[CodePath, Sizes], bool],
    ) -> None:
        """Choose each path's probes. `fits` tells whether sizes meet what a path assumes."""
        self._prober, self._tolerance = prober, tolerance
        self._finder, self._tree, self._fits = finder, tree, fits
        samples = [probe for probe in self._prober if probe.sample][:_MAX_SAMPLES]
        self.caveats: list[str] = []
        self._probes = self._affordable([p for p in self._prober if not p.sample]) + samples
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

    def output_infos(self) -> tuple[TensorInfo, ...]:
        """Describe the outputs anew, since a path that no probe takes may have other shapes."""
        forced = [probe for probes in self._forced.values() for probe in probes]
        by_path = (path.recording.outputs for path in self._tree.paths)
        varies = [any(o.data_dependent_shape for o in own) for own in zip(*by_path, strict=False)]
        return output_infos(self._prober.model, [*self._prober, *forced], varies)

    def check_conditions(
        self, graphs: Mapping[CodePath, ir.Model], folder: Path, runtime: Runtime
    ) -> None:
        """Compare the operands of each path's conditions. The graphs' weights are in `folder`."""
        for path in self._forced:
            sources = [*self._taking[path], *self._others_for(path, at_every_size=True)]
            probes = self._steered_probes(path, "operands", sources)
            conditions = editing.with_only_outputs(graphs[path], probes.model.output_names)
            expects_non_finite = not all(probe.is_finite for probe in probes)
            apply_rules(conditions, [*EXACT_RULES, *[NON_FINITE] * expects_non_finite])
            graph = editing.to_proto(conditions)
            if problem := self._problem(path, graph, folder / "conditions.onnx", probes, runtime):
                raise WrongCondition(f"on the path {self._label(path)}, a condition {problem}")

    def check_paths(self, file: ModelFile, runtime: Runtime) -> list[CheckedPath]:
        """Force the file down each path, and raise if it is wrong on one."""
        for number, (path, probes) in enumerate(self._forced.items(), 1):
            if not list(probes):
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

    def _info(self, path: CodePath) -> PathInfo:
        decisions = list(map(_in_words, self._tree.forks[path]))
        forced_on = len(list(self._forced.get(path, ())))
        return PathInfo(decisions, len(self._taking[path]), forced_on)

    def _label(self, path: CodePath) -> str:
        return f"where {' and '.join(map(_in_words, self._tree.forks[path] or path.on_values))}"

    def _affordable(self, probes: list[Probe]) -> list[Probe]:
        """Choose among the probes, since a path on values takes several traced runs for each.

        The standard sizes come first among the probes, and those that the paths asked for last. So
        what a budget cannot cover is taken out of the middle, though never an axis's largest size.
        """
        paths, prober = self._tree.paths, self._prober
        if not any(path.on_values for path in paths):
            return probes
        chosen = {probe for probe in probes if probe.kind is not ProbeKind.SIZE}
        for path in paths:
            fitting = [p for p in probes if p.kind is ProbeKind.SIZE and self._fits(path, p.sizes)]
            chosen.update(fitting[:_MIN_OTHER_SIZES])
            for axis in prober.axes if fitting else ():
                sizes = [probe.sizes[axis] for probe in fitting]
                chosen.add(fitting[sizes.index(max(sizes))])
            allowance = Allowance(Priority.LIKELY)
            others = reversed(fitting[_MIN_OTHER_SIZES:])
            chosen.update(p for p in others if allowance.pays(prober.estimate(p.sizes)))
        if len(chosen) < len(probes):
            self.caveats.append(
                f"The file was compared on all probes, but only {len(chosen)} of {len(probes)} "
                "were used to check its conditions and to force its paths."
            )
        return [probe for probe in probes if probe in chosen]

    def _probes_by_path(self) -> dict[CodePath, list[Probe]]:
        paths, finder = self._tree.paths, self._finder
        if not any(path.on_values for path in paths):
            return {path: [p for p in self._probes if self._fits(path, p.sizes)] for path in paths}
        prober = self._prober
        limit = max(Priority.LIKELY.limit, 4 * prober.cost)
        by_decisions = {path.decisions: list[Probe]() for path in paths}
        for probe in self._probes:
            if prober.estimate(probe.sizes) <= limit:
                by_decisions.get(finder.observe(probe.feed, {}) or (), []).append(probe)
        label = "values that take a rare path"
        for sizes in {tuple(path.sizes.items()): path.sizes for path in paths}.values():
            for feed in unusual_feeds(prober, sizes):
                if all(by_decisions.values()):
                    break
                taking = by_decisions.get(finder.observe(feed, {}) or ())
                if taking == []:
                    new = prober.add(ProbeKind.EXTREME, label, sizes, feed)
                    taking += [new] if new else []
        return {path: by_decisions[path.decisions] for path in paths}

    def _others_for(self, path: CodePath, at_every_size: bool = False) -> list[Probe]:
        """Return the probes to force down the path, with noise only where none takes it."""
        taking = self._taking[path]
        covered = [] if at_every_size else [probe.sizes for probe in taking if probe.is_usual]
        return [
            probe
            for probe in self._probes
            if probe not in taking and self._fits(path, probe.sizes)
            if probe.is_finite
            if (probe.sizes not in covered if probe.is_usual else probe.kind is ProbeKind.SPECIAL)
        ]

    def _steered_probes(self, path: CodePath, part: Part, sources: Sequence[Probe]) -> Prober:
        """Record the answers of the unpatched model on the path, where it gives any."""
        model = self._prober.model
        choices = replace(self._finder.choices_for(path), size_sites=frozenset())
        # Only inside a trace is the length of a selection a tensor, and so a decision to steer.
        for tracer in (Tracer(), self._finder.tracer):
            steered = SteeredProgram(
                self._finder.program, SteeredRun(choices, path.on_values, [part], tracer)
            )
            prober = Prober(replace(model, program=steered), self._prober.store)
            if prober.make(ProbeKind.VALUES, "", path.sizes, path.example):
                break
        else:
            return prober
        for source in sources:
            if tracer.sizes_are_tensors and part == "operands" and source.kind is ProbeKind.EXTREME:
                # Saturated scores tie, so like a selection itself, its length proves nothing here.
                continue
            is_natural = source in self._taking[path]
            # Code behind a branch may rely on its condition, which other values may then meet.
            others = unusual_feeds(self._prober, source.sizes) if source.is_usual else ()
            for feed in itertools.chain([source.feed], others):
                probe = prober.make(source.kind, source.label, source.sizes, feed)
                if probe and (is_natural or part == "operands" or probe.has_finite_outputs):
                    prober.keep(probe)
                    break
        return prober

    def _problem(
        self,
        path: CodePath,
        graph: onnx.ModelProto,
        target: Path,
        probes: Prober,
        runtime: Runtime,
    ) -> str:
        """Return how the graph differs from the probes' answers, or "" if it does not."""
        if not list(probes):
            return "cannot be checked, since the unpatched model takes other decisions"
        if path.selects_nothing:
            select_nothing(graph)
        return problem_of(graph, target, probes, runtime, self._tolerance)


def problem_of(
    graph: onnx.ModelProto, target: Path, probes: Prober, runtime: Runtime, tolerance: float
) -> str:
    """Save a graph, and return how it differs from the probes' answers, or "" if it does not."""
    comparison = Comparison(probes.model.output_names, measure_scales(list(probes)), tolerance)
    file = ModelFile.pack(store.save(graph, target), target)
    check = FileCheck(file.path, graph, runtime, probes, comparison, range(len(graph.graph.input)))
    if failed := check.first_failure():
        return f"is wrong ({failed.label}): {check.verdicts[failed].problem.rstrip('.')}"
    return ""


def _in_words(decision: Decision) -> str:
    return f"{decision.location.short} is {str(decision.outcome).lower()}"

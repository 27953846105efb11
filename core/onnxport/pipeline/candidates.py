"""Turns one exported graph into a checked file: optimize, post-process, verify."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from onnxport._support import context
from onnxport.building.prepared import PreparedModel
from onnxport.errors import OnnxportError, VerificationError
from onnxport.graph import interface, metadata, store
from onnxport.graph.exact_forms import with_exact_forms
from onnxport.graph.instance_norm import with_exact_statistics
from onnxport.graph.model_file import ModelFile
from onnxport.optimizing import passes
from onnxport.options import Options
from onnxport.pipeline.target_repairs import TargetRepairs
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.result import TargetCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import Runtime
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.size_analysis.rounding import Repair
from onnxport.size_analysis.stage import SizeAnalysis, analyse_sizes
from onnxport.verifying.check import CheckedPath, FileCheck
from onnxport.verifying.explain.mismatch import Stage, patch_is_wrong
from onnxport.verifying.explain.operators import forbidden_operator

_SLIGHT_ERROR = 1e-2

PathCheck = Callable[[ModelFile, Runtime], Sequence[CheckedPath]]
"""For a graph that was joined from several paths. It raises if one is wrong in the file."""


@dataclass(frozen=True)
class Candidate:
    """A file with the outcome of its check, or the reason why there is no file."""

    file: ModelFile | None = None
    check: FileCheck | None = None
    error: OnnxportError | None = None
    failed: Probe | None = None
    """The first probe on which the file is wrong."""
    at_fault: Stage = Stage.EXPORT
    nodes_before: int | None = None
    exporter: str | None = None
    repairs: Sequence[str] = ()
    optimized: Path | None = None
    """The graph before a plugin's `post_process`."""
    targets: Sequence[TargetCheck] = ()

    @property
    def is_good(self) -> bool:
        return self.error is None and self.failed is None

    @property
    def is_model_too_noisy(self) -> bool:
        """Then no other file could be verified either."""
        return self.check is not None and self.check.is_model_too_noisy


@dataclass(frozen=True)
class CandidateMaker:
    model: PreparedModel
    baseline: Baseline
    options: Options
    targets: Sequence[TargetProcess] = ()
    check_paths: PathCheck | None = None

    def make(self, raw: Path) -> Candidate:
        """`raw` is the exporter's file. The further files are made in its folder."""
        graph = store.load(raw, weights=False)
        sources = {node.name: node.doc_string for node in store.nodes(graph)}
        self._declare_interface(graph)
        graph, exact_forms = with_exact_forms(graph)
        if self.baseline.comparison is None:
            candidate = self._from(
                Repair(graph, exact_forms), raw.with_stem("export"), sources, None
            )
            return replace(candidate, nodes_before=len(sources))
        sizes = analyse_sizes(graph, self.baseline, range(len(self.baseline.inputs)))
        return self.best_repair(sizes.after(exact_forms), raw.parent, sources)

    def best_repair(self, sizes: SizeAnalysis, folder: Path, sources: dict[str, str]) -> Candidate:
        """The first of the repaired graphs that is good. Their weights are in `folder`."""
        candidates = []
        for number, repair in enumerate(sizes.repairs):
            candidates.append(self._from(repair, folder / f"export{number}.onnx", sources, sizes))
            if candidates[-1].is_good or candidates[-1].is_model_too_noisy:
                break
        if _is_slightly_off(candidates[-1]) and (exact := with_exact_statistics(repair.model)):
            # This is slower to run, so only a file that needs it gets it.
            summed = Repair(exact, [*repair.descriptions, "summed a norm's statistics in float64"])
            candidates.append(self._from(summed, folder / "summed.onnx", sources, sizes))
        best = candidates[-1] if candidates[-1].is_good else candidates[0]

        def remake(repair: Repair, name: str) -> Candidate:
            return self._from(repair, folder / f"{name}.onnx", sources, sizes)

        if best.is_good and self.targets:
            best = TargetRepairs(self.targets, remake, self.check_paths, sources, sizes).fit(best)
        return replace(best, nodes_before=len(sources))

    def _from(
        self, repair: Repair, path: Path, sources: dict[str, str], sizes: SizeAnalysis | None
    ) -> Candidate:
        skipped = set() if self.options.optimize else set(passes.PASSES)
        if self.options.precision == "int8":
            # The quantizer needs each layer's own weight, and gives each its own scales.
            skipped.add(passes.SHARING)
        candidate = self._finish(store.save(repair.model, path), sources, skipped)
        if sizes and candidate.is_good and (check := candidate.check):
            try:
                check = replace(check, coverage=sizes.coverage(check.onnx_model))
            except VerificationError as error:
                return replace(candidate, error=error)
            candidate = replace(candidate, check=check)
        return replace(candidate, repairs=repair.descriptions)

    def _finish(self, exported: Path, sources: dict[str, str], skipped: set[str]) -> Candidate:
        optimized = passes.optimize(exported, skipped, self.options.forbid_op)
        last = [exported, *optimized.values()][-1]
        file = self._post_process(last)
        if error := forbidden_operator(file.graph(), self.options.forbid_op, sources):
            return Candidate(file, error=error)
        candidate = self._verify(file)
        if candidate.is_good or candidate.is_model_too_noisy:
            return replace(candidate, optimized=last)

        # Go back through the stages, to find the first one after which the file is wrong.
        context.progress("Looking for the stage at fault")
        if not (unoptimized := self._verify(self._pack(exported), candidate.failed)).is_good:
            return self._with_patch_checked(unoptimized)
        for name, path in optimized.items():
            if not self._verify(self._pack(path), candidate.failed).is_good:
                passes.report_left_out(name, "changed the results")
                return self._finish(exported, sources, skipped | {name})
        return replace(candidate, at_fault=Stage.POST_PROCESSING)

    def _post_process(self, path: Path) -> ModelFile:
        hooks = self.model.post_process
        # Only a plugin's hook needs the weights in memory.
        graph = store.load(path, weights=hooks is not None)
        self._declare_interface(graph)
        metadata.describe(graph, self.model.metadata)
        finished = hooks(graph) if hooks else graph
        return self._pack(store.save(finished, path.with_stem(f"{path.stem}-final")))

    def _verify(self, file: ModelFile, only: Probe | None = None) -> Candidate:
        baseline = self.baseline
        if baseline.comparison is None:
            return Candidate(file)
        runtime, order = OnnxRuntime.from_options(self.options), range(len(baseline.inputs))
        check = FileCheck(
            file.path, file.graph(), runtime, baseline.probes, baseline.comparison, order
        )
        try:
            if only is not None:
                return Candidate(file, check, failed=None if check.passes(only) else only)
            failed = check.first_failure()
            if self.check_paths and not failed:
                check.paths = self.check_paths(file, runtime)
            return Candidate(file, check, failed=failed)
        except VerificationError as error:
            return Candidate(file, check, error)

    def _with_patch_checked(self, candidate: Candidate) -> Candidate:
        check, failed = candidate.check, candidate.failed
        if check and failed and patch_is_wrong(self.model, check, failed):
            return replace(candidate, at_fault=Stage.PATCH)
        return candidate

    def _declare_interface(self, graph: ModelProto) -> None:
        interface.strip_sources(graph)
        interface.declare(graph, self.baseline.inputs, self.baseline.outputs)

    def _pack(self, path: Path) -> ModelFile:
        return ModelFile.pack(path, self.options.output_path())


def _is_slightly_off(candidate: Candidate) -> bool:
    check, failed = candidate.check, candidate.failed
    if not (check and failed) or candidate.is_model_too_noisy:
        return False
    error = check.verdicts[failed].error
    return candidate.at_fault is Stage.EXPORT and error is not None and error < _SLIGHT_ERROR

"""Checks a good candidate on the targets, and rewrites what they lack or compute otherwise.

No table says what each release of each runtime gets wrong. The file is tried, the node at fault is
looked for, and its kind is written in another exact form. Then all is verified again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import onnx

from onnxport._support import context
from onnxport.graph import store
from onnxport.graph.model_file import ModelFile
from onnxport.graph.portable.catalogue import FORMS
from onnxport.graph.portable.form import Form
from onnxport.runtimes.protocol import Runtime
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.size_analysis.rounding import Repair
from onnxport.size_analysis.stage import SizeAnalysis
from onnxport.targeting.check import Finding, check_targets
from onnxport.targeting.culprit import find_culprit
from onnxport.targeting.failure import possible_cures, target_error
from onnxport.targeting.size_forms import size_forms
from onnxport.targeting.without_float64 import lacks_float64, without_float64

if TYPE_CHECKING:
    from onnxport.pipeline.candidates import Candidate


@dataclass(frozen=True)
class TargetRepairs:
    targets: Sequence[TargetProcess]
    remake: Callable[[Repair, str], Candidate]
    """Optimizes, post-processes and verifies a graph, under a new name."""
    check_paths: Callable[[ModelFile, Runtime], object] | None
    sources: Mapping[str, str]
    sizes: SizeAnalysis

    def fit(self, candidate: Candidate) -> Candidate:
        """The candidate with each target's verdict, or another with rewrites, or with an error."""
        untried = [*FORMS, *size_forms(self.sizes.baseline.analysis.recording.python_floats)]
        while True:
            findings = self._check(candidate)
            candidate = replace(candidate, targets=[finding.result for finding in findings])
            if not (failed := [finding for finding in findings if finding.has_failed]):
                return candidate
            if repaired := self._without_float64(candidate, failed):
                candidate = repaired
                continue
            check, file = candidate.check, candidate.file
            assert check and file
            failures = [(found, find_culprit(found, check, file.graph_path)) for found in failed]
            if repaired := self._with_next_rewrite(candidate, failures, untried):
                candidate = repaired
                continue
            error = target_error(failures, self.sources, "Compute that with other operators.")
            names = [target.name for target in self.targets]
            error.suggestions = possible_cures(failed, names, bool(check.probes.model.sizes))
            return replace(candidate, error=error)

    def _check(self, candidate: Candidate) -> list[Finding]:
        assert candidate.check and candidate.file
        paths = partial(self.check_paths, candidate.file) if self.check_paths else None
        graph_path = candidate.file.graph_path
        return check_targets(self.targets, candidate.check, self.sizes, graph_path, paths)

    def _without_float64(self, candidate: Candidate, failed: Sequence[Finding]) -> Candidate | None:
        """Replace float64 if a target lacks it. None if that gives no verified file."""
        assert candidate.optimized is not None
        folder = candidate.optimized.parent
        unloaded = (finding for finding in failed if not finding.is_loaded)
        finding = next((found for found in unloaded if lacks_float64(found.target, folder)), None)
        if finding is None:
            return None
        model = store.load(candidate.optimized, weights=False)
        if (rewritten := without_float64(model, folder, self.sizes)) is None:
            return None
        context.setback(f"With {finding.result.runtime}, {finding.result.reason}")
        done = [*candidate.repairs, f"{rewritten.description} for {finding.target.name}"]
        remade = self.remake(Repair(rewritten.model, done), f"narrow{len(done)}")
        if remade.is_good and rewritten.caveat:
            context.caveat(rewritten.caveat)
        return remade if remade.is_good else None

    def _with_next_rewrite(
        self,
        candidate: Candidate,
        failures: Sequence[tuple[Finding, onnx.NodeProto | None]],
        untried: list[Form],
    ) -> Candidate | None:
        """Takes each form that it tries out of `untried`. None if none gives a verified file."""
        assert candidate.optimized is not None
        model, folder = store.load(candidate.optimized, weights=False), candidate.optimized.parent
        # The forms for a culprit go first. The others follow, since the blame can be misplaced.
        pairs = [(finding, form, culprit) for finding, culprit in failures for form in untried]
        pairs.sort(key=lambda pair: not (pair[2] and pair[1].is_for(pair[2])))
        for finding, form, _ in pairs:
            if form not in untried or (rewritten := form.applied_to(model, folder)) is None:
                continue
            untried.remove(form)
            context.setback(f"With {finding.result.runtime}, {finding.result.reason}")
            done = [*candidate.repairs, f"{form.description} for {finding.target.name}"]
            if (remade := self.remake(Repair(rewritten, done), f"portable{len(untried)}")).is_good:
                return remade
        return None

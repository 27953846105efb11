"""The one check of a file against its model, for `run`, `verify` and each trial of advice.

It goes through the levels in order, and stops at the first that the file fails.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial

import onnx

from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.answers.stage import check_answers
from onnxport.building.inputs.samples import Sample
from onnxport.building.prepared import PreparedModel
from onnxport.building.steps import FileSteps
from onnxport.building.upstream import Upstream
from onnxport.errors import OnnxportError, VerificationError
from onnxport.graph.packing import ModelFile
from onnxport.pipeline.run_setup import RunSetup
from onnxport.probing.assumptions.errors import size_error
from onnxport.probing.assumptions.recording import Kind
from onnxport.probing.baseline import Baseline, probe_model, probe_shapes_only
from onnxport.probing.input_values import with_exact_values, with_larger_inputs, with_stable_ranges
from onnxport.probing.prober import Probe, Prober
from onnxport.probing.soundness import IgnoresInput
from onnxport.result import AnswerCheck, Result
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import Runtime
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.size_analysis.stage import SizeAnalysis
from onnxport.targeting.check import Finding, check_targets
from onnxport.targeting.culprit import find_culprit
from onnxport.verifying.check import CheckedPath, FileCheck
from onnxport.verifying.operators import forbidden_operator
from onnxport.verifying.sequences import WrongInSequence, check_sequences
from onnxport.verifying.summary import describe_file
from onnxport.verifying.thresholds import require_right_past_thresholds

PathCheck = Callable[[ModelFile, Runtime], Sequence[CheckedPath]]
"""Checks the paths that the probes may miss, and raises if the file is not right on each."""


class Level(Enum):
    OPERATORS = auto()
    """The file has no forbidden operator."""
    PROBES = auto()
    """It gives the model's outputs on every probe, and on every path."""
    SIZES = auto()
    """Its shapes, its rounding and what it assumes are right at the sizes that are not run."""
    SEQUENCES = auto()
    """Fed its own state, it gives the stateful model's outputs on call after call."""
    TARGETS = auto()
    """It gives those outputs on each `--target` too."""
    ANSWERS = auto()
    """With its steps, it gives the framework's own answers to raw files."""


@dataclass(frozen=True)
class Candidate:
    """A file to check, with what is known about it."""

    file: ModelFile
    graph: onnx.ModelProto
    """What the file holds, with or without its weights."""
    baseline: Baseline
    sizes: SizeAnalysis | None
    """None with `--no-verify`."""
    steps: FileSteps | None
    input_order: Sequence[int]
    """For each input of the file, the position of the model's input that it takes."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """For each node's name, the stack trace that made it."""
    check_paths: PathCheck | None = None
    freezes_sizes: bool = True
    """False if its exporter follows each size that Python takes, or else fails."""


@dataclass(frozen=True)
class CheckResult:
    """What the check of a candidate found. A fault is an error, a probe or a target's finding."""

    candidate: Candidate
    failed_level: Level | None = None
    error: OnnxportError | None = None
    check: FileCheck | None = None
    wrong_on: Probe | None = None
    """The first probe on which the file is wrong."""
    findings: Sequence[Finding] = ()
    """Of each target."""
    answers: AnswerCheck | None = None

    @property
    def passed(self) -> bool:
        return self.failed_level is None

    @property
    def is_model_too_noisy(self) -> bool:
        """Then no other file could be verified either."""
        return self.check is not None and self.check.is_model_too_noisy

    @property
    def failed_targets(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.has_failed]

    @cached_property
    def culprits(self) -> list[tuple[Finding, onnx.NodeProto | None]]:
        """Each failed target, with the node at which it first goes wrong."""
        assert self.check is not None
        path = self.candidate.file.graph_path
        return [(found, find_culprit(found, self.check, path)) for found in self.failed_targets]

    @property
    def reason(self) -> str:
        """Why it failed, without the search for a cause."""
        if self.check and self.wrong_on:
            problem = self.check.verdicts[self.wrong_on].problem
            return f"The file is wrong ({self.wrong_on.label}): {problem}"
        for finding in self.failed_targets:
            return f"With {finding.result.runtime}, {finding.result.reason}"
        return self.error.message if self.error else ""


@dataclass(frozen=True, eq=False)
class Checker:
    """A probed model, with all else that its files are held to."""

    prober: Prober
    baseline: Baseline
    notes: context.Notes
    """What the probing had to say."""
    samples: Sequence[Sample]
    plugin: str
    runtime: OnnxRuntime
    targets: Sequence[TargetProcess]
    forbidden: Collection[str]
    upstream: Upstream | None
    probe_anew: Callable[[PreparedModel], Checker]

    def check(self, candidate: Candidate) -> CheckResult:
        if error := forbidden_operator(candidate.graph, self.forbidden, candidate.sources):
            return CheckResult(candidate, Level.OPERATORS, error)
        outcome = self.compare(candidate)
        levels = self._check_sizes, self._check_sequences, self._check_targets, self._check_answers
        for level in levels:
            outcome = level(outcome) if outcome.passed else outcome
        return outcome

    def compare(self, candidate: Candidate, only: Probe | None = None) -> CheckResult:
        """Check the level of the probes alone, on all of them or `only` on one."""
        if (comparison := candidate.baseline.comparison) is None:
            return CheckResult(candidate)
        file, order, analysis = candidate.file, candidate.input_order, candidate.baseline.analysis
        check = FileCheck(file.path, candidate.graph, self.runtime, self.prober, comparison, order)
        try:
            wrong_on = (None if check.passes(only) else only) if only else check.first_failure()
            if candidate.check_paths and not (only or wrong_on):
                check.paths = candidate.check_paths(file, self.runtime)
            if not (only or wrong_on or analysis.accepted or analysis.leaks):
                require_right_past_thresholds(check, file, analysis, candidate.baseline.example)
        except VerificationError as error:
            return CheckResult(candidate, Level.PROBES, error, check)
        return CheckResult(candidate, Level.PROBES if wrong_on else None, None, check, wrong_on)

    def describe(self, outcome: CheckResult) -> Result:
        graph, baseline = outcome.candidate.graph, outcome.candidate.baseline
        return replace(
            describe_file(self.plugin, graph, self.prober, baseline, outcome.check),
            verified=outcome.passed and outcome.check is not None,
            targets=[finding.result for finding in outcome.findings],
            answers=outcome.answers,
        )

    def with_stable_inputs(self) -> Checker | None:
        """Probe a noisy model again, on values at which it is stable. None if there are none."""
        stable = with_stable_ranges(self.prober.model, self.samples)
        return self.probe_anew(stable) if stable else None

    def _check_sizes(self, outcome: CheckResult) -> CheckResult:
        broken = [
            found
            for found in outcome.candidate.baseline.analysis.on_sizes
            if outcome.candidate.freezes_sizes or found.condition.kind is not Kind.TAKEN
        ]
        if broken:
            return replace(outcome, failed_level=Level.SIZES, error=size_error(broken, self.prober))
        if outcome.check and (sizes := outcome.candidate.sizes):
            try:
                outcome.check.coverage = sizes.coverage(outcome.candidate.graph)
            except VerificationError as error:
                return replace(outcome, failed_level=Level.SIZES, error=error)
        return outcome

    def _check_sequences(self, outcome: CheckResult) -> CheckResult:
        model, check = self.prober.model, outcome.check
        if not (check and model.stateful):
            return outcome
        context.progress("Verifying sequences of calls")
        try:
            with check.loaded():
                found = check_sequences(model, check.comparison, self.runtime, check.input_order)
        except WrongInSequence as error:
            return replace(outcome, failed_level=Level.SEQUENCES, error=error)
        check.sequences = found
        return outcome

    def _check_targets(self, outcome: CheckResult) -> CheckResult:
        candidate, file = outcome.candidate, outcome.candidate.file
        if not (self.targets and outcome.check and candidate.sizes):
            return outcome
        findings = check_targets(
            self.targets,
            outcome.check,
            candidate.sizes,
            candidate.baseline.analysis.recording.python_floats,
            file.graph_path,
            partial(candidate.check_paths, file) if candidate.check_paths else None,
        )
        has_failed = any(finding.has_failed for finding in findings)
        return replace(
            outcome, failed_level=Level.TARGETS if has_failed else None, findings=findings
        )

    def _check_answers(self, outcome: CheckResult) -> CheckResult:
        path, steps = outcome.candidate.file.path, outcome.candidate.steps
        noise = outcome.check.largest_absolute_error if outcome.check else None
        try:
            answers = check_answers(
                path, steps, self.prober.model, self.samples, self.runtime, self.upstream, noise
            )
        except VerificationError as error:
            return replace(outcome, failed_level=Level.ANSWERS, error=error)
        return replace(outcome, answers=answers)


def probe(
    setup: RunSetup, samples: Sequence[Sample], store: ArrayStore, model: PreparedModel
) -> Checker:
    """Probe a model. If noise does not move its outputs, look for values that do."""
    options = setup.options

    def probed(model: PreparedModel) -> Checker:
        with context.set_aside() as notes:
            prober, baseline = (
                probe_model(model, samples, store, options.opset, options.accept, options.tolerance)
                if options.verify
                else probe_shapes_only(model, store)
            )
        return Checker(
            prober,
            baseline,
            notes,
            samples,
            setup.host.adapter.name,
            OnnxRuntime.from_options(options),
            setup.targets,
            options.forbid_op,
            setup.upstream,
            probed,
        )

    with context.set_aside() as on_noise:
        try:
            return probed(model)
        except IgnoresInput as error:
            constant = error
    if other := with_larger_inputs(model) or with_exact_values(model, constant.sought):
        return probed(other)
    context.adopt(on_noise)
    raise constant

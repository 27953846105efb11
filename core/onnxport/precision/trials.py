"""Converts the graph with one setting, runs the result, and puts it to the gate."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from onnxport._support import context
from onnxport._support.array_store import ArrayStore
from onnxport.graph import store
from onnxport.graph.model_file import ModelFile
from onnxport.options import Options
from onnxport.precision import gate, half
from onnxport.precision.channels import OutputLayout
from onnxport.precision.gate import Gate
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.probing.probes import Probe
from onnxport.result import Score, Trial
from onnxport.runtimes.answers import Answers, infer_all
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, Runtime, active
from onnxport.runtimes.targets.process import TargetProcess
from onnxport.verifying.check import require_valid
from onnxport.verifying.explain.operators import forbidden_operator


@dataclass(frozen=True)
class TrialRun:
    trial: Trial
    file: ModelFile
    setting: Setting
    kept: list[Layer]
    failed_probe: Probe | None
    """The example or the probe of another size on which the file missed the gate."""
    on_targets: dict[str, list[Score]]
    """By each target that ran the file."""


@dataclass(frozen=True)
class _Outcome:
    """Of one file in one runtime."""

    scores: list[Score] = field(default_factory=list)
    problem: str = ""
    probe: Probe | None = None
    """The one of another size that shows the problem."""

    @property
    def has_passed(self) -> bool:
        return not self.problem and all(score.value >= score.required for score in self.scores)


@dataclass(frozen=True)
class TrialRunner:
    """Each conversion overwrites the files of the one before."""

    source: Source
    gate: Gate
    calibration: Sequence[Probe]
    layouts: Sequence[OutputLayout]
    """Those of the calibration samples, since nothing is ranked on the held-out ones."""
    options: Options
    targets: Sequence[TargetProcess] = ()

    def loss(
        self, setting: Setting, kept: frozenset[str], count: int, failed_probe: Probe | None = None
    ) -> float:
        """On `count` calibration samples, with the nodes in `kept` left in float32.

        `failed_probe` adds a probe at which a trial failed, for a fault that the samples lack.
        """
        picks = np.unique(np.linspace(0, len(self.calibration) - 1, count).astype(int))
        probes = [self.calibration[index] for index in picks]
        self._convert(setting, kept)
        extra = [failed_probe] if failed_probe else []
        with self._answers(
            *self._runnable(self._graph_path, self._is_fp16), probes + extra
        ) as answers:
            loss = gate.loss(probes, answers[: len(probes)], self.layouts)
            if failed_probe:
                loss += gate.loss_on_one(failed_probe, answers[-1:], self.layouts)
            return loss

    def run(self, setting: Setting, kept: list[Layer]) -> TrialRun | None:
        """None if the result has no weight at the lower precision."""
        model = self._convert(setting, nodes_of(kept))
        if error := forbidden_operator(model, self.options.forbid_op, {}):
            raise error
        if not self.source.is_narrowed_in(model):
            return None
        if any(node.op_type == "DynamicQuantizeLSTM" for node in store.nodes(model)):
            context.notice("An int8 LSTM is an operator that only ONNX Runtime has.")
        # This removes the last trial's data file.
        shutil.rmtree(self._graph_path.with_suffix(""), ignore_errors=True)
        file = ModelFile.pack(self._graph_path, self.options.output_path())
        require_valid(file.path)

        # An fp16 file must pass both as this runtime computes it and as fp16 hardware would.
        modes = (False, True) if self._is_fp16 else (False,)
        outcomes = [self._put_to_gate(*self._runnable(file.path, mode)) for mode in modes]
        on_targets = {}
        for target in self.targets:
            # A target is only asked about a file that is good so far.
            if all(outcome.has_passed for outcome in outcomes):
                outcomes.append(self._on_target(target, file.path))
                on_targets[target.name] = outcomes[-1].scores
        all_scores = zip(*(outcome.scores for outcome in outcomes if outcome.scores), strict=True)
        scores = [min(same, key=lambda score: score.margin) for same in all_scores]
        failure = next((outcome for outcome in outcomes if outcome.problem), _Outcome())
        passed = all(outcome.has_passed for outcome in outcomes)
        names, size = [layer.name for layer in kept], store.size_of(file.path)
        trial = Trial(setting.label, names, size, scores, passed, failure.problem)
        failed_probe = failure.probe or self.gate.missed_example(scores)
        return TrialRun(trial, file, setting, kept, failed_probe, on_targets)

    def _put_to_gate(self, runtime: Runtime, path: Path) -> _Outcome:
        with self._answers(runtime, path, self.gate.probes) as answers:
            scores = self.gate.scores(answers, runtime, path)
            problem = self.gate.problem_at_other_sizes(answers)
        return _Outcome(scores, problem.text, problem.probe) if problem else _Outcome(scores)

    def _on_target(self, target: TargetProcess, path: Path) -> _Outcome:
        where = f"on --target {target.name}"
        try:
            if target.info.why_not_run:
                with active(target, path):
                    return _Outcome()
            outcome = self._put_to_gate(target, path)
        except CannotLoad as error:
            return _Outcome(problem=f"{where}, it does not load: {error.message}")
        if outcome.has_passed:
            return outcome
        return replace(outcome, problem=f"{where}, {outcome.problem or 'it misses the gate'}")

    @property
    def _is_fp16(self) -> bool:
        return self.options.precision == "fp16"

    @property
    def _graph_path(self) -> Path:
        return self.source.folder / "approximation.onnx"

    def _convert(self, setting: Setting, kept: frozenset[str]) -> ModelProto:
        model = setting.convert(kept)
        self.source.restore_metadata(model)
        store.save(model, self._graph_path)
        return model

    def _runnable(self, path: Path, as_hardware: bool) -> tuple[OnnxRuntime, Path]:
        if as_hardware:
            model = half.rounding_each_tensor(store.load(self._graph_path, weights=False))
            path = store.save(model, self.source.folder / "rounded.onnx")
        runtime = OnnxRuntime.from_options(self.options, optimizes=not as_hardware)
        # Nothing else runs meanwhile, and the memory is freed with the file.
        return replace(runtime, keeps_memory=True, spins=True), path

    @contextmanager
    def _answers(self, runtime: Runtime, path: Path, probes: Sequence[Probe]) -> Iterator[Answers]:
        feeds, output_count = [probe.feed for probe in probes], len(probes[0].expected)
        with tempfile.TemporaryDirectory(dir=self.source.folder) as folder:
            arrays = ArrayStore(Path(folder))
            yield infer_all(runtime, path, feeds, output_count, arrays)

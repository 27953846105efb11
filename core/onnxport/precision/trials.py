"""One trial: converts the graph with one setting, puts the file to the gate, and times it."""

from __future__ import annotations

import shutil
import statistics
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.building.prepared import PreparedModel
from onnxport.graph import editing, store
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import nodes_in
from onnxport.precision import fp16, gate
from onnxport.precision.close_calls import CloseCalls
from onnxport.precision.float_layers import Layer, nodes_of
from onnxport.precision.gate import Gate
from onnxport.precision.gate_maker import Gates
from onnxport.precision.output_errors import Layouts
from onnxport.precision.sequence_gate import problem_in_sequences
from onnxport.precision.source import Setting, Source, stored_tensors
from onnxport.probing.prober import Probe
from onnxport.result import Score, Trial
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import (
    CannotLoad,
    InferenceFailed,
    OutputsByInput,
    Runtime,
    active,
    infer_all,
)
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.spec import Feed
from onnxport.verifying.check import require_valid
from onnxport.verifying.operators import forbidden_operator

_NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)
_TIMED_SECONDS = 0.4
_FEWEST_CALLS, _MOST_CALLS = 4, 30
_LARGEST_TIMED_IN_TURNS_BYTES = 2**28
"""Holding a larger file beside its approximation would be the peak of the run's memory."""


@dataclass(frozen=True)
class TrialRun:
    trial: Trial
    file: ModelFile
    setting: Setting
    kept: list[Layer]
    failed_probe: Probe | None
    """The example or the probe of another size on which the file missed the gate."""
    on_targets: dict[str, list[Score]]
    """The scores on each target that ran the file."""
    agreement_needed: float
    """The highest `--min-agreement` that its scores would meet."""
    is_turned_down: bool = False
    """Whether it was chosen, and then missed the gate on the held-out samples."""
    excused: Sequence[Score] = ()
    """What it missed on the samples that choose, which are harder than the held-out ones."""


@dataclass(frozen=True)
class _Outcome:
    """How one file fared in one runtime."""

    scores: list[Score] = field(default_factory=list)
    problem: str = ""
    probe: Probe | None = None
    """The probe of another size that shows the problem."""

    @property
    def has_passed(self) -> bool:
        return not self.problem and all(score.margin >= 0 for score in self.scores)


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials. Each conversion overwrites the files of the one before."""

    model: PreparedModel
    source: Source
    gates: Gates
    calibration: Sequence[Probe]
    layouts: Layouts
    """The layouts of the calibration samples, since nothing is ranked on the held-out ones."""
    runtime: OnnxRuntime
    is_fp16: bool
    forbidden: Collection[str]
    """The operators that the file must not have."""
    output: Path
    """Where the file is to be written in the end."""
    targets: Sequence[TargetProcess] = ()

    @property
    def gate(self) -> Gate:
        return self.gates.held_out

    def loss(
        self, setting: Setting, kept: frozenset[str], count: int, failed_probe: Probe | None = None
    ) -> float:
        """Return the loss on `count` calibration samples, with the nodes in `kept` in float32.

        `failed_probe` adds a probe at which a trial failed, for a fault that the samples lack.
        """
        picks = np.unique(np.linspace(0, len(self.calibration) - 1, count).astype(int))
        close = self._close_calls
        probes = close.probes[:count] if close else [self.calibration[index] for index in picks]
        model = setting.convert(kept)
        if self.is_fp16:
            runtime, path = self._as_fp16_hardware(model)
        else:
            runtime, path = self._own_runtime, editing.save(model, self._graph_path)
        extra = [failed_probe] if failed_probe else []
        with self._answers(runtime, path, probes + extra) as answers:
            loss = gate.loss(probes, answers[: len(probes)], self.layouts)
            if close:
                loss += close.loss(probes, answers[: len(probes)])
            if failed_probe:
                loss += gate.loss_on_one(failed_probe, answers[-1:], self.layouts)
            if detections := self.gate.detection_gate:
                loss += detections.detector.loss(probes, answers[: len(probes)])
                loss += detections.detector.loss(extra, answers[len(probes) :])
            return loss

    def run(self, setting: Setting, kept: list[Layer]) -> TrialRun | None:
        """Put one file to the gate. Return None if it has no weight at the lower precision."""
        model = setting.convert(nodes_of(kept))
        proto = editing.to_proto(model)
        if error := forbidden_operator(proto, self.forbidden, {}):
            raise error
        if _count_narrow_weights(model) <= _count_narrow_weights(self.source.model):
            return None
        if any(node.op_type == "DynamicQuantizeLSTM" for node in nodes_in(model.graph)):
            context.notice("An int8 LSTM is an operator that only ONNX Runtime has.")
        # This removes the last trial's data file.
        shutil.rmtree(self._graph_path.with_suffix(""), ignore_errors=True)
        file = ModelFile.pack(store.save(proto, self._graph_path), self.output)
        require_valid(file.path)

        places: list[tuple[Runtime, Path]] = [(self._own_runtime, file.path)]
        if self.is_fp16:
            # It must pass both as this runtime computes it and as fp16 hardware would.
            places.append(self._as_fp16_hardware(model))
        judge, handicap = self.gates.choosing or self.gate, self.gates.handicap
        outcomes = [self._put_to_gate(judge, *place) for place in places]
        on_choosing = [] if judge is self.gate else _scores_of(outcomes)
        is_sound = not any(outcome.problem for outcome in outcomes)
        if judge is not self.gate and is_sound and all(map(handicap.excuses, on_choosing)):
            judge, outcomes = self.gate, [self._put_to_gate(self.gate, *place) for place in places]
            handicap.learn(on_choosing, _scores_of(outcomes))
        on_targets = {}
        for target in self.targets:
            # A target is only asked about a file that is good so far.
            if all(outcome.has_passed for outcome in outcomes):
                outcomes.append(self._on_target(target, file.path))
                on_targets[target.name] = outcomes[-1].scores
        scores = _scores_of(outcomes)
        failure = next((outcome for outcome in outcomes if outcome.problem), _Outcome())
        passed, is_held_out = all(outcome.has_passed for outcome in outcomes), judge is self.gate
        names, size = [layer.name for layer in kept], store.size_of(file.path)
        return TrialRun(
            Trial(setting.label, names, size, scores, passed, failure.problem, None, is_held_out),
            file,
            setting,
            kept,
            failure.probe or judge.missed_example(scores),
            on_targets,
            judge.agreement_needed(scores),
            is_turned_down=bool(self.gates.choosing) and is_held_out and not passed,
            excused=[score for score in on_choosing if score.margin < 0],
        )

    def _put_to_gate(self, judge: Gate, runtime: Runtime, path: Path) -> _Outcome:
        with self._answers(runtime, path, judge.probes) as answers:
            scores, problem = judge.judge(answers, runtime, path)
        if problem:
            return _Outcome(scores, problem.text, problem.probe)
        wanted = judge.other_sizes.outputs
        return _Outcome(scores, problem_in_sequences(self.model, wanted, runtime, path))

    def _on_target(self, target: TargetProcess, path: Path) -> _Outcome:
        where = f"on --target {target.name}"
        try:
            if target.info.why_not_run:
                with active(target, path):
                    return _Outcome()
            outcome = self._put_to_gate(self.gate, target, path)
        except CannotLoad as error:
            return _Outcome(problem=f"{where}, it does not load: {error.message}")
        if outcome.has_passed:
            return outcome
        return replace(outcome, problem=f"{where}, {outcome.problem or 'it misses the gate'}")

    @cached_property
    def _close_calls(self) -> CloseCalls | None:
        is_classifier = any(w.output == 0 and w.measure == "top1" for w in self.gate.on_outputs)
        return CloseCalls.among(self.calibration) if is_classifier else None

    @property
    def _graph_path(self) -> Path:
        return self.source.folder / "approximation.onnx"

    @property
    def _own_runtime(self) -> OnnxRuntime:
        # Nothing else runs meanwhile, and the memory is freed with the file.
        return replace(self.runtime, keeps_memory=True, spins=True)

    def _as_fp16_hardware(self, model: ir.Model) -> tuple[OnnxRuntime, Path]:
        path = editing.save(fp16.rounding_each_tensor(model), self.source.folder / "rounded.onnx")
        return replace(self._own_runtime, optimizes=False), path

    @contextmanager
    def _answers(
        self, runtime: Runtime, path: Path, probes: Sequence[Probe]
    ) -> Iterator[OutputsByInput]:
        feeds, output_count = [probe.feed for probe in probes], len(probes[0].expected)
        with tempfile.TemporaryDirectory(dir=self.source.folder) as folder:
            arrays = ArrayStore(Path(folder))
            yield infer_all(runtime, path, feeds, output_count, arrays)


def _scores_of(outcomes: Sequence[_Outcome]) -> list[Score]:
    """Return the worst of each score, over the runtimes."""
    every = zip(*(outcome.scores for outcome in outcomes if outcome.scores), strict=True)
    return [min(same, key=lambda score: score.margin) for same in every]


def _count_narrow_weights(model: ir.Model) -> int:
    return sum(tensor.size for tensor in stored_tensors(model) if tensor.dtype in _NARROW_TYPES)


def speed_of(
    runtime: OnnxRuntime | TargetProcess, exact: Path, smaller: Path, feed: Feed
) -> float | None:
    """Return the time of `exact` over that of `smaller`, or None if the runtime fails."""
    try:
        if isinstance(runtime, OnnxRuntime):
            runtime = replace(runtime, keeps_memory=True)
            if store.size_of(exact) <= _LARGEST_TIMED_IN_TURNS_BYTES:
                return _in_turns(runtime, (exact, smaller), feed)
        # A target holds only one file at a time.
        return _median_time(runtime, exact, feed) / _median_time(runtime, smaller, feed)
    except (CannotLoad, InferenceFailed):
        return None


def _median_time(runtime: OnnxRuntime | TargetProcess, path: Path, feed: Feed) -> float:
    with active(runtime, path):
        runtime.infer(feed)
        return statistics.median(runtime.time_calls(feed, _TIMED_SECONDS, _FEWEST_CALLS))


def _in_turns(runtime: OnnxRuntime, paths: tuple[Path, Path], feed: Feed) -> float:
    """Time two files in turns, so that a busy moment does not fall on one of them."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(active(replace(runtime), p)) for p in paths]
        times: list[list[float]] = [[], []]
        for call in range(_MOST_CALLS):
            if call >= _FEWEST_CALLS and sum(map(sum, times)) > 2 * _TIMED_SECONDS:
                break
            for session, taken in zip(sessions, times, strict=True):
                taken += session.time_calls(feed, 0, 1)
    # The first call of each is slow.
    return statistics.median(times[0][1:]) / statistics.median(times[1][1:])

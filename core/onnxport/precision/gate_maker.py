"""Builds the gate twice: on the samples that choose among the trials, and on the held-out ones.

A search stops at the first file that passes, so the figure of the samples that chose it is too
good. Only that file meets the held-out samples, which can turn it down but never choose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxport._support import context
from onnxport.errors import InputError
from onnxport.evaluating import task as labelled
from onnxport.precision.answer_gate import answer_gate
from onnxport.precision.detection_gate import detector_for
from onnxport.precision.division import Division, SeenInputs
from onnxport.precision.gate import Gate, build_gate
from onnxport.precision.gate_inputs import GateInputs
from onnxport.precision.metric_gate import MetricGate
from onnxport.precision.requirements import task_of
from onnxport.probing.prober import Prober
from onnxport.result import Score, TensorInfo
from onnxport.runtimes.protocol import Runtime

_ROUNDING = 1e-9


class Handicap:
    """By how much the samples that choose are harder than the held-out ones.

    The gate is about the held-out samples. If the user set them apart, the others may hold closer
    calls, on which no file would pass. No search has chosen the first file, so it meets both
    parts, and the difference between its scores is allowed for from then on.
    """

    def __init__(self, is_possible: bool) -> None:
        self._by_measure: dict[tuple[str, str], float] | None = None if is_possible else {}

    def excuses(self, score: Score) -> bool:
        """Tell whether a file with this score on the choosing samples may meet the others."""
        if score.float32 is not None:  # Labelled data is always divided by lot.
            return score.margin >= 0
        if self._by_measure is None:
            return True
        handicap = self._by_measure.get((score.output, score.measure))
        return score.margin + (handicap + _ROUNDING if handicap else 0) >= 0

    def learn(self, choosing: Sequence[Score], held_out: Sequence[Score]) -> None:
        if self._by_measure is None:
            harder, easier = _least_margins(choosing), _least_margins(held_out)
            self._by_measure = {
                key: easier[key] - own for key, own in harder.items() if own < easier.get(key, own)
            }


def _least_margins(scores: Sequence[Score]) -> dict[tuple[str, str], float]:
    return {(s.output, s.measure): s.margin for s in sorted(scores, key=lambda s: -s.margin)}


@dataclass(frozen=True)
class Gates:
    held_out: Gate
    choosing: Gate | None
    """None if there are too few samples for two."""
    handicap: Handicap


@dataclass(frozen=True)
class GateMaker:
    prober: Prober
    exact: Path
    runtime: Runtime
    outputs: Sequence[TensorInfo]
    has_varying_shape: Sequence[bool]
    has_measure: bool
    """Whether the user named one, which then takes the place of answers and detections."""
    data: labelled.Task[Any] | None
    max_drop: float

    def prepared(self, inputs: GateInputs) -> Callable[[float | None], Gates]:
        """Work out what the float32 file does, and return what builds the gates from that."""
        for_choosing, held_out = self._metric_gates(inputs)
        reporting = self._builder(inputs, held_out)
        choosing = partial(reporting, metric_gate=for_choosing) if for_choosing else None
        if inputs.split.choosing:
            # What these samples lack is no fault of the run, and the user is told of the others.
            with suppress(InputError), context.recording(context.RunContext()):
                builder = self._builder(inputs.for_choosing(), for_choosing)
                builder(None)
                choosing = builder

        handicap = Handicap(is_possible=inputs.split.is_by_user)

        def gates(min_agreement: float | None) -> Gates:
            gate = reporting(min_agreement)
            with context.recording(context.RunContext()):
                return Gates(gate, choosing(min_agreement) if choosing else None, handicap)

        return gates

    def _builder(self, inputs: GateInputs, metric_gate: MetricGate | None) -> partial[Gate]:
        model, split, varying = self.prober.model, inputs.split, self.has_varying_shape
        steps = model.steps.pipeline if model.steps else None
        detector = None if self.has_measure else detector_for(steps, split, varying)
        has_classes = self.data is not None and self.data.metrics[0].name == "accuracy"
        task, answers = task_of(model, split, has_classes), None
        if not (self.has_measure or task.is_answer or detector or metric_gate):
            store = self.prober.store
            answers = answer_gate(model, split.held_out, self.exact, self.runtime, store)
        parts = inputs, self.outputs, varying, task, answers, detector
        return partial(build_gate, *parts, metric_gate=metric_gate)

    def _metric_gates(self, inputs: GateInputs) -> Sequence[MetricGate | None]:
        if self.data is None:
            return None, None
        model, split = self.prober.model, inputs.split
        probes = {*split.calibration, *split.choosing}
        seen = SeenInputs([probe.sample for probe in probes if probe.sample], model)
        division = Division.of(self.data, model.seed, seen.has)
        choosing, held_out = (
            MetricGate.of(self.data, picks, model, self.exact, self.runtime, self.max_drop)
            for picks in (division.choosing, division.held_out)
        )
        for note in self.data.notes(held_out.expected):
            context.notice(f"On --data: {note}")
        if division.copies:
            context.notice(f"On --data: {division.copies:,} copies of examples are left out.")
        if failures := choosing.failures + held_out.failures:
            context.notice(f"On --data: {failures:,} examples get no answer, even in float32.")
        # What is wrong already cannot get worse.
        if not (failures or any(self.data.doubt(gate.expected) for gate in (choosing, held_out))):
            return choosing, held_out
        context.notice(
            "The metric may hide a loss, so the file must also have the usual agreement."
        )
        return [replace(gate, is_telling=False) for gate in (choosing, held_out)]

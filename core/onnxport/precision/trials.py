"""Converts one candidate, runs it, and puts it to the gate."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto

from onnxport._support import context
from onnxport.errors import ExportError
from onnxport.exporting import isolation
from onnxport.graph import packing, store
from onnxport.precision import gate, half
from onnxport.precision.gate import Answers, Gate
from onnxport.precision.source import Layer, Setting, Source, nodes_of
from onnxport.precision.split import Split
from onnxport.probing.baseline import Evidence
from onnxport.probing.probes import Probe
from onnxport.result import Trial
from onnxport.runtimes.onnx_runtime import Runtime, Session, require_valid
from onnxport.spec import Array
from onnxport.verifying.explain.operators import forbidden_operator


class Trials:
    def __init__(self, evidence: Evidence, source: Source, split: Split) -> None:
        self.evidence, self.source, self.split = evidence, source, split
        self.options = evidence.subject.options
        self.runtime = Runtime.of(self.options)
        self.gate = Gate.of(evidence, split.held_out)
        self.others = [p for p in evidence.reference.probes if not p.sample and not p.extreme]
        self.made: list[Trial] = []
        self.light = source.folder / "approximation.onnx"
        """The last candidate, and `path` the same packed."""
        self.path = self.light.with_suffix("") / self.options.output_path().resolve().name
        self._rounded = source.folder / "rounded.onnx"

    def loss(self, setting: Setting, kept: frozenset[str], count: int) -> float:
        """On that many of the calibration samples."""
        probes = self.split.calibration
        probes = [probes[i] for i in np.unique(np.linspace(0, len(probes) - 1, count).astype(int))]
        self._convert(setting, kept)
        return gate.loss(probes, self._answers(self._with_rounding() or self.light, probes))

    def passes(self, setting: Setting, kept: list[Layer]) -> bool:
        if not self._is_candidate(self._convert(setting, nodes_of(kept))):
            return False
        shutil.rmtree(self.path.parent, ignore_errors=True)  # the last trial's data file
        require_valid(packing.pack(self.light, self.path))
        held_out, rounds, problem = self.gate.probes, [], ""
        for file in filter(None, [self.path, self._with_rounding()]):
            answers = self._answers(file, [*held_out, *self.others])
            rounds.append(self.gate.scores(answers[: len(held_out)]))
            at_others = answers[len(held_out) :]
            problem = problem or gate.problem_at_other_sizes(self.evidence, self.others, at_others)
        scores = [min(same, key=lambda score: score.value) for same in zip(*rounds, strict=True)]
        passed = not problem and all(score.value >= score.required for score in scores)
        names, size = [layer.name for layer in kept], store.size_of(self.path)
        self.made.append(Trial(setting.label, names, size, scores, passed, problem))
        return passed

    def _convert(self, setting: Setting, kept: frozenset[str]) -> ModelProto:
        model = setting.convert(kept)
        self.source.restore_facts(model)
        store.save(model, self.light)
        return model

    def _is_candidate(self, model: ModelProto) -> bool:
        if error := forbidden_operator(model, self.options.forbid_op, {}):
            raise error
        if any(node.op_type == "DynamicQuantizeLSTM" for node in store.nodes(model)):
            context.notice("An int8 LSTM is an operator that only ONNX Runtime has.")
        if not (is_narrowed := self.source.is_narrowed_in(model)) and not self.made:
            raise ExportError(
                f"No weight of this graph can be held in {self.options.precision}.",
                "Drop --precision.",
            )
        return is_narrowed

    def _with_rounding(self) -> Path | None:
        if self.options.precision != "fp16":
            return None
        model = half.rounding_each_tensor(store.load(self.light, weights=False))
        return store.save(model, self._rounded)

    def _answers(self, path: Path, probes: Sequence[Probe]) -> Answers:
        """In a forked process where it can be, since the runtime crashes on some such graphs."""
        work = partial(_run, path, self.runtime, path == self._rounded, probes)
        if not self.runtime.is_on_cpu:
            return work()
        try:
            with isolation.started(work) as wait:
                return wait()
        except isolation.Crashed:
            return [None] * len(probes)


def _run(path: Path, runtime: Runtime, plain: bool, probes: Sequence[Probe]) -> Answers:
    session = Session(path, runtime, plain)

    def answer(probe: Probe) -> list[Array] | None:
        try:
            return session.run(probe.feed)[: len(probe.expected)]
        except Exception:
            return None

    return list(map(answer, probes))

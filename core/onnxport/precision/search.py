"""Looks for the cheapest approximation that passes the gate, within a number of trials."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto

from onnxport import journal
from onnxport.errors import ExportError, InputError, OnnxportError, VerificationError, brief
from onnxport.explain.operators import forbidden_operator
from onnxport.exporters import isolation
from onnxport.graph import packing, store
from onnxport.precision import gate, half, integer, ranges
from onnxport.precision.gate import Answers, Gate
from onnxport.precision.source import Layer, Setting, Source
from onnxport.precision.split import Split, count
from onnxport.result import Approximation, Trial
from onnxport.runtime import Runtime, Session, require_valid
from onnxport.spec import Array
from onnxport.verification.evidence import Evidence
from onnxport.verification.reference import Probe

_RANKING_PROBES = 8
_MOST_IN_FLOAT = 0.75


class MissedGate(VerificationError):
    approximation: Approximation


@dataclass(frozen=True)
class Approximated:
    path: Path
    light: Path
    approximation: Approximation


def method_for(evidence: Evidence, source: Source, has_samples: bool) -> str:
    options = evidence.subject.options
    if not any(t.data_type == TensorProto.FLOAT and t.dims for t in store.tensors(source.light)):
        raise InputError(
            "--precision converts float32 weights, and this graph has none.",
            "Drop it, or give the model float32 weights and inputs.",
        )
    if options.precision == "fp16":
        return "fp16"
    method = options.quantization
    if method == "auto":
        method = "static" if options.symmetric or integer.is_convolutional(source) else "dynamic"
    if method == "static" and not has_samples:
        raise needs_samples()
    return method


def needs_samples() -> InputError:
    return InputError(
        "Static int8 needs real inputs. It fixes the range of every tensor from them, and the "
        "ranges of noise are not those of your data.",
        "Pass --samples with a few hundred, or --precision fp16, which needs none.",
    )


class Search:
    def __init__(self, evidence: Evidence, source: Source, split: Split, method: str) -> None:
        self.evidence, self.source, self.split, self.method = evidence, source, split, method
        self.options = evidence.subject.options
        self.runtime = Runtime.of(self.options)
        self.gate = Gate.of(evidence, split.held_out)
        self.others = [p for p in evidence.reference.probes if not p.sample and not p.extreme]
        self.trials: list[Trial] = []
        self.unfit: frozenset[str] = frozenset()
        self._rounded = source.folder / "rounded.onnx"

    def run(self) -> Approximated:
        with _library_errors():
            settings, layers = self._choices()
            for setting, kept in self._candidates(settings, layers):
                if found := self._trial(setting, kept, len(layers)):
                    return found
        raise self._missed(len(layers))

    def _choices(self) -> tuple[list[Setting], list[Layer]]:
        source, feeds = self.source, [probe.feed for probe in self.split.calibration]
        if self.method == "fp16":
            seen = ranges.observe(source, [*feeds, *(p.feed for p in self.others)], self.runtime)
            self.unfit = half.out_of_range(source, seen)
            settings, nodes = half.settings(source, self.unfit), list(source.light.graph.node)
        elif self.method == "dynamic":
            settings, nodes = integer.dynamic_settings(source), integer.dynamic_nodes(source)
        else:
            seen = ranges.observe(source, feeds, self.runtime)
            settings = integer.static_settings(source, seen, self.options.symmetric)
            nodes = integer.static_nodes(source)
        if not nodes:
            raise ExportError(
                f"The graph has no layer that {self.method} int8 applies to.",
                "Try the other --quantization, or --precision fp16.",
            )
        return settings, source.layers(nodes)

    def _candidates(
        self, settings: list[Setting], layers: list[Layer]
    ) -> Iterator[tuple[Setting, list[Layer]]]:
        """Settings and layers are ranked on the calibration samples, never on the held-out ones."""
        best = self._best(settings, [])
        yield best, []
        most, steps = int(_MOST_IN_FLOAT * len(layers)), self.options.trials - 1
        if most and steps:
            ranked = self._most_sensitive_first(best, layers)
            # The worst layers drown what the settings do to the others.
            best = self._best(settings, ranked[: -(-len(layers) // 8) + 1][:most])
            for size in sorted(
                {round(most * (step / steps) ** 2) or 1 for step in range(1, steps + 1)}
            ):
                yield best, ranked[:size]

    def _best(self, settings: list[Setting], kept: list[Layer]) -> Setting:
        """The first are the fastest, and give way only to one that is clearly better."""
        losses = []
        for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
            journal.progress(f"Trying {setting.label} ({number} of {len(settings)})")
            losses.append(self._loss(setting, _nodes(kept), 2 * _RANKING_PROBES))
        good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
        return next(good, settings[0])

    def _most_sensitive_first(self, setting: Setting, layers: list[Layer]) -> list[Layer]:
        every, losses = _nodes(layers), {}
        for number, layer in enumerate(layers, 1):
            journal.progress(f"Ranking the layers by their harm ({number} of {len(layers)})")
            losses[layer] = self._loss(setting, every - layer.nodes, _RANKING_PROBES)
        return sorted(layers, key=lambda layer: -losses[layer])

    def _loss(self, setting: Setting, kept: frozenset[str], limit: int) -> float:
        probes = self.split.calibration
        probes = [probes[i] for i in np.unique(np.linspace(0, len(probes) - 1, limit).astype(int))]
        light = self._convert(setting, kept)
        return gate.loss(probes, self._answers(self._strictest(light), probes))

    def _trial(self, setting: Setting, kept: list[Layer], layers: int) -> Approximated | None:
        journal.progress(
            f"Trial {len(self.trials) + 1} of at most {self.options.trials}: "
            f"{len(kept)} of {layers} layers in float32"
            + (f", after {self.trials[-1].scores[0]}" if self.trials else "")
        )
        model = store.load(light := self._convert(setting, _nodes(kept)), weights=False)
        if error := forbidden_operator(model, self.options.forbid_op, {}):
            raise error
        if not self.source.is_narrowed_in(model):
            if self.trials:
                return None
            raise ExportError(
                f"No weight of this graph can be held in {self.options.precision}.",
                "Drop --precision.",
            )
        if any(node.op_type == "DynamicQuantizeLSTM" for node in store.nodes(model)):
            journal.notice("An int8 LSTM is an operator that only ONNX Runtime has.")
        shutil.rmtree(light.with_suffix(""), ignore_errors=True)  # the last trial's data file
        path = packing.pack(
            light, light.with_suffix("") / self.options.output_path().resolve().name
        )
        require_valid(path)
        held_out, rounds, problem = self.gate.probes, [], ""
        for file in dict.fromkeys(
            [path, self._strictest(light) if self.method == "fp16" else path]
        ):
            answers = self._answers(file, [*held_out, *self.others])
            rounds.append(self.gate.scores(answers[: len(held_out)]))
            problem = problem or gate.problem_at_other_sizes(
                self.evidence, self.others, answers[len(held_out) :]
            )
        scores = [min(same, key=lambda score: score.value) for same in zip(*rounds, strict=True)]
        passed = not problem and all(score.value >= score.required for score in scores)
        names = [layer.name for layer in kept]
        self.trials.append(
            Trial(setting.label, names, store.size_of(path), scores, passed, problem)
        )
        return Approximated(path, light, self._summary(layers)) if passed else None

    def _convert(self, setting: Setting, kept: frozenset[str]) -> Path:
        model = setting.convert(kept)
        self.source.restore_facts(model)
        return store.save(model, self.source.folder / "approximation.onnx")

    def _strictest(self, light: Path) -> Path:
        if self.method != "fp16":
            return light
        model = half.rounding_each_tensor(store.load(light, weights=False))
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

    def _summary(self, layers: int) -> Approximation:
        return Approximation(
            self.options.precision,
            None if self.method == "fp16" else self.method,
            self.options.symmetric,
            str(self.runtime),
            count(self.split.calibration),
            count(self.split.held_out),
            self.split.is_generated,
            layers,
            sorted(self.unfit),
            store.weight(self.source.light),
            self.trials,
        )

    def _missed(self, layers: int) -> MissedGate:
        summary, best = self._summary(layers), max(self.trials, key=_nearness)
        rows = [
            f"  {len(trial.float_layers):3} of {layers} layers in float32, "
            f"{trial.size_bytes / summary.float32_bytes:4.0%} of the size: "
            f"{trial.problem or trial.weakest}{'  <- the best' if trial is best else ''}"
            for trial in self.trials
        ]
        error = MissedGate(
            f"No {self.options.precision} file met the gate on {summary.held_out_samples} held-out "
            f"samples, which asks for {best.weakest.measure} {best.weakest.required:g}. "
            f"With {best.setting}:\n" + "\n".join(rows),
            self._ways_out(best),
        )
        error.approximation = summary
        return error

    def _ways_out(self, best: Trial) -> str:
        other = "fp16" if self.options.precision == "int8" else "fp32"
        figure = np.floor(best.weakest.value * 1000) / 1000
        if best.problem or best.weakest is not best.scores[0] or not figure:
            return f"Pass --precision {other}, or choose the --measure and --outputs that matter."
        return f"If that is enough, pass --min-agreement {figure:g}. Otherwise, --precision {other}"


def _run(path: Path, runtime: Runtime, plain: bool, probes: Sequence[Probe]) -> Answers:
    session = Session(path, runtime, plain)

    def answer(probe: Probe) -> list[Array] | None:
        try:
            return session.run(probe.feed)[: len(probe.expected)]
        except Exception:
            return None

    return list(map(answer, probes))


def _nearness(trial: Trial) -> tuple[bool, float]:
    return not trial.problem, trial.weakest.value - trial.weakest.required


def _nodes(layers: list[Layer]) -> frozenset[str]:
    return frozenset().union(*(layer.nodes for layer in layers))


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except (OnnxportError, OSError):
        raise
    except Exception as error:
        raise ExportError(
            f"ONNX Runtime's tools cannot convert this graph: {brief(error)}",
            "Try another --precision or --quantization. -v shows the traceback.",
        ) from error

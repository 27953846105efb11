"""Scores an approximation by the answers that its steps give on the held-out raw files.

A Dice of single patches says little about the mask of a whole volume, and the best class of one
view little about that of a video.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import errors, network, pipeline
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport.answers.distance import task_measure
from onnxport.answers.stage import raw_files, running
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.measures import Pair
from onnxport.precision.requirements import Basis, Requirement
from onnxport.probing.prober import Probe
from onnxport.result import Score
from onnxport.runtimes.protocol import CannotLoad, Runtime


@dataclass(frozen=True)
class _Kept:
    """An answer whose mask, if it has one, is on disk."""

    small: dict[str, Any]
    masks: Sequence[Any]

    def whole(self) -> dict[str, Any]:
        return self.small | {"mask": self.masks[0]} if self.masks else self.small


@dataclass(frozen=True)
class AnswerGate:
    steps: pipeline.Pipeline
    calls: network.Network
    labels: dict[Path, str]
    expected: dict[Path, _Kept]
    """The float32 file's answers."""

    def score(self, wanted: Requirement, runtime: Runtime, path: Path) -> tuple[Score, list[Pair]]:
        """Score the file's answers, and pair those that are embeddings with the float32 file's."""
        try:
            each, embeddings = self._agreements(runtime, path)
        except CannotLoad:  # The runtime crashes on some approximations.
            each, embeddings = dict.fromkeys(self.expected, 0.0), []
        worst = min(each, key=each.__getitem__)
        name, _ = self._measure
        mean = float(np.mean(list(each.values())))
        score = Score(
            wanted.name,
            name,
            mean,
            wanted.required,
            worst=each[worst],
            worst_sample=self.labels[worst],
            raw_files=len(each),
        )
        return score, embeddings

    @property
    def _measure(self) -> Any:
        return task_measure(next(iter(self.expected.values())).whole())

    def _agreements(self, runtime: Runtime, path: Path) -> tuple[dict[Path, float], list[Pair]]:
        each, embeddings, (_, measure) = dict.fromkeys(self.expected, 0.0), [], self._measure
        with running(runtime, path, self.calls) as calls:
            for file, kept in self.expected.items():
                with suppress(errors.BadFile):
                    expected, actual = kept.whole(), self.steps(file, calls)
                    each[file] = float(np.nan_to_num(measure(expected, actual)))
                    if "embedding" in expected:
                        embeddings.append(Pair(expected["embedding"], actual["embedding"]))
        return each, embeddings


def answer_gate(
    model: PreparedModel,
    held_out: Sequence[Probe],
    exact: Path,
    runtime: Runtime,
    store: ArrayStore,
) -> AnswerGate | None:
    """Work out the float32 file's answers to the held-out raw files.

    Return None unless all that is held out are raw files, of which the steps make an answer.
    """
    if model.steps is None or model.steps.pipeline.missing:
        return None
    # One other token changes all that follows, so a generator is judged by its next token.
    if model.steps.pipeline.inference.kind == "generate":
        return None
    steps, samples = model.steps.pipeline, [probe.sample for probe in held_out if probe.sample]
    labels = raw_files(samples, steps)
    has_only_raw_files = bool(labels) and all(sample.file in labels for sample in samples)
    if not has_only_raw_files:
        return None
    context.progress("Working out the answers of the float32 file")
    takes, expected = model.network, {}
    with running(runtime, exact, takes) as calls:
        for file in labels:
            try:
                state = steps.prepare(file)
                steps.infer(state, calls)
                answer = steps.finish(state)
            except errors.RunnerError as error:
                context.caveat(
                    "The gate compared outputs and not answers.", f"{labels[file]}: {error}"
                )
                return None
            masks = [answer.pop("mask")] if "mask" in answer else []
            has_channels = bool(masks) and state.values.shape[1] > 1
            expected[file] = _Kept(answer | {"has_channels": has_channels}, store.keep(masks))
            if not task_measure(expected[file].whole()):  # Such as the network's bare outputs.
                return None
    return AnswerGate(steps, takes, labels, expected)


def on_answers(requirements: list[Requirement], asked: float | None) -> list[Requirement]:
    """Put the answers in place of the first output's task measure, or add them if it has none."""
    first = replace(requirements[0], name="the answers", basis=Basis.ANSWERS)
    if first.measure == "r2":
        return [*requirements, replace(first, required=asked or 0.97)]
    return [first, *requirements[1:]]

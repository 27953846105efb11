"""Scores an approximation by the task's metric on labelled data, beside the float32 file's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import network, pipeline
from onnxport._support import context
from onnxport.answers.stage import running
from onnxport.building.prepared import PreparedModel
from onnxport.errors import InputError
from onnxport.evaluating.measuring import difference_of, outcomes_of, value_of
from onnxport.evaluating.task import Task
from onnxport.result import Score
from onnxport.runtimes.protocol import CannotLoad, Runtime

_DIGITS = 9
"""A drop of exactly the limit passes, however the two figures were rounded."""


@dataclass(frozen=True)
class MetricGate:
    task: Task[Any]
    steps: pipeline.Pipeline | None
    calls: network.Network
    picks: Sequence[int]
    expected: Sequence[Any]
    """The outcomes of the float32 file."""
    max_drop: float
    failures: int
    """How many examples the float32 file gives no answer to."""
    is_telling: bool = True
    """Whether a bad file would make the metric drop, so that less agreement will do."""

    @classmethod
    def of(
        cls,
        task: Task[Any],
        picks: Sequence[int],
        model: PreparedModel,
        exact: Path,
        runtime: Runtime,
        max_drop: float,
    ) -> MetricGate:
        context.progress(f"Measuring the float32 file on {len(picks)} labelled examples")
        steps, picks = model.steps.pipeline if model.steps else None, sorted(picks)
        with running(runtime, exact, model.network) as calls:
            expected, failures = outcomes_of(task, steps, calls, picks)
        metric = task.metrics[0]
        value = value_of(task, expected)[metric.name]
        # Nothing can drop below zero, so any file would pass.
        if math.isnan(value) or (value <= max_drop and not metric.lower_is_better):
            raise InputError(
                f"The float32 file's {metric.name} is {value:.4f} on {len(picks)} examples of "
                "--data, so a drop cannot be told.",
                "Give more examples, and check with onnxport eval that their labels fit the model.",
            )
        return cls(task, steps, model.network, picks, expected, max_drop, failures)

    def score(self, runtime: Runtime, path: Path) -> Score:
        task, metric = self.task, self.task.metrics[0]
        try:
            with running(runtime, path, self.calls) as calls:
                outcomes, _ = outcomes_of(task, self.steps, calls, self.picks)
        except CannotLoad:  # The runtime crashes on some approximations.
            outcomes = [task.outcome(task.examples[n], None) for n in self.picks]
        float32 = value_of(task, self.expected)[metric.name]
        found = difference_of(task, self.picks, self.expected, outcomes)[metric.name]
        worse = 1 if metric.lower_is_better else -1
        value, low, high, required = (
            round(float32 + float(np.nan_to_num(change, nan=worse)), _DIGITS)
            for change in (found.value, found.low, found.high, worse * self.max_drop)
        )
        count = sum(not task.examples[n].is_reference for n in self.picks)
        return Score(
            "the labelled data",
            metric.name,
            value,
            required,
            raw_files=count,
            at_most=metric.lower_is_better,
            interval=np.clip([low, high], *metric.ends).tolist(),
            float32=float32,
        )

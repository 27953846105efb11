"""Runs a model's steps on a task's examples, and compares the outcomes of two models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport._runner import adjusting, errors, network, pipeline
from onnxport._runner.predictor import Predictor
from onnxport.evaluating.task import Task

_RESAMPLES = 400


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


def outcomes_of(
    task: Task[Any], steps: pipeline.Pipeline, calls: network.Network, picks: Sequence[int]
) -> list[Any]:
    """Answer the examples at these positions, and return their outcomes in that order."""
    adjusted = pipeline.Pipeline(adjusting.adjusted(steps.steps, task.settings))
    answers = Predictor(adjusted, calls).many(task.examples[n].source for n in picks)
    return [
        task.outcome(task.examples[n], None if isinstance(answer, errors.BadFile) else answer)
        for n, answer in zip(picks, answers, strict=True)
    ]


def value_of(task: Task[Any], outcomes: Sequence[Any]) -> dict[str, float]:
    return task.figures(outcomes, np.ones(len(outcomes), int))


def difference_of(
    task: Task[Any], picks: Sequence[int], first: Sequence[Any], other: Sequence[Any]
) -> dict[str, Estimate]:
    """Return each metric of `other` less that of `first`. Both are outcomes at `picks`."""
    rng = np.random.default_rng(0)
    is_drawn = np.array([not task.examples[n].is_reference for n in picks])
    counts, count = np.ones(len(picks), int), int(is_drawn.sum())
    draws = [(value_of(task, first), value_of(task, other))]
    for _ in range(_RESAMPLES):
        counts[is_drawn] = rng.multinomial(count, np.full(count, 1 / count))
        draws.append((task.figures(first, counts), task.figures(other, counts)))
    found = {}
    for metric in task.metrics:
        value, *others = (b[metric.name] - a[metric.name] for a, b in draws)
        found[metric.name] = Estimate(value, *np.nanpercentile(others, [2.5, 97.5]).tolist())
    return found

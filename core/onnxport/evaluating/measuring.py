"""Runs a model's steps on a task's examples, and compares the outcomes of two models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxport._runner import data, errors, network, pipeline
from onnxport.errors import InputError
from onnxport.evaluating import intervals
from onnxport.evaluating.intervals import Estimate as Estimate
from onnxport.evaluating.task import Example, Metric, Task
from onnxport.spec import Array

_RESAMPLES = 400


def outcomes_of(
    task: Task[Any],
    steps: pipeline.Pipeline | None,
    calls: network.Network,
    picks: Sequence[int],
) -> tuple[list[Any], int]:
    """Answer the examples at these positions. Return their outcomes, and how many got no answer.

    An input that cannot be read is an error. One on which the network fails counts as wrong.
    """
    own, outcomes, failures = pipeline.Pipeline(task.steps_for(steps, calls)), [], 0
    answers = task.answers(own, calls, (task.examples[n] for n in picks))
    for n, answer in zip(picks, answers, strict=True):
        outcomes.append(outcome_of(task, task.examples[n], answer))
        failures += isinstance(answer, errors.BadFile)
    return outcomes, failures


def outcome_of(task: Task[Any], example: Example, answer: data.Answer | errors.BadFile) -> Any:
    if not isinstance(answer, errors.BadFile):
        return task.outcome(example, answer)
    if str(answer).startswith("It cannot be read"):
        raise InputError(f"{example.name}{str(answer).removeprefix('It')}", "Repair or remove it.")
    return task.outcome(example, None)


def value_of(task: Task[Any], outcomes: Sequence[Any]) -> dict[str, float]:
    return task.figures(outcomes, np.ones(len(outcomes), int))


def difference_of(
    task: Task[Any], picks: Sequence[int], first: Sequence[Any], other: Sequence[Any]
) -> dict[str, Estimate]:
    """Return each metric of `other` less that of `first`. Both are outcomes at `picks`."""
    is_drawn = drawn_among(task, picks)
    return Resampled(task, is_drawn, other).less(Resampled(task, is_drawn, first))


def drawn_among(task: Task[Any], picks: Sequence[int]) -> Array:
    return np.fromiter((not task.examples[n].is_reference for n in picks), bool, len(picks))


class Resampled:
    """One model's figures, also on resamples of the examples that are the same for every model."""

    def __init__(self, task: Task[Any], is_drawn: Array, outcomes: Sequence[Any]) -> None:
        self._metrics, self._count = task.metrics, int(is_drawn.sum())
        self._values, self._hits = value_of(task, outcomes), task.hits(outcomes)
        rng, counts, draws = np.random.default_rng(0), np.ones(len(outcomes), int), []
        for _ in range(_RESAMPLES if self._count else 0):
            picked = rng.integers(self._count, size=self._count)
            counts[is_drawn] = np.bincount(picked, minlength=self._count)
            draws.append(task.figures(outcomes, counts))
        self._draws = {m.name: np.array([draw[m.name] for draw in draws]) for m in task.metrics}

    def estimates(self) -> dict[str, Estimate]:
        return {metric.name: self._estimate(metric) for metric in self._metrics}

    def less(self, first: Resampled) -> dict[str, Estimate]:
        """Return the difference in each metric that both have."""
        return {m.name: self._difference(m, first) for m in self._metrics if m in first._metrics}

    def _estimate(self, metric: Metric) -> Estimate:
        if (name := metric.name) in self._hits and self._count:
            return intervals.of_share(self._hits[name])
        value, draws = self._values[name], self._draws[name]
        return _within(intervals.of_resamples(value, draws, self._count, metric.span), *metric.ends)

    def _difference(self, metric: Metric, first: Resampled) -> Estimate:
        if (name := metric.name) in self._hits and self._count:
            return intervals.of_paired_shares(first._hits[name], self._hits[name])
        with np.errstate(invalid="ignore"):
            draws = self._draws[name] - first._draws[name]
        value, width = self._values[name] - first._values[name], metric.ends[1] - metric.ends[0]
        found = intervals.of_resamples(value, draws, self._count, metric.span)
        return _within(found, -width, width)


def _within(found: Estimate, least: float, most: float) -> Estimate:
    low, high = max(found.low, least), min(found.high, most)
    return replace(found, low=min(low, found.value), high=max(high, found.value))

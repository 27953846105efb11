"""What the evaluation needs to know about a task: its examples, and its metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from onnxport._runner import adjusting, data, errors, network, pipeline, step
from onnxport._runner.predictor import Predictor
from onnxport.spec import Array

Outcome = TypeVar("Outcome")
Derived = TypeVar("Derived")


@dataclass(frozen=True)
class Example:
    name: str
    """For people: a path within the data, or a file and a line."""
    source: Any
    """What the runner takes: a path, a text, a pair of texts or an array."""
    truth: Any
    is_reference: bool = False
    """Whether the others are only compared with it, as with a gallery. Every part has all those."""


@dataclass(frozen=True)
class Metric:
    name: str
    lower_is_better: bool = False
    ends: tuple[float, float] = (0.0, 1.0)
    """The least and the most that it can be."""
    span: float = 1.0
    """By how much it would move if every answer went from right to wrong. 0 if there is no such."""


class Task(ABC, Generic[Outcome]):
    """Labelled data, with the way to score the answers of one model's steps on it."""

    description: str
    """Such as "187 images in 10 classes"."""
    examples: Sequence[Example]
    """It holds no pixels, and may read each example only when it is asked for."""
    metrics: Sequence[Metric]
    """The first is the usual one, which `--max-drop` is about."""
    settings: Mapping[str, Any] = {}
    """Those of the steps that the metrics need, such as a low threshold for mAP."""
    group_size = 1
    """How many examples `answers` needs at a time to be fast."""

    def steps_for(self, steps: pipeline.Pipeline | None, calls: network.Network) -> list[step.Step]:
        """Return the steps that answer the examples, given the model's own."""
        return adjusting.adjusted(steps.steps if steps else [], self.settings)

    def answers(
        self, steps: pipeline.Pipeline, calls: network.Network, examples: Iterable[Example]
    ) -> Iterator[data.Answer | errors.BadFile]:
        """Yield one answer for each example. The steps are those of `steps_for`."""
        return Predictor(steps, calls).many(example.source for example in examples)

    @abstractmethod
    def outcome(self, example: Example, answer: data.Answer | None) -> Outcome:
        """Reduce an answer to the little that the metrics need. None stands for a failure."""

    @abstractmethod
    def figures(self, outcomes: Sequence[Outcome], counts: Array) -> dict[str, float]:
        """Return each metric by its name, or NaN where these examples do not define it.

        Each outcome counts as often as `counts` says, which may be 0. For an interval this is
        called hundreds of times with the same `outcomes`.
        """

    def hits(self, outcomes: Sequence[Outcome]) -> dict[str, Array]:
        """For each metric that is a share of the examples, return which of them are right."""
        return {}

    def notes(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Return a sentence for each thing that the reader of these figures should know."""
        return []

    def doubt(self, outcomes: Sequence[Outcome]) -> str:
        """Say why the labels seem not to fit the model, if they do not. It is among the notes."""
        return ""

    def truth_in_words(self, example: Example) -> str:
        return example.truth if isinstance(example.truth, str) else ""

    def by_class(self, outcomes: Sequence[Outcome]) -> dict[str, tuple[float, int]]:
        """Return for each class its figure and its number of examples, if there are classes."""
        return {}

    @abstractmethod
    def in_words(self, outcome: Outcome) -> str:
        """Say what was answered, such as "tabby" or "3 of 4 objects"."""

    @abstractmethod
    def quality(self, outcome: Outcome) -> float:
        """Return how good one answer is, to find those that changed most. Higher is better."""


def remembering(derive: Callable[[Any], Derived]) -> Callable[[Sequence[Any]], Derived]:
    """Keep what a function made of the last list of outcomes, since each resample asks again."""
    last: list[Any] = [None, 0, None]

    def remembered(outcomes: Sequence[Any]) -> Derived:
        if last[0] is not outcomes or last[1] != len(outcomes):
            last[:] = outcomes, len(outcomes), derive(outcomes)
        return last[2]

    return remembered

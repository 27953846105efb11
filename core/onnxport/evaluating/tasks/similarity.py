"""Spearman's and Pearson's correlation, for embeddings of pairs and for models with one score."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner import data, errors, network, pipeline
from onnxport._runner.predictor import Predictor
from onnxport._runner.steps.answers import Classify
from onnxport.errors import InputError
from onnxport.evaluating import examples
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.spec import Array

_SCORE = ("score", "label", "similarity", "similarity_score", "relatedness_score", "target")


def gives_one_score(steps: pipeline.Pipeline) -> bool:
    """Tell whether the answer is a number, as a cross-encoder's is, and not a yes or a no."""
    last = steps.steps[-1]
    return isinstance(last, Classify) and len(last.labels) == 1 and last.threshold is None


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    return Similarity(examples.examples_in(path, steps, _SCORE), steps)


class Similarity(Task[complex]):
    """An outcome is the truth and the model's score, as the two parts of one small object."""

    metrics = (Metric("spearman", ends=(-1, 1)), Metric("pearson", ends=(-1, 1)))

    def __init__(self, found: Sequence[Example], steps: pipeline.Pipeline) -> None:
        self.examples, self.description = found, examples.counted(found, steps)
        self._embeds = steps.steps[-1].kind == "embedding"
        for example in found:
            if self._embeds and not isinstance(example.source, tuple):
                raise InputError(
                    f"{example.name} has one text, and embeddings are scored on pairs.",
                    "Give the columns text, text_pair and score.",
                )
        truths = np.fromiter(map(_score_of, found), float)
        if not np.ptp(truths):
            raise InputError("All examples have the same score, so nothing correlates with it.")
        self._middle = float(truths.mean())

    def answers(
        self, steps: pipeline.Pipeline, calls: network.Network, examples: Iterable[Example]
    ) -> Iterator[data.Answer | errors.BadFile]:
        if not self._embeds:
            yield from super().answers(steps, calls, examples)
            return
        each = Predictor(steps, calls).many(text for one in examples for text in one.source)
        for first, second in zip(each, each, strict=True):
            if isinstance(first, errors.BadFile) or isinstance(second, errors.BadFile):
                yield first if isinstance(first, errors.BadFile) else second
                continue
            a, b = first["embedding"].astype(float), second["embedding"].astype(float)
            cosine = float(a @ b) / (float(np.linalg.norm(a) * np.linalg.norm(b)) or 1)
            is_cut = first.get("truncated") or second.get("truncated")
            if math.isfinite(cosine):
                yield {"score": cosine, "truncated": is_cut}
            else:
                yield errors.BadFile("Its embedding is not finite")

    def outcome(self, example: Example, answer: data.Answer | None) -> complex:
        return complex(_score_of(example), answer["score"] if answer else 0)

    def figures(self, outcomes: Sequence[complex], counts: Array) -> dict[str, float]:
        values, orders = _columns(outcomes)
        ranks = []
        for order in orders:
            tied = np.bincount(order, counts)
            ranks.append((tied.cumsum() - tied / 2)[order])
        return {"spearman": _correlation(ranks, counts), "pearson": _correlation(values, counts)}

    def in_words(self, outcome: complex) -> str:
        return f"{outcome.imag:.3f}"

    def truth_in_words(self, example: Example) -> str:
        return f"{_score_of(example):g}"

    def quality(self, outcome: complex) -> float:
        """Return the score, turned so that more is better: it should be high for alike texts."""
        return outcome.imag if outcome.real >= self._middle else -outcome.imag


def _score_of(example: Example) -> float:
    truth = example.truth
    try:
        score = float(truth.replace(",", ".") if isinstance(truth, str) else truth)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise InputError(
            f"{example.name} has the label {str(truth)[:40]!r}, and the model gives a score.",
            "Give a number as each label, in a column named score.",
        )
    return score


@remembering
def _columns(outcomes: Sequence[complex]) -> tuple[list[Array], list[Array]]:
    """Return the truths and the scores, and for each its place among the distinct ones."""
    both = np.array(outcomes, complex)
    values = [both.real, both.imag]
    return values, [np.unique(column, return_inverse=True)[1] for column in values]


def _correlation(columns: Sequence[Array], counts: Array) -> float:
    """Return 0 for scores that never vary, and NaN for such truths."""
    varies = [counts.any() and np.ptp(column[counts > 0]) > 0 for column in columns]
    if not all(varies):
        return 0.0 if varies[0] else math.nan
    a, b = (column - np.average(column, weights=counts) for column in columns)
    return float(counts @ (a * b) / np.sqrt((counts @ a**2) * (counts @ b**2)))

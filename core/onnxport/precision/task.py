"""Works out what a model's outputs are for, which decides what the gate measures."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport._support import context
from onnxport._support.array_store import LazyList
from onnxport.building.prepared import PreparedModel
from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.precision.split import Split
from onnxport.probing.probes import Probe
from onnxport.spec import Array, Measure

_NARROWEST_EMBEDDING = 32
_NAME_OF_SCORES = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    measure: Measure | None
    """That of the first output, if one is known."""
    embeddings: Sequence[int]
    """The outputs whose rows are compared with each other, as in a search."""
    is_answer: bool
    """Whether the measure of the first output is already that of the steps' answers."""


def task_of(model: PreparedModel, split: Split) -> Task:
    steps = model.steps.pipeline if model.steps else None
    after = [step.to_dict() for step in steps.steps[steps.call :]] if steps else []
    first = split.held_out[0].expected[0]
    is_described = bool(model.built.labels) or [step["kind"] for step in after] not in ([], ["run"])

    of_answers = _measure_of_answers(after, first)
    measure = model.measure or of_answers
    if not model.measure:
        if model.built.labels and not after and _has_classes(first):
            measure = "top1"
        if measure == "top1" and split.is_generated:
            measure = None  # The classes of noise say less than the scores do.

    embeddings = []
    for index, name in enumerate(model.output_names):
        if index == 0 and (measure == "cosine" or (after and after[-1]["kind"] == "embedding")):
            is_embedding = measure in (None, "cosine")
        elif is_described or (index == 0 and measure) or _NAME_OF_SCORES.search(name):
            is_embedding = False
        else:
            is_embedding = model.measure != "r2" and _may_be_embeddings(split.held_out, index)
            if is_embedding:
                context.notice(
                    f"The gate takes {name} for embeddings. If it holds class scores or other "
                    "values, --measure top1 or --measure r2 says so."
                )
        if is_embedding and measures.count_vectors(with_themselves(split.held_out, index)):
            embeddings.append(index)
    return Task(measure, embeddings, is_answer=measure is not None and measure == of_answers)


def with_themselves(probes: Sequence[Probe], index: int) -> Sequence[Pair]:
    """Pair one output of the model with itself, to ask whether a measure applies to it."""
    return LazyList(probes, lambda probe: Pair(*[probe.expected[index]] * 2))


def _measure_of_answers(after: list[dict[str, object]], first: Array) -> Measure | None:
    """Return the measure of the output that equals that of the answers, if the steps allow one."""
    kinds = [step["kind"] for step in after]
    if kinds in (["run", "embedding"], ["run", "unit_length", "embedding"]):
        return "cosine"
    picks_the_best = kinds in (["run", "classify"], ["run", "softmax", "classify"])
    if picks_the_best and after[-1].get("threshold") is None and _has_classes(first):
        return "top1"
    return None


def _has_classes(scores: Array) -> bool:
    return scores.size > 0 and bool(measures.top1(scores, scores))


def _may_be_embeddings(probes: Sequence[Probe], index: int) -> bool:
    """Tell whether each row is of unit length, or a long vector that is no softmax."""
    is_unit = is_softmax = True
    for rows in (probe.expected[index] for probe in probes):
        if rows.ndim < 2 or set(rows.shape[2:]) - {1} or rows.dtype.kind != "f":
            return False
        is_unit &= np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-3)
        is_softmax &= bool((rows >= 0).all()) and np.allclose(rows.sum(1), 1, atol=1e-3)
    return not is_softmax and rows.shape[1] >= (2 if is_unit else _NARROWEST_EMBEDDING)

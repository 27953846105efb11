"""Works out what a model's outputs are for, and from that the figures that a file must reach."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import numpy as np

from onnxport._support import context
from onnxport._support.arrays import LazyList, is_float, numpy_dtype
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.measures import Pair, agreement, count_vectors, mean_output, top1
from onnxport.errors import InputError
from onnxport.precision.gate_inputs import Split
from onnxport.precision.output_errors import Layouts, OutputLayout, Part
from onnxport.probing.prober import Probe
from onnxport.result import TensorInfo
from onnxport.spec import Array, Measure

REQUIRED: dict[Measure, float] = {
    "top1": 0.97,
    "cosine": 0.99,
    "dice": 0.97,
    "channel_dice": 0.97,
    "r2": 0.99,
}
_BESIDE_A_TASK_MEASURE = 0.97
"""For what a task's measure does not see. A file that meets that measure is about this good."""
SINGLE_CHANNEL_SLACK = 10
"""The worst of many channels may have this many times the error that is allowed on average."""
_CONSTANT_ANSWERS_TRIED = 6
_NEIGHBOURS = 0.97
FEWEST_EMBEDDINGS = 16
"""Among fewer, a bad file often keeps all neighbours by luck."""
_EMBEDDING_SLACK = 0.2
"""Embeddings keep their neighbours with about this share of the error that `r2` allows."""
_NARROWEST_EMBEDDING = 32
_NAME_OF_SCORES = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    """What the outputs are for, which decides what the gate measures."""

    measure: Measure | None
    """The measure of the first output, if one is known."""
    embeddings: Sequence[int]
    """The outputs whose rows are compared with each other, as in a search."""
    is_answer: bool
    """Whether the measure of the first output is already that of the steps' answers."""


def task_of(model: PreparedModel, split: Split, data_has_classes: bool = False) -> Task:
    steps = model.steps.pipeline if model.steps else None
    after = [step.to_dict() for step in steps.steps[steps.call :]] if steps else []
    first = split.held_out[0].expected[0]
    is_described = bool(model.built.labels) or [step["kind"] for step in after] not in ([], ["run"])

    of_answers = _measure_of_answers(after, first)
    measure = model.measure or of_answers
    if not model.measure:
        gives_classes = (model.built.labels and not after) if is_described else data_has_classes
        if gives_classes and _has_classes(first):
            measure = "top1"
        if measure == "top1" and split.is_generated:
            measure = None  # The classes of noise say less than the scores do.

    embeddings, answered = [], steps.inference.output if steps else 0
    for index, name in enumerate((model.stateful or model).output_names):
        if index == answered and (
            measure == "cosine" or (after and after[-1]["kind"] == "embedding")
        ):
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
        if is_embedding and count_vectors(_with_themselves(split.held_out, index)):
            embeddings.append(index)
    return Task(measure, embeddings, is_answer=measure is not None and measure == of_answers)


def _with_themselves(probes: Sequence[Probe], index: int) -> Sequence[Pair]:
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
    return scores.size > 0 and bool(top1(scores, scores))


def _may_be_embeddings(probes: Sequence[Probe], index: int) -> bool:
    """Tell whether each row is of unit length, or a long vector that is no softmax."""
    is_unit = is_softmax = True
    for rows in (probe.expected[index] for probe in probes):
        if rows.ndim < 2 or set(rows.shape[2:]) - {1} or rows.dtype.kind != "f":
            return False
        is_unit &= np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-3)
        is_softmax &= bool((rows >= 0).all()) and np.allclose(rows.sum(1), 1, atol=1e-3)
    return not is_softmax and rows.shape[1] >= (2 if is_unit else _NARROWEST_EMBEDDING)


class Basis(Enum):
    """What a requirement is measured on."""

    OUTPUT = "an output, on the held-out samples"
    ANSWERS = "what the steps make of the output, from whole raw files"
    NEIGHBOURS = "the neighbours of each embedding among the held-out samples"
    FEW_EMBEDDINGS = "embeddings that are too few to rank, or those of generated inputs"
    EXAMPLE = "all outputs, on the user's example"


@dataclass(frozen=True)
class Requirement:
    output: int
    name: str
    measure: Measure
    required: float
    part: Part | None = None
    """None for the output as a whole."""
    basis: Basis = Basis.OUTPUT

    def agreement_needed(self, value: float) -> float:
        """Return the highest `--min-agreement` under which this value would pass, if it applies."""
        if self.basis is Basis.FEW_EMBEDDINGS:
            return 1 - (1 - value) / _EMBEDDING_SLACK
        return 1 - (1 - value) / SINGLE_CHANNEL_SLACK if self.part is Part.CHANNELS else value


def requirements_for(
    outputs: Sequence[TensorInfo],
    layouts: Layouts,
    split: Split,
    task: Task,
    min_agreement: float | None,
) -> list[Requirement]:
    """Return a requirement for each output of `layouts`, and then those for their parts.

    The task's measure applies to the first output, and one that fits any task to the others.
    """
    requirements, of_parts, held_out, measure = [], [], split.held_out, task.measure
    for index in layouts:
        info = outputs[index]
        has_floats = is_float(numpy_dtype(info.dtype))
        general: Measure = "r2" if has_floats else "top1"
        own = (measure or general) if index == 0 else general
        asked = min_agreement if index == 0 or not measure else None
        requirements.append(Requirement(index, info.name, own, asked or REQUIRED[own]))
        if has_floats:
            of_parts += _for_parts(requirements[-1], layouts[index], asked)
        if index in task.embeddings:
            of_parts.append(_for_embeddings(requirements[-1], split))

    if 0 not in layouts:
        return requirements + of_parts
    first, answers = requirements[0], LazyList(held_out, lambda probe: probe.expected[0])
    if agreement(first.measure, _with_themselves(held_out, 0)) is None:
        raise InputError(
            f"The measure {first.measure} does not apply to {first.name}, which has the shape "
            f"{list(answers[0].shape)} on the samples.",
            "Choose another --measure, or the output with --outputs.",
        )
    if first.measure != "r2" and constant_answer_passes(first, answers):
        context.notice(
            f"By {first.measure}, one answer for all the samples would pass, so the "
            "gate asks for r2 as well. More varied samples would be better."
        )
        requirements.append(Requirement(0, first.name, "r2", min(first.required, REQUIRED["r2"])))
    return requirements + of_parts


def _for_embeddings(whole: Requirement, split: Split) -> Requirement:
    """Require the neighbours to stay, or the r2 at which they do where they cannot be counted."""
    count = count_vectors(_with_themselves(split.held_out, whole.output))
    if count >= FEWEST_EMBEDDINGS and not split.is_generated:
        return replace(whole, required=min(whole.required, _NEIGHBOURS), basis=Basis.NEIGHBOURS)
    figure = round(1 - _EMBEDDING_SLACK * (1 - min(whole.required, REQUIRED["r2"])), 12)
    context.caveat(
        f"The gate needs {FEWEST_EMBEDDINGS} different held-out samples to compare the neighbours "
        f"of {whole.name}, so it asks for r2 {figure:g} in their place. "
        "With --samples, more layers can usually be converted."
    )
    return replace(whole, measure="r2", required=figure, basis=Basis.FEW_EMBEDDINGS)


def _for_parts(whole: Requirement, layout: OutputLayout, asked: float | None) -> list[Requirement]:
    if whole.measure == "r2":
        single = round(max(1 - SINGLE_CHANNEL_SLACK * (1 - whole.required), 0), 12)
        figures = {
            Part.GROUPS: whole.required,
            Part.CHANNELS: single,
            Part.WHOLE_NUMBERS: asked or REQUIRED["top1"],
        }
    else:
        figure = min(whole.required, _BESIDE_A_TASK_MEASURE)
        figures = {Part.MINOR_GROUPS: figure, Part.WHOLE_NUMBERS: figure}
    return [
        replace(whole, measure="r2", required=figure, part=part)
        for part, figure in figures.items()
        if layout.has(part)
    ]


def constant_answer_passes(requirement: Requirement, outputs: Sequence[Array]) -> bool:
    """Tell whether a file could pass by always giving the mean, or one sample's answer."""

    def beside(constant: Array, output: Array) -> Pair:
        own = np.atleast_1d(output)
        return Pair(own, np.broadcast_to(constant, own.shape) if own.size else own)

    step = -(-len(outputs) // _CONSTANT_ANSWERS_TRIED)
    for constant in (mean_output(outputs), *outputs[::step]):
        # One sample's answer may not have the shape of the others.
        with suppress(ValueError):
            score = agreement(requirement.measure, LazyList(outputs, partial(beside, constant)))
            if (score or 0) >= requirement.required:
                return True
    return False

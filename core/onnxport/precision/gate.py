"""What an approximation must meet."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxport._support import context
from onnxport._support.array_store import LazyList
from onnxport._support.dtypes import is_float, numpy_dtype
from onnxport.comparing.measures import Pair, agreement, mean_output, unexplained_variance
from onnxport.errors import InputError
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.result import Score
from onnxport.runtimes.isolated import Answers
from onnxport.spec import Array, Measure

REQUIRED: dict[Measure, float] = {"top1": 0.97, "cosine": 0.99, "dice": 0.97, "r2": 0.99}
_CONSTANT_ANSWERS_TRIED = 6


@dataclass(frozen=True)
class Requirement:
    output: int
    name: str
    measure: Measure
    required: float


@dataclass(frozen=True)
class Gate:
    held_out: list[Probe]
    requirements: list[Requirement]
    generated: list[Probe]
    """The probes of the verification, which cover the other sizes."""
    fixed_shape_outputs: dict[int, str]
    """The names of the outputs whose shape does not depend on values, by position."""

    @property
    def probes(self) -> list[Probe]:
        """What a file must be run on, in the order in which the methods below take its answers."""
        return [*self.held_out, *self.generated]

    def scores(self, answers: Answers) -> list[Score]:
        scores = []
        for wanted in self.requirements:
            pairs = _comparable(self.held_out, answers[: len(self.held_out)], wanted.output)
            found = agreement(wanted.measure, pairs)
            # A sample that cannot be compared counts as wholly wrong.
            value = len(pairs) / len(self.held_out) * (1.0 if found is None else found)
            scores.append(Score(wanted.name, wanted.measure, value, wanted.required))
        return scores

    def problem_at_other_sizes(self, answers: Answers) -> str:
        """Generated values are far from the samples, so only a failure, a shape or a NaN counts."""
        for probe, answer in zip(self.generated, answers[len(self.held_out) :], strict=True):
            if answer is None:
                return f"ONNX Runtime fails on {probe.label}"
            for index, name in self.fixed_shape_outputs.items():
                if not _can_be_compared(probe.expected[index], answer[index]):
                    return f"{name} has NaN or another shape on {probe.label}"
        return ""


def build_gate(
    baseline: Baseline, held_out: list[Probe], measure: Measure | None, min_agreement: float | None
) -> Gate:
    """The task's measure applies to the first output, and one that fits any task to the others."""
    requirements = []
    for index, info in enumerate(baseline.outputs):
        general: Measure = "r2" if is_float(numpy_dtype(info.dtype)) else "top1"
        own = (measure or general) if index == 0 else general
        asked = min_agreement if index == 0 or not measure else None
        requirements.append(Requirement(index, info.name, own, asked or REQUIRED[own]))
    first, outputs = requirements[0], LazyList(held_out, lambda probe: probe.expected[0])
    if agreement(first.measure, LazyList(outputs, lambda output: Pair(output, output))) is None:
        raise InputError(
            f"The measure {first.measure} does not apply to {first.name}, which has the shape "
            f"{list(outputs[0].shape)} on the samples.",
            "Choose another --measure, or the output with --outputs.",
        )
    if first.measure != "r2" and constant_answer_passes(first, outputs):
        context.notice(
            f"By {first.measure}, one answer for all the samples would pass, so the "
            "gate asks for r2 as well. More varied samples would be better."
        )
        requirements.append(Requirement(0, first.name, "r2", min(first.required, REQUIRED["r2"])))

    assert baseline.comparison is not None
    scales, is_data_dependent = (
        baseline.comparison.scales,
        baseline.analysis.has_data_dependent_shape,
    )
    fixed_shapes = {
        index: info.name
        for index, info in enumerate(baseline.outputs)
        if not (scales[index].variable_length or is_data_dependent[index])
    }
    generated = [probe for probe in baseline.probes if not probe.sample and probe.is_usual]
    return Gate(held_out, requirements, generated, fixed_shapes)


def constant_answer_passes(requirement: Requirement, outputs: Sequence[Array]) -> bool:
    """Whether a file that ignored its input could pass, with the mean or one sample's answer."""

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


def loss(probes: Sequence[Probe], answers: Answers) -> float:
    """A smooth figure to rank by, where a task's measure would move in steps."""
    outputs = [_comparable(probes, answers, index) for index in range(len(probes[0].expected))]
    return sum(unexplained_variance(p) if len(p) == len(probes) else np.inf for p in outputs)


def _comparable(probes: Sequence[Probe], answers: Answers, index: int) -> Sequence[Pair]:
    """One output of the model and of the file, on each probe where the two can be compared."""
    usable = [
        (probe.expected, answer)
        for probe, answer in zip(probes, answers, strict=True)
        if answer is not None and _can_be_compared(probe.expected[index], answer[index])
    ]
    return LazyList(usable, lambda both: Pair(both[0][index], both[1][index]))


def _can_be_compared(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    return not (is_float(expected.dtype) and (np.isfinite(expected) > np.isfinite(actual)).any())

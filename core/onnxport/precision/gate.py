"""What an approximation must meet."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnxport._support import context
from onnxport._support.dtypes import is_float
from onnxport.comparing.measures import Pair, agreement, typical, unexplained
from onnxport.errors import InputError
from onnxport.probing.baseline import Evidence
from onnxport.probing.probes import Probe
from onnxport.result import Score
from onnxport.spec import Array, Measure

REQUIRED: dict[Measure, float] = {"top1": 0.97, "cosine": 0.99, "dice": 0.97, "r2": 0.99}
_CONSTANT_ANSWERS = 6
Answers = Sequence[Sequence[Array] | None]
"""The file's outputs on each probe, or None where it failed."""


@dataclass(frozen=True)
class Demand:
    output: int
    name: str
    measure: Measure
    required: float


@dataclass(frozen=True)
class Gate:
    probes: list[Probe]
    demands: list[Demand]

    @classmethod
    def of(cls, evidence: Evidence, probes: list[Probe]) -> Gate:
        """The task's measure for the first output, and one that fits any task for the others."""
        subject, demands = evidence.subject, []
        for index, info in enumerate(evidence.outputs):
            usual: Measure = "r2" if is_float(probes[0].expected[index].dtype) else "top1"
            measure = subject.measure or usual if index == 0 else usual
            asked = subject.options.min_agreement if index == 0 or not subject.measure else None
            demands.append(Demand(index, info.name, measure, asked or REQUIRED[measure]))
        first = demands[0]
        outputs = [probe.expected[0] for probe in probes]
        if agreement(first.measure, [Pair(output, output) for output in outputs]) is None:
            raise InputError(
                f"The measure {first.measure} does not apply to {first.name}, which has the shape "
                f"{list(outputs[0].shape)} on the samples.",
                "Choose another --measure, or the output with --outputs.",
            )
        if first.measure != "r2" and _any_answer_passes(first, outputs):
            context.notice(
                f"By {first.measure}, one answer for all the samples would pass, so the "
                "gate asks for r2 as well. More varied samples would be better."
            )
            demands.append(Demand(0, first.name, "r2", min(first.required, REQUIRED["r2"])))
        return cls(probes, demands)

    def scores(self, answers: Answers) -> list[Score]:
        scores = []
        for demand in self.demands:
            pairs, share = _pairs(self.probes, answers, demand.output)
            found = agreement(demand.measure, pairs)
            value = share * (1.0 if found is None else found)
            scores.append(Score(demand.name, demand.measure, value, demand.required))
        return scores


def _any_answer_passes(demand: Demand, outputs: list[Array]) -> bool:
    """Whether a file that ignored its input could pass: with the mean, or one sample's answer."""
    outputs = [np.atleast_1d(output) for output in outputs if output.size]
    for answer in (typical(outputs), *outputs[:: -(-len(outputs) // _CONSTANT_ANSWERS)]):
        with suppress(ValueError):  # it has not the shape of the others
            pairs = [Pair(own, np.broadcast_to(answer, own.shape)) for own in outputs]
            if (agreement(demand.measure, pairs) or 0) >= demand.required:
                return True
    return False


def _pairs(probes: Sequence[Probe], answers: Answers, output: int) -> tuple[list[Pair], float]:
    """Those that can be compared, and their share. The rest count as wholly wrong."""
    pairs = [
        Pair(probe.expected[output], answer[output])
        for probe, answer in zip(probes, answers, strict=True)
        if answer is not None and answer[output].shape == probe.expected[output].shape
        if not _has_new_nan(probe.expected[output], answer[output])
    ]
    return pairs, len(pairs) / len(probes)


def _has_new_nan(expected: Array, actual: Array) -> bool:
    return is_float(expected.dtype) and bool((np.isfinite(expected) > np.isfinite(actual)).any())


def loss(probes: Sequence[Probe], answers: Answers) -> float:
    """A smooth figure to rank by, where a task's measure would move in steps."""
    parts = [_pairs(probes, answers, output) for output in range(len(probes[0].expected))]
    return sum(unexplained(pairs) if share == 1 else np.inf for pairs, share in parts)


def problem_at_other_sizes(evidence: Evidence, probes: Sequence[Probe], answers: Answers) -> str:
    """Generated values are far from the samples, so only a failure, a shape or a NaN counts."""
    assert evidence.comparison is not None
    for probe, answer in zip(probes, answers, strict=True):
        if answer is None:
            return f"ONNX Runtime fails on {probe.label}"
        for index, scale in enumerate(evidence.comparison.scales):
            is_ragged = scale.variable_length or evidence.findings.run.outputs[index].ragged
            if not is_ragged and not _pairs([probe], [answer], index)[1]:
                return f"{evidence.outputs[index].name} has NaN or another shape on {probe.label}"
    return ""

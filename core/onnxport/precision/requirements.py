"""The figures that an approximation must reach on the held-out samples."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxport._support import context
from onnxport._support.array_store import LazyList
from onnxport._support.dtypes import is_float, numpy_dtype
from onnxport.comparing.measures import Pair, agreement, mean_output
from onnxport.errors import InputError
from onnxport.precision.channels import OutputLayout, Part
from onnxport.probing.probes import Probe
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


@dataclass(frozen=True)
class Requirement:
    output: int
    name: str
    measure: Measure
    required: float
    part: Part | None = None
    """None for the output as a whole."""
    is_on_answers: bool = False
    """It is measured on what the steps make of the output, from whole raw files."""

    def agreement_needed(self, value: float) -> float:
        """The highest `--min-agreement` under which this value would pass, if it applies."""
        return 1 - (1 - value) / SINGLE_CHANNEL_SLACK if self.part is Part.CHANNELS else value


def requirements_for(
    outputs: Sequence[TensorInfo],
    layouts: Sequence[OutputLayout],
    held_out: Sequence[Probe],
    measure: Measure | None,
    min_agreement: float | None,
) -> list[Requirement]:
    """The task's measure applies to the first output, and one that fits any task to the others."""
    requirements, of_parts = [], []
    for index, info in enumerate(outputs):
        has_floats = is_float(numpy_dtype(info.dtype))
        general: Measure = "r2" if has_floats else "top1"
        own = (measure or general) if index == 0 else general
        asked = min_agreement if index == 0 or not measure else None
        requirements.append(Requirement(index, info.name, own, asked or REQUIRED[own]))
        if has_floats:
            of_parts += _for_parts(requirements[-1], layouts[index], asked)

    first, answers = requirements[0], LazyList(held_out, lambda probe: probe.expected[0])
    if agreement(first.measure, LazyList(answers, lambda output: Pair(output, output))) is None:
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

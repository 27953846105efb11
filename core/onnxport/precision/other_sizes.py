"""Judges a file at the sizes that the samples do not have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.precision.channels import OutputLayout, Part, PartError
from onnxport.precision.comparable import can_be_compared, comparable
from onnxport.precision.requirements import Requirement
from onnxport.precision.size_probes import SizeProbes
from onnxport.probing.probes import Probe
from onnxport.runtimes.answers import Answers

_SLACK = 4
"""One input at another size may have this many times the error of the worst held-out sample."""
_MAX_ERROR = 0.5
"""However bad that sample was, an error above this means that the output is lost."""
_FLIPS = 2
"""So many whole numbers may differ on any input, since a near tie can fall either way."""


@dataclass(frozen=True)
class Problem:
    text: str
    probe: Probe


@dataclass(frozen=True)
class SizeCheck:
    sized: SizeProbes
    layouts: Sequence[OutputLayout]
    outputs: list[Requirement]
    """The main requirement of each output whose shape does not depend on values."""

    @property
    def probes(self) -> list[Probe]:
        return [*self.sized.noise, *self.sized.all, *self.sized.batches]

    def problem(
        self, answers: Answers, held_out: Sequence[Probe], held_out_answers: Answers
    ) -> Problem | None:
        answer_to = dict(zip(self.probes, answers, strict=True))
        for probe, answer in answer_to.items():
            if answer is None:
                return Problem(f"the runtime fails on {probe.label}", probe)
            for wanted in self.outputs:
                if not can_be_compared(probe.expected[wanted.output], answer[wanted.output]):
                    text = f"{wanted.name} has NaN or another shape on {probe.label}"
                    return Problem(text, probe)
        for wanted in self.outputs if self.sized.by_size else ():
            layout = self.layouts[wanted.output]
            _, pairs = comparable(held_out, held_out_answers, wanted.output)
            limits = _limits(layout, pairs, wanted.required)
            for probes in self.sized.by_size:
                _, pairs = comparable(probes, [answer_to[p] for p in probes], wanted.output)
                # A fault of the size shows on every input of that size, and an unlucky input does
                # not.
                faults = [_fault(layout, pair, limits, len(probes)) for pair in pairs]
                if all(faults):
                    sizes = probes[0].label or "the example's size"
                    return Problem(f"at {sizes}, {wanted.name} {faults[0]}", probes[0])
        return self._problem_in_batches([answer_to[probe] for probe in self.sized.batches])

    def _problem_in_batches(self, answers: Answers) -> Problem | None:
        for wanted in self.outputs if answers else ():
            probes, pairs = comparable(self.sized.batches, answers, wanted.output)
            found = measures.agreement(wanted.measure, pairs)
            if found is not None and found < wanted.required:
                worst = probes[int(np.argmin(measures.agreement_of_each(wanted.measure, pairs)))]
                score = f"{wanted.measure} {max(found, 0):.4f}, under {wanted.required:g}"
                return Problem(f"on the samples at {worst.label}, {wanted.name} has {score}", worst)
        return None


@dataclass(frozen=True)
class _Limits:
    error: float
    unequal: float


def _limits(layout: OutputLayout, held_out: Sequence[Pair], required: float) -> _Limits:
    each = (layout.errors([pair]).at_any_size().error for pair in held_out)
    error = min(_SLACK * max(each, default=0.0), _MAX_ERROR)
    unequal = _SLACK * layout.errors(held_out).worst(Part.WHOLE_NUMBERS).error
    return _Limits(max(error, 1 - required), max(unequal, 1 - required, 0.03))


def _fault(layout: OutputLayout, pair: Pair, limits: _Limits, inputs: int) -> str:
    """`inputs` is the number of inputs of this size, which must all show the fault."""
    errors = layout.errors([pair])
    if (worst := errors.at_any_size()).error > limits.error:
        return f"has r2 {max(1 - worst.error, 0):.4f}{_in(worst)}, under {1 - limits.error:.4f}"
    worst = errors.worst(Part.WHOLE_NUMBERS)
    # An output may hold a single index. If that is wrong on every input, it is no near tie.
    changed = errors.unequal_whole_numbers() * (inputs if worst.error == 1 else 1)
    if worst.error > limits.unequal and changed > _FLIPS:
        return f"has {worst.error:.0%} of its whole numbers changed{_in(worst)}"
    return ""


def _in(part: PartError) -> str:
    return f" in {part.where}" if part.where else ""

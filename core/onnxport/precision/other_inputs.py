"""Judges a file on the inputs besides the samples: at other sizes, and on the user's example."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.precision.gate_inputs import EXAMPLE, Example, SizeProbes
from onnxport.precision.output_errors import (
    Layouts,
    OutputLayout,
    Part,
    PartError,
    can_be_compared,
    comparable,
)
from onnxport.precision.requirements import FEWEST_EMBEDDINGS, REQUIRED, Basis, Requirement
from onnxport.probing.prober import Probe
from onnxport.result import Score
from onnxport.runtimes.protocol import OutputsByInput

SLACK = 4
"""One input at another size may have this many times the error of the worst held-out sample."""
MAX_ERROR = 0.5
"""However bad that sample was, an error above this means that the output is lost."""
_FLIPS = 2
"""So many whole numbers may differ on any input, since a near tie can fall either way."""
_LOWEST_R2 = 0.9
"""One input can keep its class by luck, so its values must be near as well."""


@dataclass(frozen=True)
class Problem:
    text: str
    probe: Probe


@dataclass(frozen=True)
class SizeCheck:
    """Holds a file at other sizes to about the error that it has on the held-out samples."""

    sized: SizeProbes
    layouts: Layouts
    outputs: list[Requirement]
    """The main requirement of each output whose shape does not depend on values."""
    in_batches: list[Requirement]
    """The same as the samples are held to them, which is less where a metric decides."""

    @property
    def probes(self) -> list[Probe]:
        return [*self.sized.noise, *self.sized.all, *self.sized.batches]

    def problem(
        self, answers: OutputsByInput, held_out: Sequence[Probe], held_out_answers: OutputsByInput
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

    def _problem_in_batches(self, answers: OutputsByInput) -> Problem | None:
        for wanted in self.in_batches if answers else ():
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
    error = min(SLACK * max(each, default=0.0), MAX_ERROR)
    unequal = SLACK * layout.errors(held_out).worst(Part.WHOLE_NUMBERS).error
    return _Limits(max(error, 1 - required), max(unequal, 1 - required, 0.03))


def _fault(layout: OutputLayout, pair: Pair, limits: _Limits, inputs: int) -> str:
    """Describe what is wrong with one of so many `inputs` of a size. Return "" if nothing is."""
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


def score_example(
    example: Example,
    wanted: Sequence[Requirement],
    layouts: Layouts,
    answers: OutputsByInput,
) -> Score:
    """Return the example's weakest score under the requirements on the held-out samples."""
    scores: list[Score] = []
    for each in wanted:
        _, pairs = comparable(example.probes, answers, each.output)
        if len(pairs) < len(example.probes):
            return Score(each.name, each.measure, 0.0, each.required, EXAMPLE)
        scores += _example_scores(each, layouts[each.output], pairs, example.is_varied)
    return min(scores, key=lambda score: score.margin)


def _example_scores(
    wanted: Requirement, layout: OutputLayout, pairs: Sequence[Pair], is_varied: bool
) -> Iterator[Score]:
    def score(measure: str, value: float, required: float, where: str = "") -> Score:
        part = f"{EXAMPLE}, {where}" if where else EXAMPLE
        return Score(wanted.name, measure, max(value, 0.0), required, part)

    if wanted.basis is Basis.NEIGHBOURS:
        if is_varied and measures.count_vectors(pairs) >= FEWEST_EMBEDDINGS:
            yield score("neighbours", measures.kept_neighbours(pairs), wanted.required)
        return
    errors = layout.errors(pairs)
    if wanted.part is Part.WHOLE_NUMBERS:
        changed = errors.worst(wanted.part)
        yield score("equal", 1 - changed.error, wanted.required, changed.where)
    if wanted.part or wanted.basis is not Basis.OUTPUT:
        return

    found = None if wanted.measure == "r2" else measures.agreement(wanted.measure, pairs)
    if found is not None and pairs[0].expected.dtype.kind in "iub":
        yield score(wanted.measure, found, wanted.required)
        return
    # A few rows have no variance to speak of, so that of the held-out samples is their scale.
    worst = errors.at_any_size()
    r2, where = 1 - worst.error, worst.where
    if is_varied or not errors.sums:
        r2, where = min((r2, where), (1 - measures.unexplained_variance(pairs), ""))
    if found is None:
        yield score("r2", r2, wanted.required, where)
    elif found < wanted.required and r2 >= (close := max(REQUIRED["r2"], wanted.required)):
        # The values are right, so the answer that changed was a near tie.
        yield score("r2", r2, close, where)
    else:
        yield score(wanted.measure, found, wanted.required)
        yield score("r2", r2, min(_LOWEST_R2, wanted.required), where)

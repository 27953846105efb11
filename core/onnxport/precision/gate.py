"""What an approximation must meet, and how a file's answers score against it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxport._support import context
from onnxport._support.array_store import LazyList
from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.errors import listing
from onnxport.precision.answer_gate import AnswerGate, on_answers
from onnxport.precision.channels import OutputErrors, OutputLayout, Part
from onnxport.precision.comparable import comparable
from onnxport.precision.other_sizes import Problem, SizeCheck
from onnxport.precision.requirements import SINGLE_CHANNEL_SLACK, Requirement, requirements_for
from onnxport.precision.size_probes import SizeProbes
from onnxport.probing.baseline import Baseline
from onnxport.probing.probes import Probe
from onnxport.result import Score, TensorInfo
from onnxport.runtimes.answers import Answers
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Measure

_NARROWEST_EMBEDDING = 32


@dataclass(frozen=True)
class Gate:
    held_out: list[Probe]
    requirements: list[Requirement]
    layouts: list[OutputLayout]
    other_sizes: SizeCheck
    answer_gate: AnswerGate | None = None

    @property
    def probes(self) -> list[Probe]:
        """What a file must be run on, in the order in which the methods below take its answers."""
        return [*self.held_out, *self.other_sizes.probes]

    def scores(self, answers: Answers, runtime: Runtime, path: Path) -> list[Score]:
        """One for each requirement, in their order. `answers` are from that file and runtime."""
        scores: dict[Requirement, Score] = {}
        for index, layout in enumerate(self.layouts):
            probes, pairs = comparable(self.held_out, answers[: len(self.held_out)], index)
            errors = layout.errors(pairs)
            for wanted in (wanted for wanted in self.requirements if wanted.output == index):
                if wanted.is_on_answers and self.answer_gate:
                    scores[wanted] = self.answer_gate.score(wanted, runtime, path)
                    continue
                if wanted.part:
                    score = _score_of_part(wanted, wanted.part, errors)
                else:
                    score = self._score_of_output(wanted, probes, pairs)
                # A sample that cannot be compared counts as wholly wrong.
                scores[wanted] = replace(score, value=score.value * len(pairs) / len(self.held_out))
        return [scores[wanted] for wanted in self.requirements]

    def problem_at_other_sizes(self, answers: Answers) -> Problem | None:
        count = len(self.held_out)
        return self.other_sizes.problem(answers[count:], self.held_out, answers[:count])

    def _score_of_output(
        self, wanted: Requirement, probes: list[Probe], pairs: Sequence[Pair]
    ) -> Score:
        found = measures.agreement(wanted.measure, pairs)
        each = dict.fromkeys(self.held_out, 0.0)
        each.update(zip(probes, measures.agreement_of_each(wanted.measure, pairs), strict=True))
        worst = min(each, key=each.__getitem__)
        is_main = wanted in self.requirements[: len(self.layouts)]
        has_neighbours = is_main and _may_be_embeddings(wanted.measure, pairs)
        return Score(
            wanted.name,
            wanted.measure,
            1.0 if found is None else found,
            wanted.required,
            worst=each[worst],
            worst_sample=worst.sample.label if worst.sample else "",
            same_neighbour=measures.same_nearest_neighbour(pairs) if has_neighbours else None,
        )


def _score_of_part(wanted: Requirement, part: Part, errors: OutputErrors) -> Score:
    worst = errors.worst(part)
    measure = "equal" if part is Part.WHOLE_NUMBERS else wanted.measure
    return Score(wanted.name, measure, max(1 - worst.error, 0.0), wanted.required, worst.where)


def _may_be_embeddings(measure: Measure, pairs: Sequence[Pair]) -> bool:
    """Without a task's measure to say so, any long vector for each sample may be one."""
    if measure != "r2" or not pairs:
        return measure == "cosine"
    shape = pairs[0].expected.shape
    return len(shape) == 2 and shape[1] >= _NARROWEST_EMBEDDING


def layouts_of(probes: Sequence[Probe], outputs: Sequence[TensorInfo]) -> list[OutputLayout]:
    def layout(index: int) -> OutputLayout:
        answers = LazyList(probes, lambda probe: probe.expected[index])
        return OutputLayout.of(answers, outputs[index])

    return [layout(index) for index in range(len(outputs))]


def build_gate(
    baseline: Baseline,
    held_out: list[Probe],
    sized: SizeProbes,
    measure: Measure | None,
    answer_gate: AnswerGate | None,
    min_agreement: float | None,
) -> Gate:
    layouts = layouts_of(held_out, baseline.outputs)
    requirements = requirements_for(baseline.outputs, layouts, held_out, measure, min_agreement)

    assert baseline.comparison is not None
    scales = baseline.comparison.scales
    is_data_dependent = baseline.analysis.has_data_dependent_shape
    main = requirements[: len(layouts)]
    fixed = [
        wanted
        for wanted in main
        if not (scales[wanted.output].variable_length or is_data_dependent[wanted.output])
    ]
    if sized.by_size and (others := [wanted.name for wanted in main if wanted not in fixed]):
        context.caveat(
            f"The shape of {listing(others)} depends on the input's values, so the gate compared "
            "it only at the sizes of the samples."
        )
    other_sizes = SizeCheck(sized, layouts, fixed)
    if answer_gate:
        requirements = on_answers(requirements, min_agreement)
    return Gate(held_out, requirements, layouts, other_sizes, answer_gate)


def loss(probes: Sequence[Probe], answers: Answers, layouts: Sequence[OutputLayout]) -> float:
    """A smooth figure to rank by, where a task's measure would move in steps."""
    total = 0.0
    for index, layout in enumerate(layouts):
        _, pairs = comparable(probes, answers, index)
        if len(pairs) < len(probes):
            return np.inf
        errors = layout.errors(pairs)
        total += measures.unexplained_variance(pairs)
        total += errors.worst(Part.GROUPS).error + errors.worst(Part.WHOLE_NUMBERS).error
        total += errors.worst(Part.CHANNELS).error / SINGLE_CHANNEL_SLACK
    return total


def loss_at_a_size(probe: Probe, answers: Answers, layouts: Sequence[OutputLayout]) -> float:
    """The same for a single probe that is unlike the samples in size."""
    total = 0.0
    for index, layout in enumerate(layouts):
        _, pairs = comparable([probe], answers, index)
        errors = layout.errors(pairs)
        found = errors.at_any_size().error + errors.worst(Part.WHOLE_NUMBERS).error
        total += found if pairs else 1.0
    return total

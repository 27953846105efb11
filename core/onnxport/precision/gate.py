"""What an approximation must meet, and how a file's answers score against it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxport._support import context
from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.errors import listing
from onnxport.evaluating import intervals
from onnxport.precision.answer_gate import AnswerGate, on_answers
from onnxport.precision.detection_gate import DetectionGate, Detector
from onnxport.precision.gate_inputs import EXAMPLE, Example, GateInputs
from onnxport.precision.metric_gate import MetricGate
from onnxport.precision.other_inputs import Problem, SizeCheck, score_example
from onnxport.precision.output_errors import (
    Layouts,
    OutputErrors,
    Part,
    comparable,
    layouts_of,
)
from onnxport.precision.requirements import (
    SINGLE_CHANNEL_SLACK,
    Basis,
    Requirement,
    Task,
    requirements_for,
)
from onnxport.probing.prober import Probe
from onnxport.result import Score, TensorInfo
from onnxport.runtimes.protocol import OutputsByInput, Runtime

_BESIDE_A_METRIC = 0.8
"""The agreement that is still asked for, since few labelled examples may hide a broken file."""


@dataclass(frozen=True)
class Gate:
    held_out: list[Probe]
    requirements: list[Requirement]
    layouts: Layouts
    other_sizes: SizeCheck
    example: Example
    on_outputs: list[Requirement]
    """The requirements before answers took the place of any. The example is held to these."""
    answer_gate: AnswerGate | None = None
    detection_gate: DetectionGate | None = None
    """Judges the outputs that boxes are read from. Those have no layout and no requirement."""
    metric_gate: MetricGate | None = None

    @property
    def required(self) -> float:
        """The figure that `--min-agreement` replaces."""
        return (
            self.detection_gate.required() if self.detection_gate else self.requirements[0].required
        )

    @property
    def probes(self) -> list[Probe]:
        """The probes that a file must be run on, in the order of the `answers` below."""
        return [*self.held_out, *self.other_sizes.probes, *self.example.probes]

    def judge(
        self, answers: OutputsByInput, runtime: Runtime, path: Path
    ) -> tuple[list[Score], Problem | None]:
        """Return the scores, and any further fault. `answers` are from that file and runtime.

        The metric and the scores of the detections come first, and then one for each requirement.
        """
        first, problem = list[Score](), self._problem_at_other_sizes(answers)
        if self.detection_gate:
            first, other = self.detection_gate.judge(dict(zip(self.probes, answers, strict=True)))
            problem = problem or other
        scores = first + self._scores(answers, runtime, path)
        metric = [self.metric_gate.score(runtime, path)] if self.metric_gate else []
        return metric + scores, problem

    def agreement_needed(self, scores: Sequence[Score]) -> float:
        """Return the highest `--min-agreement` that would let these scores pass, or 0 if none."""
        first = len(scores) - len(self.requirements)
        figures = [s.value if s.float32 is None else 0.0 for s in scores[:first] if s.margin < 0]
        own = zip(self.requirements, scores[first:], strict=False)
        figures += [wanted.agreement_needed(s.value) for wanted, s in own if s.margin < 0]
        return min(figures, default=1.0)

    def _scores(self, answers: OutputsByInput, runtime: Runtime, path: Path) -> list[Score]:
        scores: dict[Requirement, Score] = {}
        embeddings: list[Pair] = []
        for wanted in self.requirements:
            if wanted.basis is Basis.ANSWERS and self.answer_gate:
                scores[wanted], embeddings = self.answer_gate.score(wanted, runtime, path)
            elif wanted.basis is Basis.EXAMPLE:
                own = answers[-len(self.example.probes) :]
                scores[wanted] = score_example(self.example, self.on_outputs, self.layouts, own)
        for index, layout in self.layouts.items():
            probes, pairs = comparable(self.held_out, answers[: len(self.held_out)], index)
            errors = layout.errors(pairs)
            for wanted in (w for w in self.requirements if w.output == index and w not in scores):
                if wanted.basis is Basis.NEIGHBOURS:
                    # The steps may average several views into the embedding that is searched.
                    kept = measures.kept_neighbours((embeddings if index == 0 else []) or pairs)
                    score = Score(wanted.name, "neighbours", kept, wanted.required)
                elif wanted.part:
                    score = _score_of_part(wanted, wanted.part, errors)
                else:
                    score = self._score_of_output(wanted, probes, pairs)
                # A sample that cannot be compared counts as wholly wrong.
                scores[wanted] = replace(score, value=score.value * len(pairs) / len(self.held_out))
        return [scores[wanted] for wanted in self.requirements]

    def _problem_at_other_sizes(self, answers: OutputsByInput) -> Problem | None:
        count = len(self.held_out)
        sized = answers[count : count + len(self.other_sizes.probes)]
        return self.other_sizes.problem(sized, self.held_out, answers[:count])

    def missed_example(self, scores: Sequence[Score]) -> Probe | None:
        """Return the example if these scores miss the gate on it."""
        is_missed = self.example.probes and self.requirements and scores and scores[-1].margin < 0
        return self.example.probes[0] if is_missed else None

    def _score_of_output(
        self, wanted: Requirement, probes: list[Probe], pairs: Sequence[Pair]
    ) -> Score:
        found = measures.agreement(wanted.measure, pairs)
        each = dict.fromkeys(self.held_out, 0.0)
        each.update(zip(probes, measures.agreement_of_each(wanted.measure, pairs), strict=True))
        worst = min(each, key=each.__getitem__)
        is_main = wanted in self.requirements[: len(self.layouts)]
        has_neighbours = is_main and any(
            other.output == wanted.output
            and other.basis in (Basis.NEIGHBOURS, Basis.FEW_EMBEDDINGS)
            for other in self.requirements
        )
        has_one_class_each = all(p.expected.size == max(p.expected.shape, default=1) for p in pairs)
        interval = None
        if wanted.measure == "top1" and has_one_class_each and found is not None:
            share = intervals.of_share(np.array(list(each.values())) == 1)
            interval = [share.low, share.high]
        return Score(
            wanted.name,
            wanted.measure,
            1.0 if found is None else found,
            wanted.required,
            worst=each[worst],
            worst_sample=worst.sample.label if worst.sample else "",
            same_neighbour=measures.same_nearest_neighbour(pairs) if has_neighbours else None,
            interval=interval,
        )


def _score_of_part(wanted: Requirement, part: Part, errors: OutputErrors) -> Score:
    worst = errors.worst(part)
    measure = "equal" if part is Part.WHOLE_NUMBERS else wanted.measure
    return Score(wanted.name, measure, max(1 - worst.error, 0.0), wanted.required, worst.where)


def build_gate(
    inputs: GateInputs,
    outputs: Sequence[TensorInfo],
    has_varying_shape: Sequence[bool],
    task: Task,
    answer_gate: AnswerGate | None,
    detector: Detector | None,
    min_agreement: float | None,
    metric_gate: MetricGate | None = None,
) -> Gate:
    """Build the gate. `has_varying_shape` tells whether each output's shape depends on values."""
    split, sized, example = inputs.split, inputs.sized, inputs.example
    layouts = layouts_of(split.held_out, outputs, detector.outputs if detector else ())
    on_outputs = requirements_for(outputs, layouts, split, task, min_agreement)
    main = on_outputs[: len(layouts)]
    fixed = [wanted for wanted in main if not has_varying_shape[wanted.output]]
    if sized.by_size and (others := [wanted.name for wanted in main if wanted not in fixed]):
        context.caveat(
            f"The shape of {listing(others)} depends on the input's values, so the gate compared "
            "it only at the sizes of the samples."
        )
    of_detections = min_agreement
    if metric_gate and metric_gate.is_telling and not min_agreement:
        min_agreement = _BESIDE_A_METRIC
        # What the metric does not see keeps its figures: masks, keypoints and other outputs.
        of_detections = min_agreement if detector and detector.kinds == ["boxes"] else None
        seen = metric_gate.steps.inference.output if metric_gate.steps else 0
        with context.recording(context.RunContext()):
            lenient = requirements_for(outputs, layouts, split, task, min_agreement)
        on_outputs = [
            *(new if new.output == seen else old for old, new in zip(main, lenient, strict=False)),
            *(old for old in on_outputs[len(main) :] if old.output != seen),
            *(new for new in lenient[len(main) :] if new.output == seen),
        ]
        main = on_outputs[: len(main)]
    in_batches = [wanted for wanted in main if not has_varying_shape[wanted.output]]
    detections = DetectionGate(detector, inputs, of_detections) if detector else None
    requirements = on_answers(on_outputs, min_agreement) if answer_gate else [*on_outputs]
    if example.probes and main:
        requirements.append(replace(main[0], name=EXAMPLE, basis=Basis.EXAMPLE))
    return Gate(
        split.held_out,
        requirements,
        layouts,
        SizeCheck(sized, layouts, fixed, in_batches),
        example,
        on_outputs,
        answer_gate,
        detections,
        metric_gate,
    )


def loss(probes: Sequence[Probe], answers: OutputsByInput, layouts: Layouts) -> float:
    """Return a smooth figure to rank by, where a task's measure would move in steps."""
    total = 0.0
    for index, layout in layouts.items():
        _, pairs = comparable(probes, answers, index)
        if len(pairs) < len(probes):
            return np.inf
        errors = layout.errors(pairs)
        total += measures.unexplained_variance(pairs)
        total += errors.worst(Part.GROUPS).error + errors.worst(Part.WHOLE_NUMBERS).error
        total += errors.worst(Part.CHANNELS).error / SINGLE_CHANNEL_SLACK
    return total


def loss_on_one(probe: Probe, answers: OutputsByInput, layouts: Layouts) -> float:
    """Return the loss on a single probe that is unlike the samples, as in its size."""
    total = 0.0
    for index, layout in layouts.items():
        _, pairs = comparable([probe], answers, index)
        errors = layout.errors(pairs)
        found = errors.at_any_size().error + errors.worst(Part.WHOLE_NUMBERS).error
        total += found if pairs else 1.0
    return total

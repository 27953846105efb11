"""Scores an approximation of a detector by what it detects, with float32's detections as the truth.

A detector's outputs cannot be compared value by value. Its rows may come in another order, nearly
all its candidates are background, and its pixels outweigh its probabilities. So the steps after the
network are applied to the outputs of both, in the pixels of the network's input.

mAP tells whether the same things are found in the same places, and ranked alike. It is blind to
scores that all shrink or grow, which a threshold is not. So the number of boxes above the
threshold, and the level of each class's scores, are gated too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._runner import data, errors, pipeline
from onnxport._runner.steps.detection import Boxes
from onnxport._support import context
from onnxport.comparing.average_precision import mean_average_precision
from onnxport.comparing.detections import Findings, disagreement
from onnxport.errors import InputError
from onnxport.precision.gate_inputs import EXAMPLE, GateInputs, Split, count_samples
from onnxport.precision.other_inputs import MAX_ERROR, SLACK, Problem
from onnxport.probing.prober import Probe
from onnxport.result import Score
from onnxport.runtimes.protocol import OutputsByInput
from onnxport.spec import Array

MAP = "mAP50-95"
_REQUIRED = {"boxes": 0.95, "masks": 0.95, "keypoints": 0.9}
_REQUIRED_OF_SCORES = 0.9
_SURE_BOXES = 10
"""Each class is taken to have so many more boxes that agree, so that one box cannot fail a file."""
_OF_THE_THRESHOLD = 0.2
"""The file's boxes count from this share of it, so that one just under it is only ranked lower."""
_MOST_BOXES = 1000
_ENOUGH_BOXES = 100
_ALWAYS_ALLOWED = 0.1
"""The disagreement on one input. NMS may pick the neighbour of a box in any file."""
_AS_A_LOSS = 5
"""The square of a disagreement, times this, weighs about as much as 1 - r2 of another output."""
_MOST_CHANNELS = 4
_FIX = "Give --samples with a few hundred images that show what the model detects."
_NOTHING = Findings.of([])

Images = list[tuple[Findings, Findings]]
"""For each image, what the model finds and what the file does."""


@dataclass(frozen=True)
class Detector:
    """Turns a network's outputs into detections."""

    steps: pipeline.Pipeline
    step: Boxes
    """The last step, as the file has it. In `steps` it has a lower threshold."""
    further_lists: frozenset[int] = frozenset()
    """The outputs that count the detections, or list more about each. Their rows may differ."""
    _expected: dict[Probe, list[Findings] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, steps: pipeline.Pipeline | None) -> Detector | None:
        """Return None unless the steps run the network once and end in boxes."""
        if steps is None or not isinstance(step := steps.steps[-1], Boxes):
            return None
        is_complete = all(each.kind != "missing" for each in steps.steps[steps.call :])
        if steps.inference.kind != "run" or not is_complete:
            return None
        low, most = step.threshold * _OF_THE_THRESHOLD, step.max_boxes or _MOST_BOXES
        lenient = replace(step, threshold=low, max_boxes=most)
        return cls(pipeline.Pipeline([*steps.steps[:-1], lenient]), step)

    @property
    def outputs(self) -> frozenset[int]:
        """The outputs that hold the detections, and so are not compared value by value."""
        step, read = self.step, [self.steps.inference.output, self.step.masks_output]
        if step.layout in ("queries", "lists"):
            read.append(step.boxes_output)
        if step.layout == "lists":
            read += [step.classes_output, step.keypoints_output]
        return self.further_lists.union(index for index in read if index is not None)

    @property
    def kinds(self) -> list[str]:
        has = {"masks": self.step.masks_output is not None, "keypoints": self.step.keypoints}
        return ["boxes", *(kind for kind in has if has[kind])]

    def expected(self, probe: Probe) -> list[Findings] | None:
        if probe not in self._expected:
            self._expected[probe] = self._read(probe, probe.expected)
        return self._expected[probe]

    def count(self, probe: Probe) -> int:
        """Count the model's boxes above the threshold."""
        return sum(len(f.above(self.step.threshold).scores) for f in self.expected(probe) or ())

    def images(self, probe: Probe, outputs: Sequence[Array] | None) -> Images | None:
        """Pair the findings in each image of a probe. None if the file's outputs are unusable."""
        if (expected := self.expected(probe)) is None:
            return []
        if outputs is None or any(
            _is_not_finite(outputs[n]) > _is_not_finite(probe.expected[n]) for n in self.outputs
        ):
            return None
        found = self._read(probe, outputs)
        if found is None or len(found) != len(expected):
            return None
        return list(zip(expected, found, strict=True))

    def error(self, probes: Sequence[Probe], answers: OutputsByInput) -> float:
        """Return the disagreement on these probes together, or 1 if the file fails on any."""
        each = list(map(self.images, probes, answers))
        if None in each:
            return 1.0
        return disagreement((pair for images in each for pair in images or ()), self.kinds)

    def loss(self, probes: Sequence[Probe], answers: OutputsByInput) -> float:
        """Return a figure to rank by. Squares of independent errors add up."""
        return _AS_A_LOSS * self.error(probes, answers) ** 2

    def _read(self, probe: Probe, outputs: Sequence[Array]) -> list[Findings] | None:
        shape = probe.feed[0].shape
        height, width = shape[-3:-1] if shape[-1] <= _MOST_CHANNELS else shape[-2:]
        found = []
        for own in self._of_each_image(probe, outputs):
            state = data.Data(None, own[self.steps.inference.output])
            state.outputs = {str(index): output for index, output in enumerate(own)}
            state.input_size = state.original_size = (width, height)
            try:
                found.append(Findings.of(self.steps.finish(state)["boxes"]))
            except errors.BadFile:
                return None
        return found

    def _of_each_image(self, probe: Probe, outputs: Sequence[Array]) -> Iterator[Sequence[Array]]:
        if self.step.layout == "lists":
            yield list(outputs)
            return
        arrays, read = list(outputs), self.outputs
        rows = len(arrays[self.steps.inference.output])
        # Further rows of a sample only repeat others, to fill the batch.
        for row in range(min(probe.sample.count, rows) if probe.sample else rows):
            yield [a[row : row + 1] if n in read else a for n, a in enumerate(arrays)]


def _is_not_finite(output: Array) -> bool:
    return not np.isfinite(output).all()


def require_samples(steps: pipeline.Pipeline | None) -> None:
    """Raise for a detector whose outputs cannot be compared without samples."""
    if (detector := Detector.of(steps)) and detector.step.layout in ("rows", "lists"):
        raise InputError("The gate compares detections, and generated inputs show nothing.", _FIX)


def detector_for(
    steps: pipeline.Pipeline | None, split: Split, has_varying_shape: Sequence[bool]
) -> Detector | None:
    """Return the detector that the gate can judge by, or None if it must compare outputs."""
    if not (detector := Detector.of(steps)):
        return None
    if split.is_generated:
        context.caveat("Without samples, the gate compared outputs and not detections.", _FIX)
        return None
    if detector.step.layout == "lists":
        each = enumerate(zip(split.held_out[0].expected, has_varying_shape, strict=False))
        beside = (n for n, (a, varies) in each if varies or (a.ndim == 1 and a.dtype.kind == "i"))
        detector = replace(detector, further_lists=frozenset(beside))
    context.progress("Working out the detections of the model")
    if not (count := sum(map(detector.count, split.held_out))):
        raise InputError(
            f"The model finds nothing above its threshold of {detector.step.threshold:g} in the "
            f"{count_samples(split.held_out)} held-out samples, so the gate cannot judge.",
            _FIX,
        )
    if count < _ENOUGH_BOXES:
        context.caveat(
            f"The held-out samples show only {count} of the {_ENOUGH_BOXES} detections that the "
            "gate needs for a steady mAP.",
            "Give more --samples.",
        )
    return detector


@dataclass(frozen=True)
class DetectionGate:
    detector: Detector
    inputs: GateInputs
    min_agreement: float | None

    def required(self, kind: str = "boxes") -> float:
        return self.min_agreement or _REQUIRED[kind]

    def judge(
        self, answer_to: dict[Probe, Sequence[Array] | None]
    ) -> tuple[list[Score], Problem | None]:
        """Return the scores on the held-out samples, and the first problem on any input."""
        detector, problem = self.detector, None
        each: dict[Probe, Images] = {}
        for probe in self.inputs.split.held_out:
            if (found := detector.images(probe, answer_to[probe])) is None:
                problem = Problem("its detections are unusable on a held-out sample", probe)
                found = [(truth, _NOTHING) for truth in detector.expected(probe) or ()]
            each[probe] = found
        images = [pair for found in each.values() for pair in found]
        scores = [self._precision(each, kind) for kind in detector.kinds]
        scores += [self._count(images), self._level(images)]
        return scores, problem or self._problem_elsewhere(each, answer_to)

    def _precision(self, each: dict[Probe, Images], kind: str) -> Score:
        threshold = self.detector.step.threshold
        matches = {
            probe: [found.matches(truth.above(threshold), kind) for truth, found in images]
            for probe, images in each.items()
        }
        alone = {p: mean_average_precision(m) for p, m in matches.items() if self.detector.count(p)}
        worst = min(alone, key=alone.__getitem__)
        return Score(
            f"the {kind}",
            MAP,
            mean_average_precision([image for images in matches.values() for image in images]),
            self.required(kind),
            worst=alone[worst],
            worst_sample=worst.sample.label if worst.sample else "",
        )

    @property
    def _required_of_scores(self) -> float:
        return min(self.required(), _REQUIRED_OF_SCORES)

    def _count(self, images: Images) -> Score:
        threshold = self.detector.step.threshold
        wanted, got = (
            sum(len(findings.above(threshold).scores) for findings in side)
            for side in zip(*images, strict=True)
        )
        ratio, part = min(wanted, got) / max(wanted, got), f"{got} for float32's {wanted}"
        return Score("the boxes", "count", ratio, self._required_of_scores, part)

    def _level(self, images: Images) -> Score:
        """Compare the scores of each class by rank: the best with the best, and so on."""
        step, levels = self.detector.step, {}
        sides = [
            (np.concatenate([f.classes for f in side]), np.concatenate([f.scores for f in side]))
            for side in zip(*images, strict=True)
        ]
        for index in {
            n for classes, scores in sides for n in classes[scores > step.threshold].tolist()
        }:
            ranked = [-np.sort(-scores[classes == index]) for classes, scores in sides]
            count = max(int((scores > step.threshold).sum()) for scores in ranked)
            both = np.array([np.pad(scores, (0, count))[:count] for scores in ranked])
            levels[index] = (both.min(0).sum() + _SURE_BOXES) / (both.max(0).sum() + _SURE_BOXES)
        worst = min(sorted(levels), key=levels.__getitem__)
        name = step.labels[worst] if 0 <= worst < len(step.labels) else worst
        return Score(
            "the boxes", "scores", float(levels[worst]), self._required_of_scores, f"class {name}"
        )

    def _problem_elsewhere(
        self, held_out: dict[Probe, Images], answer_to: dict[Probe, Sequence[Array] | None]
    ) -> Problem | None:
        """Hold the file at other sizes, and on the example, to about its error on the samples."""
        detector, sized = self.detector, self.inputs.sized
        for probe in sized.noise:
            outputs = answer_to[probe]
            if outputs and any(
                _is_not_finite(outputs[n]) > _is_not_finite(probe.expected[n])
                for n in detector.outputs
            ):
                return Problem(f"its detections have NaN on {probe.label}", probe)
        worst = max(disagreement(images, detector.kinds) for images in held_out.values())
        limit = max(min(SLACK * worst, MAX_ERROR), _ALWAYS_ALLOWED, 1 - self.required())
        groups = [
            (f"at {same[0].label or 'the size of the example'}", same) for same in sized.by_size
        ]
        groups += [(f"on {EXAMPLE}", [probe]) for probe in self.inputs.example.probes]
        for where, probes in groups:
            # A fault shows on every input that has detections, and an unlucky input does not.
            telling = [probe for probe in probes if detector.count(probe)] or probes
            error = min(detector.error([probe], [answer_to[probe]]) for probe in telling)
            if error > limit:
                text = f"{where}, its detections differ by {error:.0%}, over {limit:.0%}"
                return Problem(text, telling[0])
        return None

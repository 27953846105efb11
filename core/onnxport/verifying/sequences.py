"""Holds a file to whole sequences of calls of the user's stateful model.

The probes show that one call is right from any state. Here the file starts from its recorded state
and feeds on its own, so a wrong start shows, as does an error that adds up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxport._support import context
from onnxport.building.model.program import Program
from onnxport.building.prepared import CallSequence, PreparedModel
from onnxport.comparing.compare import Comparison, Reruns, Verdict
from onnxport.errors import VerificationError
from onnxport.probing.prober import find_boundary, rerunning
from onnxport.result import SequenceInfo
from onnxport.runtimes.protocol import InferenceFailed, Runtime
from onnxport.spec import Array, Feed

_FEWEST_CALLS = 2


class WrongInSequence(VerificationError):
    """The file is right on each single call, and wrong on a sequence of them."""


def answers_to(
    sequence: CallSequence, model: PreparedModel, runtime: Runtime, order: Sequence[int]
) -> Iterator[Sequence[Array]]:
    """Yield the outputs of the active file on each call, without those of its state."""
    carrier = model.carrier(lambda feed: runtime.infer([feed[index] for index in order]))
    return map(carrier.network.infer, sequence.feeds)


def check_sequences(
    model: PreparedModel, comparison: Comparison, runtime: Runtime, order: Sequence[int]
) -> list[SequenceInfo]:
    """Run each of the model's sequences on the active file, and raise if it is wrong on one."""
    assert model.stateful
    names = model.stateful.output_names
    # The calls are compared end to end, so that one output near zero is not held to its own size.
    scales = [replace(scale, slices={}) for scale in comparison.scales[: len(names)]]
    whole = Comparison(names, scales, comparison.tolerance)
    return [_check(sequence, model, whole, runtime, order) for sequence in model.sequences]


def _check(
    sequence: CallSequence,
    model: PreparedModel,
    comparison: Comparison,
    runtime: Runtime,
    order: Sequence[int],
) -> SequenceInfo:
    answers: list[Sequence[Array]] = []

    def wrong(call: int, problem: str) -> WrongInSequence:
        return WrongInSequence(
            f"With its own state fed back, the file is wrong on call {call} of a sequence "
            f"({sequence.label}): {problem}.",
            "Its initial state or a small error that adds up may be at fault.",
        )

    try:
        for answer, expected in zip(
            answers_to(sequence, model, runtime, order), sequence.expected, strict=True
        ):
            if [array.shape for array in answer] != [array.shape for array in expected]:
                raise wrong(len(answers) + 1, "its outputs have other shapes")
            answers.append(answer)
    except InferenceFailed as error:
        raise wrong(len(answers) + 1, f"it fails: {error}") from error

    def judge(count: int) -> Verdict:
        expected, actual = joined(sequence.expected[:count]), joined(answers[:count])
        return comparison.judge(expected, actual, _reruns(model, sequence.feeds[:count]))

    count = len(answers)
    if not (verdict := judge(count)).passed:
        count, first_bad = find_boundary(0, count, lambda count: judge(count).passed)
        if not verdict.too_noisy or count < _FEWEST_CALLS:
            raise wrong(first_bad, judge(first_bad).problem)
        context.caveat(
            f"The model's own rounding adds up so fast that a sequence could be checked for only "
            f"{count} calls."
        )
        verdict = judge(count)
    return SequenceInfo(sequence.label, count, verdict.error or 0.0)


def joined(calls: Sequence[Sequence[Array]]) -> list[Array]:
    """Return each output's values of all calls, end to end."""
    return [np.concatenate([a.ravel() for a in arrays]) for arrays in zip(*calls, strict=True)]


def _reruns(model: PreparedModel, feeds: Sequence[Feed]) -> Reruns:
    stateful = model.stateful
    assert stateful
    program = _CallAfterCall(stateful.program.model, stateful.program.signature)
    flat = tuple(array for feed in feeds for array in feed)
    return Reruns(*rerunning(replace(stateful, program=program), flat))


class _CallAfterCall(Program):
    """Runs a sequence of calls as if it were one, so that it can be rerun like a probe."""

    def in_float64(self) -> Program:
        wide = super().in_float64()
        return _CallAfterCall(wide.model, wide.signature)

    def run(self, feed: Feed, device: str = "cpu") -> list[Array]:
        step, one = len(self.signature.is_complex), super().run
        return joined([one(feed[at : at + step], device) for at in range(0, len(feed), step)])

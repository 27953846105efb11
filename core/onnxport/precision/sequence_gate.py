"""Holds an approximation of a stateful model to the gate while it feeds on its own state."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxport.building.prepared import CallSequence, PreparedModel
from onnxport.comparing import measures
from onnxport.comparing.measures import Pair
from onnxport.precision.output_errors import can_be_compared
from onnxport.precision.requirements import Requirement
from onnxport.runtimes.protocol import InferenceFailed, Runtime, active
from onnxport.spec import Array
from onnxport.verifying.sequences import answers_to

_LONG = 64


def problem_in_sequences(
    model: PreparedModel, wanted: Sequence[Requirement], runtime: Runtime, path: Path
) -> str:
    """Describe how the file misses a requirement late in a long sequence. "" if it does not.

    That is the sequence of the samples if there is one, since static int8 is calibrated on those.
    """
    if not model.stateful:
        return ""
    sequence = max(model.sequences, key=lambda each: (each.is_real, len(each.feeds)))
    try:
        with active(runtime, path):
            answers = list(answers_to(sequence, model, runtime, range(len(model.plan.names))))
    except InferenceFailed as error:
        return f"on its own state, it fails: {error}"
    for each in (w for w in wanted if w.output < len(model.stateful.output_names)):
        if text := _miss(sequence, [answer[each.output] for answer in answers], each):
            return f"over {len(answers)} calls on its own state, {each.name} {text}"
    return ""


def _miss(sequence: CallSequence, actual: Sequence[Array], wanted: Requirement) -> str:
    pairs = [Pair(e[wanted.output], a) for e, a in zip(sequence.expected, actual, strict=True)]
    if not all(can_be_compared(pair.expected, pair.actual) for pair in pairs):
        return "has NaN or another shape"
    # Early calls would hide an error that adds up.
    for part in (pairs, pairs[len(pairs) * 3 // 4 :] if len(pairs) >= _LONG else ()):
        found = measures.agreement(wanted.measure, part)
        if found is not None and found < wanted.required:
            return f"falls to {wanted.measure} {found:.4f}, under {wanted.required:g}"
    return ""

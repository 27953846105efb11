"""Pairs the model's outputs with the file's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxport._support.array_store import LazyList
from onnxport._support.dtypes import is_float
from onnxport.comparing.measures import Pair
from onnxport.probing.probes import Probe
from onnxport.runtimes.answers import Answers
from onnxport.spec import Array


def comparable(
    probes: Sequence[Probe], answers: Answers, index: int
) -> tuple[list[Probe], Sequence[Pair]]:
    """The probes on which one output of the model and of the file can be compared, and the two."""
    usable = [
        (probe, answer)
        for probe, answer in zip(probes, answers, strict=True)
        if answer is not None and can_be_compared(probe.expected[index], answer[index])
    ]
    pairs = LazyList(usable, lambda both: Pair(both[0].expected[index], both[1][index]))
    return [probe for probe, _ in usable], pairs


def can_be_compared(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    return not (is_float(expected.dtype) and (np.isfinite(expected) > np.isfinite(actual)).any())

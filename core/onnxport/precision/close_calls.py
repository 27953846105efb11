"""Ranks a classifier's layers by what changes its class: the lead of the best over the next.

The error of all outputs together says little about that. Much of it is a shift of all classes
alike, or lies in classes that are far behind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.comparing.measures import Pair
from onnxport.precision.output_errors import comparable
from onnxport.probing.prober import Probe
from onnxport.runtimes.protocol import OutputsByInput
from onnxport.spec import Array

_RIVALS = 3


@dataclass(frozen=True)
class CloseCalls:
    probes: list[Probe]
    """The smallest lead first."""
    scale: float
    """The mean square of the leads."""

    @classmethod
    def among(cls, probes: Sequence[Probe]) -> CloseCalls | None:
        """Return None unless the first output of each probe is rows of finite scores."""
        leads = []
        for probe in probes:
            scores = probe.expected[0]
            is_rows = scores.ndim == 2 and len(scores) and scores.shape[1] > 1
            if not (is_rows and scores.dtype.kind == "f" and np.isfinite(scores).all()):
                return None
            leads.append(_leads(scores, scores).min())
        scale = float(np.square(leads).mean())
        return cls([probes[n] for n in np.argsort(leads, kind="stable")], scale) if scale else None

    def loss(self, probes: Sequence[Probe], answers: OutputsByInput) -> float:
        _, pairs = comparable(probes, answers, 0)
        return sum(map(_squared_change, pairs)) / len(probes) / self.scale


def _squared_change(pair: Pair) -> float:
    change = _leads(pair.actual, pair.expected) - _leads(pair.expected, pair.expected)
    return float(np.square(change).mean())


def _leads(scores: Array, expected: Array) -> Array:
    """Return by how much the class that is `expected` to win is ahead of each of its rivals."""
    leading = np.argsort(-expected, axis=1, kind="stable")[:, : 1 + _RIVALS]
    picked = np.take_along_axis(scores, leading, 1).astype(np.float64)
    return picked[:, :1] - picked[:, 1:]

"""Tells a small error from a wrong result, and finds the tolerance that would allow it."""

from __future__ import annotations

import itertools
from dataclasses import replace

from onnxport.probing.probes import Probe
from onnxport.verifying.check import FileCheck

_LARGEST_TOLERABLE_ERROR = 0.01
_TOLERANCES = [float(f"{digit}e{power}") for power in range(-9, -1) for digit in (1, 2, 5)]
_NOISE_SPREAD = 10
"""Rounding errors on different inputs lie within this factor of each other."""
_MAX_SAMPLES = 32


def looks_like_rounding(check: FileCheck, failed: Probe) -> bool:
    """Whether probes that passed had nearly as large an error, so that this one is no outlier."""
    error = check.verdicts[failed].error
    passed = [
        verdict.error or 0.0
        for probe, verdict in check.verdicts.items()
        if verdict.passed and probe.is_usual
    ]
    return _is_small(error) and (error or 0.0) <= _NOISE_SPREAD * max(passed, default=0.0)


def sufficient_tolerance(check: FileCheck, failed: Probe) -> float | None:
    """A round tolerance at which all probes pass, or None if one is off by too much for that."""
    error = check.verdicts[failed].error
    if error is None or not _is_small(error):
        return None
    # An element is also held to its own variation, so the largest error is only where to start.
    start = max(2 * error, check.comparison.tolerance)
    samples = itertools.islice((probe for probe in check.probes if probe.sample), _MAX_SAMPLES)
    waiting = [failed, *(probe for probe in check.probes if not probe.sample), *samples]
    for tolerance in (tolerance for tolerance in _TOLERANCES if tolerance > start):
        comparison = replace(check.comparison, tolerance=tolerance)
        looser = FileCheck(
            check.path, check.onnx_model, check.runtime, check.probes, comparison, check.input_order
        )
        with looser.loaded():
            waiting = list(itertools.dropwhile(looser.passes, waiting))
        if not waiting:
            return tolerance
        if not _is_small(looser.verdicts[waiting[0]].error):
            return None
    return None


def _is_small(error: float | None) -> bool:
    return error is not None and error < _LARGEST_TOLERABLE_ERROR

"""Chooses the steps for an image processor or a feature extractor by trying them.

Each class reads its settings in its own way, and may come with code of its own. So steps are only
declared once the runner has given the processor's own output with them, on inputs of many kinds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxport import InputError, apply_steps
from onnxport_transformers.part import Step

Trial = tuple[Any, Any]
"""An image or a sound as an array, and what the processor made of it."""


def choose_steps(
    processor: Any,
    decode: Step,
    candidates: Iterable[list[Step]],
    trials: Sequence[Trial],
    tolerance: float,
) -> list[Step]:
    """Return `decode` and the first candidate that passes every trial, or else a missing step."""
    for candidate in candidates:
        steps = [decode, *candidate]
        if all(_passes(steps, trial, tolerance) for trial in trials):
            return steps
    return [decode, {"kind": "missing", "name": type(processor).__name__}]


def _passes(steps: list[Step], trial: Trial, tolerance: float) -> bool:
    raw, wanted = trial
    try:
        values = apply_steps(steps, raw)
    except InputError:
        return False
    return values.shape == wanted.shape and bool(np.abs(values - wanted).max() <= tolerance)

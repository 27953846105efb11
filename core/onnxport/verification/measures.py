"""Agreement between the model and the file in a task's own terms: a score for each sample."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxport.model.arrays import is_float
from onnxport.spec import Array


def dice(expected: Array, actual: Array) -> list[float]:
    """The mean over the labels that either mask has, without the background unless it is alone."""
    if expected.ndim < 4 or expected.shape != actual.shape:
        return []
    cut = 0.5 if 0 <= expected.min() <= expected.max() <= 1 else 0.0
    scores = []
    for left, right in zip(_masks(expected, cut), _masks(actual, cut), strict=True):
        labels = np.setdiff1d(np.union1d(left, right), [0]).tolist() or [0]
        pairs = [(left == label, right == label) for label in labels]
        scores.append(float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])))
    return scores


def _masks(output: Array, cut: float) -> Array:
    if not is_float(output.dtype):
        return output
    return output.argmax(1) if output.shape[1] > 1 else (output[:, 0] > cut).astype(np.int8)


MEASURES: dict[str, Callable[[Array, Array], list[float]]] = {"dice": dice}

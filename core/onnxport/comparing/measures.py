"""Agreement between the model and the file in a task's own terms. 1 is the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport._support.dtypes import is_float
from onnxport.comparing.scale import distance
from onnxport.spec import Array, Measure


@dataclass(frozen=True)
class Pair:
    """One output of the model and of the file, in the same shape."""

    expected: Array
    actual: Array


def agreement(measure: Measure, pairs: Sequence[Pair]) -> float | None:
    """None where the measure does not apply to such outputs."""
    pairs = [pair for pair in pairs if pair.expected.size]
    with np.errstate(all="ignore"):
        if measure == "r2":
            return max(1 - unexplained(pairs), 0.0) if pairs else None
        scores = [s for pair in pairs for s in _PER_ROW[measure](pair.expected, pair.actual)]
        return float(np.mean(np.nan_to_num(scores))) if scores else None


def unexplained(pairs: Sequence[Pair]) -> float:
    """The squared error, as a share of how far the output varies from sample to sample."""
    known = _known([pair.expected for pair in pairs])
    centre = typical(known)
    spread = sum(np.square(array - centre).sum() for array in known)
    spread = spread or sum(np.square(array).sum() for array in known)
    error = sum(
        np.square(distance(pair.expected, pair.actual), dtype=float).sum() for pair in pairs
    )
    return float(error / spread) if spread else float(error > 0)


def _known(outputs: Sequence[Array]) -> list[Array]:
    arrays = (np.atleast_1d(output).astype(np.float64) for output in outputs)
    return [np.where(np.isfinite(array), array, 0) for array in arrays]


def typical(outputs: Sequence[Array]) -> Array:
    """The mean over the rows and the axes whose size varies. A channel keeps its own offset."""
    known = _known(outputs)
    if len({array.ndim for array in known}) > 1 or sum(map(len, known)) < 2:
        return np.asarray(sum(map(np.sum, known)) / sum(map(np.size, known)))
    sizes = zip(*(array.shape for array in known), strict=True)
    axes = tuple(axis for axis, seen in enumerate(sizes) if not axis or len(set(seen)) > 1)
    count = sum(math.prod(array.shape[axis] for axis in axes) for array in known)
    return np.sum([array.sum(axes, keepdims=True) for array in known], 0) / count


def top1(expected: Array, actual: Array) -> list[float]:
    """Classes are on the last axis, or for maps on the second."""
    if not is_float(expected.dtype):
        return [float(np.mean(expected == actual))]
    axis = 1 if expected.ndim > 3 else -1
    if not expected.ndim or expected.shape[axis] < 2:
        return []
    same = expected.argmax(axis) == actual.argmax(axis)
    return list(same.reshape(len(same) if same.ndim else 1, -1).mean(1))


def cosine(expected: Array, actual: Array) -> list[float]:
    rows = len(expected) if expected.ndim > 1 else 1
    left, right = (array.reshape(rows, -1).astype(np.float64) for array in (expected, actual))
    lengths = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return list(np.where((left == right).all(1), 1, (left * right).sum(1) / lengths))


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


_PER_ROW: dict[str, Callable[[Array, Array], list[float]]] = {
    "top1": top1,
    "cosine": cosine,
    "dice": dice,
}

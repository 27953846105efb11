"""Agreement between the model and the file in a task's own terms. 1 is the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport._support.arrays import LazyList, is_float
from onnxport.comparing.scale import distance
from onnxport.spec import Array, Measure

_MAX_NEIGHBOURS = 2048
_MAX_NEIGHBOUR_VALUES = 2**24
_TOP = 10
"""So many nearest neighbours are compared, as a search would return them."""
_NEAR_TIE = 0.005
"""Two neighbours tie if their distances differ by this share of that to the last of the top."""


@dataclass(frozen=True)
class Pair:
    """One output of the model and of the file, in the same shape."""

    expected: Array
    actual: Array


def agreement(measure: Measure, pairs: Sequence[Pair]) -> float | None:
    """Return the measure over all pairs, or None if it does not apply to such outputs."""
    with np.errstate(all="ignore"):
        if measure == "r2":
            has_values = any(pair.expected.size for pair in pairs)
            return max(1 - unexplained_variance(pairs), 0.0) if has_values else None
        per_row = _PER_ROW[measure]
        scores = [s for p in pairs if p.expected.size for s in per_row(p.expected, p.actual)]
        return float(np.mean(np.nan_to_num(scores))) if scores else None


def agreement_of_each(measure: Measure, pairs: Sequence[Pair]) -> list[float]:
    """Return a figure for each pair: its worst row's, or r2 against the variance of all pairs."""
    with np.errstate(all="ignore"):
        if measure != "r2":
            rows = (
                _PER_ROW[measure](p.expected, p.actual) if p.expected.size else [] for p in pairs
            )
            return [float(np.nan_to_num(scores).min(initial=1)) for scores in rows]
        sizes = [pair.expected.size for pair in pairs]
        errors = np.array([_squared_error(pair) for pair in pairs])
        if not errors.any():
            return [1.0] * len(pairs)
        # Each pair's error per value, relative to the average one, scales the figure of all.
        relative = errors / np.maximum(sizes, 1) / (errors.sum() / sum(sizes))
        return np.nan_to_num(1 - relative * unexplained_variance(pairs)).clip(0).tolist()


def count_vectors(pairs: Sequence[Pair]) -> int:
    """Count the different rows among which neighbours are sought. 0 if their lengths differ."""
    return len(_vectors(pairs).expected)


def same_nearest_neighbour(pairs: Sequence[Pair]) -> float | None:
    """Return the share of rows whose nearest other row, by cosine, is the same in the file.

    None if there are under three rows, or if they differ in length.
    """
    rows = _vectors(pairs)
    if len(rows.expected) < 3:
        return None
    return _recall(_distances(rows.expected), _distances(rows.actual), 1, 1e-9)


def kept_neighbours(pairs: Sequence[Pair]) -> float:
    """Return the recall of the nearest neighbour or of the ten nearest, whichever is lower.

    A neighbour that the model finds almost as near as the right one counts as right.
    """
    rows = _vectors(pairs)
    if len(rows.expected) < 3:
        return 0.0
    wanted, got = _distances(rows.expected), _distances(rows.actual)
    # Any file finds the nearest ten of a dozen, so the top is at most a quarter of the rows.
    top = min(_TOP, math.ceil(len(wanted) / 4))
    slack = _NEAR_TIE * np.sort(wanted, axis=1)[:, top - 1 : top] + 1e-9
    return min(_recall(wanted, got, count, slack) for count in (1, top))


def _recall(wanted: Array, got: Array, count: int, slack: Array | float) -> float:
    """Return the share of the file's `count` nearest rows that the model finds that near too."""
    chosen = np.take_along_axis(wanted, np.argsort(got, axis=1, kind="stable")[:, :count], 1)
    return float(np.mean(chosen <= np.sort(wanted, axis=1)[:, count - 1 : count] + slack))


def _vectors(pairs: Sequence[Pair]) -> Pair:
    """Stack the rows of all pairs. Copies of a row count once, as each would find the other."""
    expected: list[Array] = []
    actual: list[Array] = []
    for pair in (pair for pair in pairs if pair.expected.size):
        rows = len(pair.expected) if pair.expected.ndim > 1 else 1
        expected.extend(finite_float64(pair.expected).reshape(rows, -1))
        actual.extend(finite_float64(pair.actual).reshape(rows, -1))
        if len(expected) >= min(_MAX_NEIGHBOURS, _MAX_NEIGHBOUR_VALUES / len(expected[0])):
            break
    if len(set(map(len, expected))) != 1:
        return Pair(np.empty((0, 0)), np.empty((0, 0)))
    kept = list({row.tobytes(): i for i, row in enumerate(expected[:_MAX_NEIGHBOURS])}.values())
    return Pair(np.stack(expected)[kept], np.stack(actual)[kept])


def _distances(rows: Array) -> Array:
    """Return the cosine distance between each two rows, and infinity from a row to itself."""
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    distances = np.maximum(1 - units @ units.T, 0)
    np.fill_diagonal(distances, np.inf)
    return distances


def _squared_error(pair: Pair) -> float:
    return float(np.square(distance(pair.expected, pair.actual), dtype=float).sum())


def unexplained_variance(pairs: Sequence[Pair]) -> float:
    """Return 1 - r2: the squared error as a share of the output's variance over the samples."""
    mean = mean_output(LazyList(pairs, lambda pair: pair.expected))
    error = variance = energy = 0.0
    for pair in (pair for pair in pairs if pair.expected.size):
        values = finite_float64(pair.expected)
        variance += np.square(values - mean).sum()
        energy += np.square(values).sum()
        error += _squared_error(pair)
    # An output that is the same on every sample is measured against its size instead.
    return float(error / (variance or energy)) if variance or energy else float(error > 0)


def mean_output(outputs: Sequence[Array]) -> Array:
    """Return the mean over the rows, and over each axis whose size differs between the samples.

    Other axes are kept, so that a constant offset of one channel does not count as variance.
    """
    shapes = [output.shape or (1,) for output in outputs if output.size]
    values = (finite_float64(output) for output in outputs if output.size)
    if len(set(map(len, shapes))) > 1 or sum(shape[0] for shape in shapes) < 2:
        return np.asarray(sum(map(np.sum, values)) / max(sum(map(math.prod, shapes)), 1))
    sizes = zip(*shapes, strict=True)
    axes = tuple(axis for axis, seen in enumerate(sizes) if not axis or len(set(seen)) > 1)
    count = sum(math.prod(shape[axis] for axis in axes) for shape in shapes)
    return np.asarray(sum(array.sum(axes, keepdims=True) for array in values)) / count


def finite_float64(output: Array) -> Array:
    values = np.atleast_1d(output).astype(np.float64)
    return np.where(np.isfinite(values), values, 0)


def top1(expected: Array, actual: Array) -> list[float]:
    """Return for each row whether the best class agrees, or the share of places where it does.

    The classes are on the last axis, or on axis 1 of a segmentation map.
    """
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
    """Return each row's mean Dice score over the labels that either mask has.

    The background does not count, unless it is alone.
    """
    if expected.ndim < 4 or expected.shape != actual.shape:
        return []
    cut, scores = _cut(expected), []
    for left, right in zip(_masks(expected, cut), _masks(actual, cut), strict=True):
        labels = np.setdiff1d(np.union1d(left, right), [0]).tolist()
        scores.append(mean_dice((left == label, right == label) for label in labels))
    return scores


def channel_dice(expected: Array, actual: Array) -> list[float]:
    """Return each row's mean Dice score over its channels, for masks that may overlap.

    Each channel is a mask, cut off at a probability of a half.
    """
    if expected.ndim < 4 or expected.shape != actual.shape:
        return []
    cut = _cut(expected)
    rows = zip(expected > cut, actual > cut, strict=True)
    return [mean_dice(zip(left, right, strict=True)) for left, right in rows]


def mean_dice(masks: Iterable[tuple[Array, Array]]) -> float:
    """Return the mean Dice score of pairs of masks.

    Pairs that are both empty do not count, unless all are.
    """
    counts = [(2 * (left & right).sum(), left.sum() + right.sum()) for left, right in masks]
    return float(np.mean([common / total for common, total in counts if total] or 1))


def _cut(output: Array) -> float:
    """Return the threshold of a mask: 0.5 for probabilities, and 0 for logits."""
    return 0.5 if 0 <= output.min() <= output.max() <= 1 else 0.0


def _masks(output: Array, cut: float) -> Array:
    if not is_float(output.dtype):
        return output
    return output.argmax(1) if output.shape[1] > 1 else (output[:, 0] > cut).astype(np.int8)


_PER_ROW: dict[str, Callable[[Array, Array], list[float]]] = {
    "top1": top1,
    "cosine": cosine,
    "dice": dice,
    "channel_dice": channel_dice,
}

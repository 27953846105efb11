"""Compares detections: rows whose order and presence hang on nearly tied scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxport._support.dtypes import is_float
from onnxport.comparing.scale import finite
from onnxport.spec import Array

_MAX_CELLS = 20_000_000


def same_rows(
    expected: Sequence[Array],
    actual: Sequence[Array],
    alternatives: Sequence[Sequence[Array]],
    tolerance: float,
) -> int | None:
    """The number of rows that ties moved, or None if the outputs really differ.

    `alternatives` are the model's own results with its ties broken in other ways. Nothing is
    excused unless they show that it is a matter of rounding.
    """
    if not alternatives or sum(array.size for array in expected) > _MAX_CELLS:
        return None
    wanted, got = _table(expected, expected), _table(actual, expected)
    others = [table for run in alternatives if (table := _table(run, expected)) is not None]
    if wanted is None or got is None or not others or not wanted.shape[1]:
        return None
    inexact = np.concatenate([[is_float(a.dtype)] * _width(a, expected[0]) for a in expected])
    score = _score_column(wanted, inexact)
    if score is None and all(len(other) == len(wanted) for other in others):
        return None  # nothing says that these are detections, and not the items of a batch
    limits = inexact * tolerance * finite(np.concatenate([wanted, *others])).max(0, initial=0)
    partners = [_match(wanted, other, limits) for other in others]
    unstable = np.any([partner < 0 for partner in partners], axis=0)
    reordered = any(not _ascending(partner) for partner in partners)

    partner = _match(wanted, got, limits)
    missing = np.flatnonzero((partner < 0) & ~unstable)
    extra = np.delete(got, partner[partner >= 0], axis=0)
    unseen = extra[np.all([_match(extra, other, limits) < 0 for other in others], axis=0)]
    if score is None:
        fits = not len(missing) and not len(unseen) and (reordered or _ascending(partner))
    else:
        # Among rows that tie, no set of reruns shows every choice. A tied score stands for it.
        scores = np.concatenate([wanted[missing, score], unseen[:, score]])
        gaps = np.abs(scores[:, None] - wanted[unstable, score])
        fits = bool((gaps <= limits[score]).any(1).all())
        fits &= bool((np.diff(got[:, score]) <= limits[score]).all())
        fits &= len(got) >= min(map(len, [wanted, *others])) - int(unstable.sum()) // 2
    return int((partner != np.arange(len(wanted))).sum()) + len(extra) if fits else None


def _lead(like: Array) -> int:
    """A batch of one may stand before the axis of the rows."""
    return 2 if like.ndim > 1 and len(like) == 1 else 1


def _width(array: Array, like: Array) -> int:
    return math.prod(array.shape[_lead(like) :])


def _table(arrays: Sequence[Array], like: Sequence[Array]) -> Array | None:
    lead = _lead(like[0])
    if len({array.shape[:lead] for array in arrays}) > 1 or arrays[0].ndim < lead:
        return None
    if any(a.shape[lead:] != b.shape[lead:] for a, b in zip(arrays, like, strict=True)):
        return None
    count = math.prod(arrays[0].shape[:lead])
    columns = [array.reshape(count, _width(array, like[0])).astype(np.float64) for array in arrays]
    return np.nan_to_num(np.concatenate(columns, 1), nan=-1e300, posinf=1e300, neginf=-1e299)


def _match(rows: Array, others: Array, limits: Array) -> Array:
    """For each row, the index of an equal row of `others`, each used once, or -1."""
    partner = np.full(len(rows), -1)
    if not len(rows) or not len(others):
        return partner
    key = max(range(min(rows.shape[1], 16)), key=lambda column: len(np.unique(rows[:, column])))
    order = np.argsort(others[:, key], kind="stable")
    starts = np.searchsorted(others[order, key], rows[:, key] - limits[key])
    ends = np.searchsorted(others[order, key], rows[:, key] + limits[key], side="right")
    free = np.ones(len(others), bool)
    for index, row in enumerate(rows):
        near = order[starts[index] : ends[index]]
        near = near[free[near] & (np.abs(others[near] - row) <= limits).all(1)]
        if len(near):
            partner[index] = near.min()
            free[partner[index]] = False
    return partner


def _ascending(partner: Array) -> bool:
    return bool((np.diff(partner[partner >= 0]) > 0).all())


def _score_column(rows: Array, inexact: Array) -> int | None:
    if len(rows) < 3:
        return None
    falling = inexact & (np.diff(rows, axis=0) <= 0).all(0) & (rows[0] > rows[-1])
    if 1 < math.factorial(min(len(rows), 12)) < 4 * rows.shape[1]:
        return None  # among many columns and few rows, one is sorted by chance
    return int(falling.argmax()) if falling.any() else None

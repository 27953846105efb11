"""Compares detections: rows whose order and presence depend on nearly tied scores.

A detector sorts its boxes by score and cuts the list off. Where two scores differ only by rounding,
a correct file may return those rows in the other order, or keep the other one. So the outputs are
joined into one table, and its rows are matched as a set.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxport._support.arrays import is_float
from onnxport.comparing.scale import distance, finite_abs
from onnxport.spec import Array

_MAX_CELLS = 20_000_000
_CHANCE_FACTOR = 2
"""A few reruns do not show the worst that rounding can do."""


def count_tied_rows(
    expected: Sequence[Array],
    actual: Sequence[Array],
    tie_results: Sequence[Sequence[Array]],
    tolerances: Sequence[float],
    are_selected: bool,
) -> int | None:
    """Count the rows that ties moved, added or removed. None if the outputs really differ.

    `tie_results` are the model's own outputs with its ties broken in other ways. No difference is
    excused unless they show that rounding can cause it. Each output has its own tolerance, as a
    share of the largest value in a column.
    """
    if (found := _comparable_tables(expected, actual, tie_results)) is None:
        return None
    wanted, got, reruns = found
    is_float_column = _by_column([is_float(array.dtype) for array in expected], expected)
    score = _score_column(wanted, is_float_column)
    if score is None and are_selected:
        # The many columns of a mask need not hide that an output of one column is sorted.
        is_single = _by_column([_width(array, expected[0]) == 1 for array in expected], expected)
        single = _score_column(wanted[:, is_single], is_float_column[is_single])
        score = None if single is None else int(np.flatnonzero(is_single)[single])
    if score is None and all(len(rerun) == len(wanted) for rerun in reruns):
        # With no sorted column and a fixed length, the rows may well be the items of a batch.
        return None
    largest = finite_abs(np.concatenate([wanted, *reruns])).max(0, initial=0)
    limits = is_float_column * _by_column(tolerances, expected) * largest

    # What ties do to the model's own rows: which ones come and go, and whether they swap places.
    rerun_partners = [_match(wanted, rerun, limits) for rerun in reruns]
    unstable = np.any([partner < 0 for partner in rerun_partners], axis=0)
    can_swap = any(not _keeps_order(partner) for partner in rerun_partners)

    # What the file does that none of the reruns did.
    partner = _match(wanted, got, limits)
    missing = np.flatnonzero((partner < 0) & ~unstable)
    extra = np.delete(got, partner[partner >= 0], axis=0)
    unseen = extra[np.all([_match(extra, rerun, limits) < 0 for rerun in reruns], axis=0)]
    if score is None:
        agrees = not len(missing) and not len(unseen) and (can_swap or _keeps_order(partner))
    else:
        # A few reruns cannot show every choice among many tied rows. So a missing or extra row is
        # also excused if its score equals that of a row which the reruns showed to be unstable.
        scores = np.concatenate([wanted[missing, score], unseen[:, score]])
        gaps = np.abs(scores[:, None] - wanted[unstable, score])
        all_are_tied = (gaps <= limits[score]).any(1).all()
        is_sorted = (np.diff(got[:, score]) <= limits[score]).all()
        fewest_rows = min(map(len, [wanted, *reruns])) - int(unstable.sum()) // 2
        agrees = bool(all_are_tied and is_sorted and len(got) >= fewest_rows)
    return int((partner != np.arange(len(wanted))).sum()) + len(extra) if agrees else None


def row_noise(expected: Sequence[Array], reruns: Sequence[Sequence[Array]], cap: float) -> Array:
    """Return for each output, how far rounding moves the model's own rows, wherever it puts them.

    That is a share of the largest value in a column. A row that moves beyond `cap` is another row.
    """
    noise = np.zeros(len(expected))
    if not reruns or _is_too_large(expected) or (wanted := _table(expected, expected)) is None:
        return noise
    largest = finite_abs(wanted).max(0, initial=0)
    limits = _by_column([is_float(array.dtype) for array in expected], expected) * cap * largest
    owners = _by_column(range(len(expected)), expected)
    for rerun in reruns:
        if (table := _table(rerun, expected)) is not None and wanted.shape[1]:
            partner = _match(wanted, table, limits)
            gaps = np.abs(wanted[partner >= 0] - table[partner[partner >= 0]]).max(0, initial=0)
            np.maximum.at(noise, owners, gaps / np.where(largest > 0, largest, 1))
    return noise


def differ_like_reruns(
    expected: Sequence[Array],
    actual: Sequence[Array],
    reruns: Sequence[Sequence[Array]],
    cap: float,
    are_selected: bool,
) -> bool:
    """Return whether rounding alone makes about as many detections come and go as the file does.

    Rows within `cap` of each other, as a share of the largest value in a column, count as one.
    Unless the rows `are_selected` for certain, only a column of scores tells them from a batch.
    """
    if (found := _comparable_tables(expected, actual, reruns)) is None:
        return False
    wanted, got, tables = found
    is_float_column = _by_column([is_float(array.dtype) for array in expected], expected)
    if not are_selected and _score_column(wanted, is_float_column) is None:
        return False
    limits = is_float_column * cap * finite_abs(wanted).max(0, initial=0)

    def unmatched(table: Array) -> int:
        return len(wanted) + len(table) - 2 * int((_match(wanted, table, limits) >= 0).sum())

    own = max(map(unmatched, tables))
    return own > 0 and unmatched(got) <= _CHANCE_FACTOR * own


def displaced(expected: Array, rerun: Array, cap: float) -> Array:
    """Mark the rows of sorted tables in whose place a rerun has another row.

    That is one that differs in some column by more than `cap` of the largest value there.
    """
    marks = np.zeros(expected.shape, bool)
    if expected.ndim in (2, 3):
        for item in np.ndindex(expected.shape[:-2]):
            table = expected[item]
            if _score_column(table, np.ones(table.shape[1], bool)) is not None:
                limits = cap * finite_abs(table).max(0)
                marks[item] = (distance(table, rerun[item]) > limits).any(1, keepdims=True)
    return marks


def leading_axes(output: Array) -> int:
    """Return how many axes count rows: one, or two where a batch of one stands before them."""
    return 2 if output.ndim > 1 and len(output) == 1 else 1


def _width(array: Array, like: Array) -> int:
    return math.prod(array.shape[leading_axes(like) :])


def _is_too_large(outputs: Sequence[Array]) -> bool:
    return sum(array.size for array in outputs) > _MAX_CELLS


def _by_column(values: Sequence[float], outputs: Sequence[Array]) -> Array:
    """Repeat each output's value once for each of its columns."""
    return np.repeat(values, [_width(array, outputs[0]) for array in outputs])


def _comparable_tables(
    expected: Sequence[Array], actual: Sequence[Array], reruns: Sequence[Sequence[Array]]
) -> tuple[Array, Array, list[Array]] | None:
    """Return the tables of the model, the file and the reruns. None if they do not compare."""
    if _is_too_large(expected):
        return None
    wanted, got = _table(expected, expected), _table(actual, expected)
    tables = [table for run in reruns if (table := _table(run, expected)) is not None]
    if wanted is None or got is None or not tables or not wanted.shape[1]:
        return None
    return wanted, got, tables


def _table(arrays: Sequence[Array], like: Sequence[Array]) -> Array | None:
    """Join the arrays as the columns of a table.

    None if their shapes do not fit those of `like`.
    """
    lead = leading_axes(like[0])
    if len({array.shape[:lead] for array in arrays}) > 1 or arrays[0].ndim < lead:
        return None
    if any(a.shape[lead:] != b.shape[lead:] for a, b in zip(arrays, like, strict=True)):
        return None
    count = math.prod(arrays[0].shape[:lead])
    columns = [array.reshape(count, _width(array, like[0])).astype(np.float64) for array in arrays]
    return np.nan_to_num(np.concatenate(columns, 1), nan=-1e300, posinf=1e300, neginf=-1e299)


def _match(rows: Array, others: Array, limits: Array) -> Array:
    """Return for each row, the index of an equal row of `others`, each used once, or -1."""
    partner = np.full(len(rows), -1)
    if not len(rows) or not len(others):
        return partner
    # Sorting by the most varied column leaves only a few candidates to compare for each row.
    # The first columns of wide rows can all be tied, so others are tried too.
    width = rows.shape[1]
    columns = sorted({*range(min(width, 16)), *range(0, width, width // 16 + 1)})
    key = max(columns, key=lambda column: len(np.unique(rows[:, column])))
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


def _keeps_order(partner: Array) -> bool:
    return bool((np.diff(partner[partner >= 0]) > 0).all())


def _score_column(rows: Array, is_float_column: Array) -> int | None:
    """Return the first column that is sorted in descending order, as scores are."""
    if len(rows) < 3:
        return None
    falling = is_float_column & (np.diff(rows, axis=0) <= 0).all(0) & (rows[0] > rows[-1])
    if 1 < math.factorial(min(len(rows), 12)) < 4 * rows.shape[1]:
        # Among many columns and few rows, one is sorted by chance.
        return None
    return int(falling.argmax()) if falling.any() else None

"""Stable sorts, searches in sorted values, and the medians and quantiles picked from them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import (
    as_tensor,
    common_dtype,
    example_length,
    fixed_length,
    is_nan,
    last_marked,
    positions_along,
    previous_along,
)
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_MAX_BOUNDARIES_COMPARED = 512
"""With no more than these, comparing each value with each boundary is faster than a sort."""


@rewrite("sort", "a stable sort")
def _sort(
    export: ExportInfo, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    order = _argsort(export, input, dim, descending, stable)
    if order is NotImplemented:
        return order
    return torch.return_types.sort((input.gather(dim, order), order))


@rewrite("argsort", "a stable sort")
def _argsort(
    export: ExportInfo, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    """Sort stably if `stable` is given. The exporters do not know that keyword at all."""
    if stable is None or not input.ndim:
        return NotImplemented
    return stable_order(input, dim, descending)


def stable_order(input: Tensor, dim: int, descending: bool = False) -> Tensor:
    """Return the indices of a stable sort, in which NaN is the largest value as in torch.

    TopK keeps equal elements in their order, but would put NaN anywhere.
    """
    dim %= input.ndim
    if not input.is_floating_point():
        return as_tensor(input, torch.int64).sort(dim, descending)[1]
    # NaN is first sorted as infinity. A second sort then moves it past the real infinities.
    keys, are_nan = input if input.dtype == torch.float64 else input.float(), is_nan(input)
    order = keys.masked_fill(are_nan, math.inf).sort(dim, descending)[1]
    return order.gather(dim, are_nan.float().gather(dim, order).sort(dim, descending)[1])


@rewrite("searchsorted")
def _searchsorted(
    export: ExportInfo,
    sorted_sequence: Tensor,
    input: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    if sorter is not None:
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    length = fixed_length(export, sorted_sequence, -1)
    places = _places(sorted_sequence, input, right or side == "right", length)
    return places.int() if out_int32 else places


@rewrite("bucketize")
def _bucketize(
    export: ExportInfo, input: Any, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Any:
    """Count the boundaries below each value.

    TorchScript puts NaN into the first bucket, and torch into the last.
    """
    places = _places(boundaries, input, right, example_length(boundaries, 0))
    return places.int() if out_int32 else places


@rewrite("isin")
def _isin(
    export: ExportInfo, elements: Any, test_elements: Any, invert: bool = False, **hints: Any
) -> Any:
    """Find the values that would be sorted in among the others at two different places."""
    dtype = common_dtype(elements, test_elements)
    values, known = as_tensor(elements, dtype), as_tensor(test_elements, dtype).reshape(-1)
    length = example_length(known, 0)
    if length is not None and length <= _MAX_BOUNDARIES_COMPARED:
        found = (values.unsqueeze(-1) == known).long().sum(values.ndim) > 0
    else:
        spread = _places(known, values, True, None) - _places(known, values, False, None)
        found = (spread > 0) & ~is_nan(values)
    return ~found if invert else found


def _places(boundaries: Tensor, values: Any, right: bool, length: int | None) -> Tensor:
    """Count the boundaries that lie below each value, or with `right` not above it."""
    dtype = common_dtype(boundaries, values)
    dtype = dtype if dtype.is_floating_point else torch.int64
    boundaries, values = as_tensor(boundaries, dtype), as_tensor(values, dtype)
    if length is not None and length <= _MAX_BOUNDARIES_COMPARED:
        column = values.unsqueeze(-1)
        row = boundaries.unsqueeze(-2) if boundaries.ndim > 1 else boundaries
        # Both comparisons are false for NaN, which so lands behind the last boundary.
        is_before = column < row if right else (column < row) | (column == row)
        return (~is_before).long().sum(values.ndim)
    if boundaries.ndim > 1:
        return merged_places(boundaries, values, right)
    return merged_places(boundaries, values.reshape(-1), right).reshape(values.shape)


def merged_places(boundaries: Tensor, values: Tensor, right: bool) -> Tensor:
    """Count the boundaries ahead of each value, by sorting both together along the last axis."""
    last = values.ndim - 1

    def joined(of_boundaries: Tensor, of_values: Tensor) -> Tensor:
        # What comes first here stays first among equals.
        return torch.cat([of_boundaries, of_values] if right else [of_values, of_boundaries], last)

    order = stable_order(joined(boundaries, values), last)
    is_boundary = joined(
        torch.ones_like(boundaries, dtype=torch.int64), torch.zeros_like(values, dtype=torch.int64)
    )
    counts = is_boundary.scatter(last, order, is_boundary.gather(last, order).cumsum(last))
    own = torch.arange(values.size(last)) + (boundaries.size(last) if right else 0)
    return counts.index_select(last, own)


@rewrite("median")
def _median(export: ExportInfo, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median_of_all(input, skips_nan=False)
    return torch.return_types.median(_median_along(input, dim, keepdim, skips_nan=False))


@rewrite("nanmedian")
def _nanmedian(export: ExportInfo, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median_of_all(input, skips_nan=True)
    return torch.return_types.nanmedian(_median_along(input, dim, keepdim, skips_nan=True))


def _median_of_all(input: Tensor, skips_nan: bool) -> Tensor:
    """Return the median of all elements.

    One more element, which sorts last, is the NaN that torch gives for an empty selection.
    """
    values = input.reshape(-1)
    if not input.is_floating_point():
        return _median_along(values, 0, False, skips_nan)[0]
    rank = _middle_rank(values, 0, skips_nan)
    values = torch.nn.functional.pad(values, (0, 1), value=math.nan)
    return _picked(values, 0, stable_order(values, 0).gather(0, rank), False)[0]


def _median_along(input: Tensor, dim: int, keepdim: bool, skips_nan: bool) -> tuple[Tensor, Tensor]:
    if not input.ndim:
        return _itself(input)
    dim %= input.ndim
    index = stable_order(input, dim).gather(dim, _middle_rank(input, dim, skips_nan))
    return _picked(input, dim, index, keepdim)


def _middle_rank(input: Tensor, dim: int, skips_nan: bool) -> Tensor:
    """Return the rank of the lower middle number, or of the first NaN unless those are skipped."""
    numbers, nans = _counts(input, dim)
    middle = torch.div(numbers - numbers.sign(), 2, rounding_mode="trunc")
    return middle if skips_nan else torch.where(nans > 0, numbers, middle)


@rewrite("kthvalue")
def _kthvalue(
    export: ExportInfo, input: Tensor, k: Any, dim: int = -1, keepdim: bool = False
) -> Any:
    if not input.ndim:
        return torch.return_types.kthvalue(_itself(input))
    dim %= input.ndim
    index = stable_order(input, dim).index_select(dim, as_tensor(k - 1, torch.int64).reshape(1))
    return torch.return_types.kthvalue(_picked(input, dim, index, keepdim))


@rewrite("mode")
def _mode(export: ExportInfo, input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """Pick the end of the first longest run among the sorted values."""
    if not input.ndim:
        return torch.return_types.mode(_itself(input))
    dim %= input.ndim
    order, ranks = stable_order(input, dim), positions_along(input, dim)
    values = input.gather(dim, order)
    starts_run = ~(values == previous_along(values, dim)) | ~ranks.bool()
    run_lengths = ranks - last_marked(starts_run, dim)
    index = order.gather(dim, run_lengths.int().argmax(dim, keepdim=True))
    return torch.return_types.mode(_picked(input, dim, index, keepdim))


@rewrite("quantile")
def _quantile(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    return _quantiles(False, *args, **kwargs)


@rewrite("nanquantile")
def _nanquantile(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    return _quantiles(True, *args, **kwargs)


def _quantiles(
    skips_nan: bool,
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    """Interpolate the quantiles from the sorted values.

    The reduced axis goes to the front, where the axis of the quantiles takes its place.
    """
    is_whole = dim is None or not input.ndim
    values = input.reshape(-1) if dim is None or is_whole else input.movedim(dim % input.ndim, 0)
    q = as_tensor(q, input.dtype)
    numbers, nans = _counts(values, 0)
    last = (numbers - numbers.sign()).to(input.dtype)
    ranks = q.reshape(-1, *[1] * (values.ndim - 1)) * last
    if interpolation in ("lower", "higher", "nearest"):
        rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        ranks = rounding[interpolation](ranks)
    values = values.gather(0, stable_order(values, 0))
    result = values.gather(0, ranks.long())
    if interpolation in ("linear", "midpoint"):
        weight = ranks - ranks.floor() if interpolation == "linear" else torch.full_like(ranks, 0.5)
        above = values.gather(0, ranks.ceil().long())
        # As `lerp` does, this starts from the nearer end.
        gap = above - result
        result = torch.where(weight < 0.5, result + weight * gap, above - gap * (1 - weight))
    if not skips_nan:
        result = result.masked_fill(nans > 0, math.nan)
    if keepdim:
        for axis in range(input.ndim) if dim is None or is_whole else [dim % input.ndim]:
            result = result.unsqueeze(axis + 1)
    return result if q.ndim else result.select(0, 0)


def _counts(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Count the numbers and the NaNs along the axis."""
    is_number = input == input
    return is_number.long().sum(dim, keepdim=True), (~is_number).long().sum(dim, keepdim=True)


def _picked(input: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = input.gather(dim, index)
    return (values, index) if keepdim else (values.select(dim, 0), index.select(dim, 0))


def _itself(input: Tensor) -> tuple[Tensor, Tensor]:
    return input.clone(), torch.zeros_like(input, dtype=torch.int64)

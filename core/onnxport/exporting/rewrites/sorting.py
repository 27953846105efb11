"""Stable sorts, and searches in sorted values. TopK keeps equal elements in their order."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.operands import as_tensor, common_dtype, is_nan
from onnxport.exporting.rewrites.table import Target, rewrite

_MAX_BOUNDARIES_COMPARED = 512
"""With no more than these, comparing each value with each boundary is faster than a sort."""


@rewrite("sort", "a stable sort")
def _sort(
    target: Target, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    order = _argsort(target, input, dim, descending, stable)
    if order is NotImplemented:
        return order
    return torch.return_types.sort((input.gather(dim, order), order))


@rewrite("argsort", "a stable sort")
def _argsort(
    target: Target, input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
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
    target: Target,
    sorted_sequence: Tensor,
    input: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    if sorter is not None:
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    length = axes.fixed_length(target, sorted_sequence, -1)
    places = _places(sorted_sequence, input, right or side == "right", length)
    return places.int() if out_int32 else places


@rewrite("bucketize")
def _bucketize(
    target: Target, input: Any, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Any:
    """Count the boundaries below each value.

    TorchScript puts NaN into the first bucket, and torch into the last.
    """
    places = _places(boundaries, input, right, axes.example_length(boundaries, 0))
    return places.int() if out_int32 else places


@rewrite("isin")
def _isin(
    target: Target, elements: Any, test_elements: Any, invert: bool = False, **hints: Any
) -> Any:
    """Find the values that would be sorted in among the others at two different places."""
    dtype = common_dtype(elements, test_elements)
    values, known = as_tensor(elements, dtype), as_tensor(test_elements, dtype).reshape(-1)
    length = axes.example_length(known, 0)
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

"""Reductions into indexed places. The exporters lose all but one of the terms that share an index.

Sums become `scatter_add`, whose ScatterElements adds its terms one after another.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target, rewrite

_FIRST_OPSET_THAT_ADDS = 16
_DESCRIPTION = "sums over repeated indices"


@rewrite("index_add", _DESCRIPTION)
def _index_add(
    target: Target, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1
) -> Any:
    if not input.ndim or source.ndim != input.ndim:
        return NotImplemented
    dim %= input.ndim
    if not (isinstance(alpha, int | float) and alpha == 1):
        source = source * as_tensor(alpha, source.dtype)
    return _added(target, input, dim, _spread(index, dim, source), source)


@rewrite("index_put", _DESCRIPTION)
def _index_put(
    target: Target, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if not accumulate or not all(map(torch.is_tensor, indices)):
        return NotImplemented
    rows, rank = _row_numbers(input, indices)
    table = input.flatten(0, rank - 1)
    terms = as_tensor(values, input.dtype).expand_as(table[rows.unsqueeze(0)])
    added = _index_add(target, table, 0, rows, terms.flatten(0, rows.ndim))
    return added.reshape(input.shape)


@rewrite("put", _DESCRIPTION)
def _put(
    target: Target, input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    if not accumulate:
        return NotImplemented
    added = _index_put(target, input.reshape(-1), [index.reshape(-1)], source.reshape(-1), True)
    return added.reshape(input.shape)


@rewrite("scatter_add", _DESCRIPTION)
def _scatter_add(target: Target, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    is_right = target.exporter == "torchscript" and target.opset >= _FIRST_OPSET_THAT_ADDS
    if is_right or not input.ndim:
        return NotImplemented
    return _added(target, input, dim, index, _cropped(src, index))


@rewrite("scatter", _DESCRIPTION)
def _scatter(
    target: Target,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    value: Any = None,
    reduce: str | None = None,
) -> Any:
    if reduce is None or not input.ndim:
        return NotImplemented
    terms = as_tensor(value if src is None else src, input.dtype)
    terms = _cropped(terms, index) if terms.ndim else terms.expand_as(index)
    if reduce == "multiply":
        return input.scatter_reduce(dim, index, terms, "prod")
    return _added(target, input, dim, index, terms)


@rewrite("scatter_reduce", "reductions over repeated indices")
def _scatter_reduce(
    target: Target,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    """ScatterElements has no mean, and always includes what the input holds."""
    if not input.ndim:
        return NotImplemented
    terms = _cropped(src, index)
    if not include_self:
        # Each place that is written starts from a value that does not change its result.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce)
        start = terms if neutral is None else torch.full_like(terms, neutral)
        input = input.scatter(dim, index, start)
    if reduce not in ("sum", "mean"):
        return input.scatter_reduce(dim, index, terms, reduce)
    sums = _added(target, input, dim, index, terms)
    if reduce == "sum":
        return sums
    own = torch.full_like(input, int(include_self), dtype=torch.int64)
    counts = _added(target, own, dim, index, torch.ones_like(index, dtype=torch.int64))
    counts = as_tensor(counts.masked_fill(counts < 1, 1), input.dtype)
    return sums / counts if input.is_floating_point() else torch.floor_divide(sums, counts)


@rewrite("index_reduce", "reductions over repeated indices")
def _index_reduce(
    target: Target,
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not input.ndim or source.ndim != input.ndim:
        return NotImplemented
    return _scatter_reduce(target, input, dim, _spread(index, dim, source), source, *args, **kwargs)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """From one index for each slice along `dim` to one for each element."""
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return index.long().reshape(shape).expand_as(source)


def _cropped(source: Tensor, index: Tensor) -> Tensor:
    """torch ignores the part of the source that lies beyond the shape of the index."""
    positions = torch.ones_like(index).cumsum(0) - 1
    return source.gather(0, positions)


def _row_numbers(input: Tensor, indices: Any) -> tuple[Tensor, int]:
    """The indexed places as positions in the flattened leading axes, and how many those are."""
    is_mask = [index.dtype in (torch.bool, torch.uint8) for index in indices]
    rank = sum(index.ndim if mask else 1 for index, mask in zip(indices, is_mask, strict=True))
    sizes = input.shape[:rank]
    if any(is_mask):
        return torch.arange(math.prod(sizes)).reshape(sizes)[tuple(indices)], rank
    rows = torch.tensor(0)
    for index, size in zip(indices, sizes, strict=True):
        rows = rows * size + index.long() + (index < 0).long() * size
    return rows, rank


def _added(target: Target, input: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    """`scatter_add`, for an index and terms of the same shape."""
    if target.opset >= _FIRST_OPSET_THAT_ADDS or target.exporter == "dynamo":
        return input.scatter_add(dim, index, terms)
    input, index, terms = (tensor.transpose(0, dim) for tensor in (input, index, terms))
    return (input + _sums_by_sorting(input, index, terms)).transpose(0, dim)


def _sums_by_sorting(input: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """The sum for each place along axis 0, at opsets that can only overwrite.

    Sorted by index, the terms of one place form a run. Their sum is the running total at the end
    of that run less the total before it. float64 keeps the digits that this would cancel in
    float32, but a term that is not finite spoils the places after its own.
    """
    wide = torch.float64 if input.is_floating_point() else torch.int64
    index, order = index.sort(0)
    terms = terms.gather(0, order).to(wide)
    totals = terms.cumsum(0)
    edge = torch.full_like(index[:1], -1)
    places = torch.zeros_like(torch.cat([input[:1], input]), dtype=wide)

    def written_where_differs(neighbour: Tensor, values: Tensor) -> Tensor:
        # Every other term goes to an extra first place, which is dropped.
        return places.scatter(0, (index + 1) * (index != neighbour).long(), values)[1:]

    at_end = written_where_differs(torch.cat([index[1:], edge]), totals)
    before = written_where_differs(torch.cat([edge, index[:-1]]), totals - terms)
    return (at_end - before).to(input.dtype)

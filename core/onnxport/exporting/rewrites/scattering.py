"""Reductions into indexed places. The exporters lose all but one of the terms that share an index.

Sums become `scatter_add`, whose ScatterElements adds its terms one after another.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import (
    as_tensor,
    larger,
    last_marked,
    positions_along,
    smaller,
)
from onnxport.exporting.rewrites.reductions import doubling_steps
from onnxport.exporting.rewrites.sorting import stable_order
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_FIRST_OPSET_THAT_ADDS = 16
_DESCRIPTION = "sums over repeated indices"


@rewrite("index_add", _DESCRIPTION)
def _index_add(
    export: ExportInfo, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1
) -> Any:
    if not input.ndim or source.ndim != input.ndim:
        return NotImplemented
    dim %= input.ndim
    if not (isinstance(alpha, int | float) and alpha == 1):
        source = source * as_tensor(alpha, source.dtype)
    return _added(export, input, dim, _spread(index, dim, source), source)


@rewrite("index_put", _DESCRIPTION)
def _index_put(
    export: ExportInfo, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if not accumulate or not all(map(torch.is_tensor, indices)):
        return NotImplemented
    rows, rank = _row_numbers(input, indices)
    table = input.flatten(0, rank - 1)
    terms = as_tensor(values, input.dtype).expand_as(table[rows.unsqueeze(0)])
    added = _index_add(export, table, 0, rows, terms.flatten(0, rows.ndim))
    return added.reshape(input.shape)


@rewrite("put", _DESCRIPTION)
def _put(
    export: ExportInfo, input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    places, index, source = (tensor.reshape(-1) for tensor in (input, index, source))
    if accumulate:
        return _index_put(export, places, [index], source, True).reshape(input.shape)
    return places.scatter(0, _row_numbers(places, [index])[0], source).reshape(input.shape)


@rewrite("bincount", _DESCRIPTION, only="dynamo")
def _bincount(
    export: ExportInfo, input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Any:
    if weights is None:
        return NotImplemented
    weights = weights if weights.dtype == torch.float32 else weights.double()
    bins = torch.zeros_like(torch.bincount(input, minlength=minlength), dtype=weights.dtype)
    return _added(export, bins, 0, input.long(), weights)


@rewrite("scatter_add", _DESCRIPTION)
def _scatter_add(export: ExportInfo, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    is_right = export.exporter == "torchscript" and export.opset >= _FIRST_OPSET_THAT_ADDS
    if is_right or not input.ndim:
        return NotImplemented
    return _added(export, input, dim, index, _cropped(src, index))


@rewrite("scatter", _DESCRIPTION)
def _scatter(
    export: ExportInfo,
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
        return _combined(export, input, dim, index, terms, "prod")
    return _added(export, input, dim, index, terms)


@rewrite("scatter_reduce", "reductions over repeated indices")
def _scatter_reduce(
    export: ExportInfo,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    """Add the mean and `include_self=False` to what ScatterElements can do.

    ScatterElements has no mean, and always includes what the input holds.
    """
    if not input.ndim:
        return NotImplemented
    terms = _cropped(src, index)
    if not include_self:
        # Each place that is written starts from a value that does not change its result.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce)
        start = terms if neutral is None else torch.full_like(terms, neutral)
        input = input.scatter(dim, index, start)
    if reduce not in ("sum", "mean"):
        return _combined(export, input, dim, index, terms, reduce)
    sums = _added(export, input, dim, index, terms)
    if reduce == "sum":
        return sums
    own = torch.full_like(input, int(include_self), dtype=torch.int64)
    counts = _added(export, own, dim, index, torch.ones_like(index, dtype=torch.int64))
    counts = as_tensor(counts.masked_fill(counts < 1, 1), input.dtype)
    return sums / counts if input.is_floating_point() else torch.floor_divide(sums, counts)


@rewrite("index_reduce", "reductions over repeated indices")
def index_reduce(
    export: ExportInfo,
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not input.ndim or source.ndim != input.ndim:
        return NotImplemented
    return _scatter_reduce(export, input, dim, _spread(index, dim, source), source, *args, **kwargs)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """Expand one index for each slice along `dim` to one for each element."""
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return index.long().reshape(shape).expand_as(source)


def _cropped(source: Tensor, index: Tensor) -> Tensor:
    """Drop the part of the source that lies beyond the shape of the index, as torch does."""
    positions = torch.ones_like(index).cumsum(0) - 1
    return source.gather(0, positions)


def _row_numbers(input: Tensor, indices: Any) -> tuple[Tensor, int]:
    """Return the indexed places as positions in the flattened leading axes, and their rank."""
    is_mask = [index.dtype in (torch.bool, torch.uint8) for index in indices]
    rank = sum(index.ndim if mask else 1 for index, mask in zip(indices, is_mask, strict=True))
    sizes = input.shape[:rank]
    if any(is_mask):
        return torch.arange(math.prod(sizes)).reshape(sizes)[tuple(indices)], rank
    rows = torch.tensor(0)
    for index, size in zip(indices, sizes, strict=True):
        rows = rows * size + index.long() + (index < 0).long() * size
    return rows, rank


def _added(export: ExportInfo, input: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    """Compute `scatter_add` at any opset, for an index and terms of the same shape."""
    if export.opset >= _FIRST_OPSET_THAT_ADDS or export.exporter == "dynamo":
        return input.scatter_add(dim, index, terms)
    input, index, terms = (tensor.transpose(0, dim) for tensor in (input, index, terms))
    return (input + _sums_by_sorting(input, index, terms)).transpose(0, dim)


def _combined(
    export: ExportInfo, input: Tensor, dim: int, index: Tensor, terms: Tensor, reduce: str
) -> Tensor:
    """Compute `scatter_reduce` for a product or an extreme. The index has the terms' shape."""
    if export.opset >= _FIRST_OPSET_THAT_ADDS or export.exporter == "dynamo":
        result = input.scatter_reduce(dim, index, terms, reduce)
        if reduce == "prod" or not input.is_floating_point():
            return result
        # ONNX Runtime's extremes skip NaN, so it is added afterwards.
        return result.scatter_add(dim, index, terms.masked_fill(terms == terms, 0.0))
    input, index, terms = (tensor.transpose(0, dim) for tensor in (input, index, terms))
    if reduce == "prod":
        result = input * _products_by_sorting(input, index, terms)
    else:
        pick = larger if reduce == "amax" else smaller
        result = pick(export, input, _extremes_by_sorting(input, index, terms, reduce))
    return result.transpose(0, dim)


def _sums_by_sorting(input: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """Return the sum for each place along axis 0, at opsets that can only overwrite.

    Sorted by index, the terms of one place form a run. Their sum is the running total at the end
    of that run less the total before it. float64 keeps the digits that this would cancel in
    float32.
    """
    wide = torch.float64 if input.is_floating_point() else torch.int64
    zeros = torch.zeros_like(input, dtype=wide)
    index, terms = _sorted_by_index(index, terms.to(wide))
    finite = terms.masked_fill(~(terms.abs() < math.inf), 0) if wide.is_floating_point else terms
    totals = finite.cumsum(0)
    sums = _written(zeros, index, totals, _ends_run(index))
    sums = sums - _written(zeros, index, totals - finite, _starts_run(index))
    if wide.is_floating_point:
        # These would spoil every later total, so they go straight to their place. NaN counts as
        # both infinities, whose sum it is.
        infinities = torch.full_like(terms, math.inf)
        sums = sums + _written(zeros, index, infinities, ~(terms < math.inf))
        sums = sums - _written(zeros, index, infinities, ~(terms > -math.inf))
    return sums.to(input.dtype)


def _extremes_by_sorting(input: Tensor, index: Tensor, terms: Tensor, reduce: str) -> Tensor:
    """Return the extreme for each place along axis 0, at opsets that can only overwrite.

    Sorted by value and then by index, each run ends in its extreme, or in NaN if it has one.
    """
    order = stable_order(terms if reduce == "amax" else -terms, 0)
    index, terms = _sorted_by_index(index.gather(0, order), terms.gather(0, order))
    return _written(input, index, terms, _ends_run(index))


def _products_by_sorting(input: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """Return the product for each place, as a running product within each run of equal indices."""
    index, products = _sorted_by_index(index, terms)
    preceding = positions_along(index, 0) - last_marked(_starts_run(index), 0)
    for step, earlier in enumerate(doubling_steps(index, 0, None)):
        products = products * products.index_select(0, earlier).masked_fill(preceding < 2**step, 1)
    return _written(torch.ones_like(input), index, products, _ends_run(index))


def _sorted_by_index(index: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    order = stable_order(index, 0)
    return index.gather(0, order), terms.gather(0, order)


def _starts_run(index: Tensor) -> Tensor:
    return index != torch.cat([torch.full_like(index[:1], -1), index[:-1]])


def _ends_run(index: Tensor) -> Tensor:
    return index != torch.cat([index[1:], torch.full_like(index[:1], -1)])


def _written(places: Tensor, index: Tensor, values: Tensor, is_written: Tensor) -> Tensor:
    """Scatter those values that `is_written` marks.

    Every other value goes to an extra first place, which is dropped.
    """
    return torch.cat([places[:1], places]).scatter(0, (index + 1) * is_written.long(), values)[1:]

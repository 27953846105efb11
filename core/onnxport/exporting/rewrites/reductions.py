"""Reductions, distances, covariances, and the running totals of which ONNX has only the sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import (
    as_float,
    as_floats,
    as_tensor,
    fixed_length,
    is_nan,
    larger,
    last_marked,
    positions_along,
    previous_positions,
    reduced_dims,
    smaller,
    with_fixed_lengths,
)
from onnxport.exporting.rewrites.sorting import merged_places
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_LONGEST_AXIS = 2**31
Combine = Callable[[Tensor, Tensor], Tensor]


@rewrite("mean", "the mean of a selection")
def _mean(
    export: ExportInfo, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """Divide the sum by the count, where the tensor may be empty.

    The mean of nothing is NaN in torch, and zero in ONNX Runtime.
    """
    if not export.selections.may_be_empty(input) or not input.ndim:
        return NotImplemented
    input, dims = as_tensor(input, dtype or input.dtype), reduced_dims(input, dim)
    return (_sum(input, dims, keepdim) / _count(input, dims, keepdim)).to(input.dtype)


@rewrite("var_mean", "the variance of a selection")
def _var_mean(
    export: ExportInfo,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    if not export.selections.may_be_empty(input) or not input.ndim:
        return NotImplemented
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 0 if unbiased is False else 1
    dims = reduced_dims(input, dim)
    squares = (input - _mean(export, input, dims, keepdim=True)) ** 2
    variance = _sum(squares, dims, keepdim) / (_count(input, dims, keepdim) - correction).relu()
    return variance.to(input.dtype), _mean(export, input, dims, keepdim)


@rewrite("std_mean", "the variance of a selection")
def _std_mean(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(export, *args, **kwargs)
    return both if both is NotImplemented else (both[0].sqrt(), both[1])


@rewrite("var", "the variance of a selection")
def _var(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(export, *args, **kwargs)
    return both if both is NotImplemented else both[0]


@rewrite("std", "the variance of a selection")
def _std(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    variance = _var(export, *args, **kwargs)
    return variance if variance is NotImplemented else variance.sqrt()


@rewrite("nansum", only="torchscript")
def _nansum(
    export: ExportInfo, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    numbers = input.masked_fill(is_nan(input), 0) if input.is_floating_point() else input
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    numbers = as_tensor(numbers, dtype)
    return numbers.sum(reduced_dims(input, dim), keepdim) if input.ndim else numbers


@rewrite("nanmean", only="torchscript")
def _nanmean(
    export: ExportInfo, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    wide = torch.promote_types(dtype or input.dtype, torch.float32)
    total = _nansum(export, input, dim, keepdim, wide)
    count = _nansum(export, input == input, dim, keepdim)
    return as_tensor(total / count.to(wide), dtype or input.dtype)


def _sum(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Sum in at least float32, since a sum overflows float16 long before a mean does."""
    return as_tensor(input, torch.promote_types(input.dtype, torch.float32)).sum(dims, keepdim)


def _count(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Count the reduced elements without the shape, which would read a length into Python."""
    return torch.ones_like(input, dtype=torch.int64).sum(dims, keepdim).float()


@rewrite("cosine_similarity")
def _cosine_similarity(
    export: ExportInfo, input: Tensor, other: Tensor, dim: int = 1, eps: float = 1e-8
) -> Any:
    """Keep each norm above `eps`, as torch does. The exporters limit only their product."""
    input, other = as_floats(input, other)
    # An axis that is broadcast counts towards the norm as often as it is repeated.
    input, other = input + torch.zeros_like(other), other + torch.zeros_like(input)
    input, other = (functional.normalize(tensor, dim=dim, eps=eps) for tensor in (input, other))
    return (input * other).sum(dim)


@rewrite("pairwise_distance")
def _pairwise_distance(
    export: ExportInfo,
    input: Tensor,
    other: Tensor,
    p: float = 2.0,
    eps: float = 1e-6,
    keepdim: bool = False,
) -> Any:
    """Take the norm of the differences.

    TorchScript leaves `eps` out of the differences, and does not take their absolute values.
    """
    return torch.linalg.vector_norm(as_float(input - other + eps), p, -1, keepdim)


@rewrite("cdist")
def _cdist(
    export: ExportInfo, input: Tensor, other: Tensor, p: float = 2.0, compute_mode: Any = None
) -> Any:
    """Take the norm of the differences, unless `p` is 2.

    TorchScript takes no absolute values, which only squares can do without.
    """
    if p == 2:
        return NotImplemented
    return torch.linalg.vector_norm(input.unsqueeze(-2) - other.unsqueeze(-3), p, -1)


@rewrite("pdist")
def _pdist(export: ExportInfo, input: Tensor, p: float = 2.0) -> Any:
    """List the pairs by arithmetic, since no exporter knows the length of a `nonzero`."""
    size = input.size(0)
    rows, pairs = torch.arange(size), torch.arange(size * (size - 1) // 2)
    ends = (size - 1 - rows).cumsum(0)
    first = merged_places(ends, pairs, right=True)
    second = pairs - ends.index_select(0, first) + size
    differences = input.index_select(0, first) - input.index_select(0, second)
    return torch.linalg.vector_norm(differences, p, 1)


@rewrite("cumsum", "cumsum of booleans")
def _cumsum(export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Sum as int64, since CumSum takes neither booleans nor small integers."""
    if input.dtype not in (torch.bool, torch.uint8, torch.int8, torch.int16):
        return NotImplemented
    return input.long().cumsum(*args, **kwargs)


@rewrite("any", "any and all of numbers", only="torchscript")
def _any(export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Turn numbers into booleans first.

    The exporter asks whether the sum as integers is positive, and so misses 0.5 and -1.
    """
    return _on_truth_values(torch.any, input, *args, **kwargs)


@rewrite("all", "any and all of numbers", only="torchscript")
def _all(export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _on_truth_values(torch.all, input, *args, **kwargs)


def _on_truth_values(reduce: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dtype == torch.bool:
        return NotImplemented
    result = reduce(input.bool(), *args, **kwargs)
    # torch answers in bytes if it is given bytes.
    return result.byte() if input.dtype == torch.uint8 else result


@rewrite("max", "max of booleans")
def _max(export: ExportInfo, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Take the maximum of booleans as integers.

    ArgMax takes no booleans, though models use it to find the first true value.
    """
    if input.dtype != torch.bool or not isinstance(dim, int):
        return NotImplemented
    values, indices = input.int().max(dim, *args, **kwargs)
    return torch.return_types.max((values.bool(), indices))


@rewrite("cov")
def _cov(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    return _covariances(*args, **kwargs).squeeze()


@rewrite("corrcoef")
def _corrcoef(export: ExportInfo, input: Tensor) -> Any:
    matrix = _covariances(input)
    deviations = matrix.gather(1, torch.arange(matrix.size(0))[:, None]).sqrt()
    return (matrix / deviations / deviations.transpose(0, 1)).clamp(-1, 1).squeeze()


def _covariances(
    input: Tensor,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Compute the covariance matrix without reading values into Python, as torch's code does."""
    rows = as_float(input if input.ndim == 2 else input.reshape(1, -1))
    weights = torch.ones_like(rows[0])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(rows.dtype)
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return centred @ (centred * weights).transpose(0, 1) / (total - lost).relu()


@rewrite("cumprod")
def _cumprod(export: ExportInfo, input: Tensor, dim: int, dtype: Any = None) -> Any:
    """Sum the logarithms in float64, which rounds to the same float32 as the product does."""
    input = as_tensor(input, dtype or (input.dtype if input.is_floating_point() else torch.int64))
    if not input.ndim:
        return input.clone()
    if input.dtype == torch.float64 or not input.is_floating_point():
        return _scan_from(export, 1, input, dim, torch.mul)
    magnitudes = input.double().abs().log().cumsum(dim).exp().to(input.dtype)
    is_negative = (input < 0).long().cumsum(dim).remainder(2).bool()
    return torch.where(is_negative, -magnitudes, magnitudes)


@rewrite("linalg_vander", "a Vandermonde matrix")
def _vander(export: ExportInfo, input: Tensor, N: int | None = None) -> Any:
    factors = input.unsqueeze(-1).expand(*input.shape, input.size(-1) if N is None else N)
    return _cumprod(export, factors.masked_fill(~positions_along(factors, -1).bool(), 1), -1)


@rewrite("cummax")
def _cummax(export: ExportInfo, input: Tensor, dim: int) -> Any:
    return torch.return_types.cummax(_running_extreme(export, input, dim, larger))


@rewrite("cummin")
def _cummin(export: ExportInfo, input: Tensor, dim: int) -> Any:
    return torch.return_types.cummin(_running_extreme(export, input, dim, smaller))


@rewrite("logcumsumexp")
def _logcumsumexp(export: ExportInfo, input: Tensor, dim: int) -> Any:
    """Combine the terms in pairs.

    dynamo subtracts the maximum of the whole axis, after which the early terms underflow.
    """
    return _scan_from(export, -math.inf, input, dim, _log_sum) if input.ndim else input.clone()


def _log_sum(first: Tensor, second: Tensor) -> Tensor:
    high, low = torch.maximum(first, second), torch.minimum(first, second)
    # The difference of equal infinities would be NaN.
    return high + torch.nn.functional.softplus((low - high).masked_fill(low == high, 0.0))


def _running_extreme(
    export: ExportInfo, input: Tensor, dim: int, pick: Any
) -> tuple[Tensor, Tensor]:
    if not input.ndim:
        return input.clone(), torch.zeros_like(input, dtype=torch.int64)
    numbers = input if input.is_floating_point() else as_tensor(input, torch.int64)
    length = fixed_length(export, numbers, dim)
    extremes = with_fixed_lengths(numbers, dim) if length else numbers
    for earlier in doubling_steps(extremes, dim, length):
        extremes = pick(export, extremes, extremes.index_select(dim, earlier))
    # torch gives the position of the latest element that equals the extreme.
    indices = last_marked((numbers == extremes) | is_nan(numbers), dim)
    return as_tensor(extremes, input.dtype), indices


def _scan_from(
    export: ExportInfo, neutral: float, input: Tensor, dim: int, combine: Combine
) -> Tensor:
    """Return the running totals under `combine`.

    The neutral element goes in front, where the steps that reach too far back end up.
    """
    length = fixed_length(export, input, dim)
    input = with_fixed_lengths(input, dim) if length else input
    later_axes = (0, 0) * (input.ndim - 1 - dim % input.ndim)
    totals = torch.nn.functional.pad(input, (*later_axes, 1, 0), value=neutral)
    for earlier in doubling_steps(totals, dim, length):
        totals = combine(totals, totals.index_select(dim, earlier))
    return totals.index_select(dim, torch.arange(input.size(dim)) + 1)


def doubling_steps(tensor: Tensor, dim: int, length: int | None) -> Iterator[Tensor]:
    """Yield the positions 1, 2, 4 and so on before each one, or 0 where there are none.

    Combining each element with these in turn takes in all that precede it, in linear memory. An
    axis of unknown length gets enough steps for any tensor.
    """
    earlier = previous_positions(tensor, dim)
    for _ in range(((length or _LONGEST_AXIS) - 1).bit_length()):
        yield earlier
        earlier = earlier.index_select(0, earlier)

"""Running products, extremes and log-sums. ONNX has only the running sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.operands import as_tensor, is_nan, larger, smaller
from onnxport.exporting.rewrites.table import Target, rewrite

_LONGEST_AXIS = 2**31
Combine = Callable[[Tensor, Tensor], Tensor]


@rewrite("cumprod")
def _cumprod(target: Target, input: Tensor, dim: int, dtype: Any = None) -> Any:
    """Sum the logarithms in float64, which rounds to the same float32 as the product does."""
    input = as_tensor(input, dtype or (input.dtype if input.is_floating_point() else torch.int64))
    if not input.ndim:
        return input.clone()
    if input.dtype == torch.float64 or not input.is_floating_point():
        return _scan_from(target, 1, input, dim, torch.mul)
    magnitudes = input.double().abs().log().cumsum(dim).exp().to(input.dtype)
    is_negative = (input < 0).long().cumsum(dim).remainder(2).bool()
    return torch.where(is_negative, -magnitudes, magnitudes)


@rewrite("linalg_vander", "a Vandermonde matrix")
def _vander(target: Target, input: Tensor, N: int | None = None) -> Any:
    factors = input.unsqueeze(-1).expand(*input.shape, input.size(-1) if N is None else N)
    return _cumprod(target, factors.masked_fill(~axes.positions(factors, -1).bool(), 1), -1)


@rewrite("cummax")
def _cummax(target: Target, input: Tensor, dim: int) -> Any:
    return torch.return_types.cummax(_running_extreme(target, input, dim, larger))


@rewrite("cummin")
def _cummin(target: Target, input: Tensor, dim: int) -> Any:
    return torch.return_types.cummin(_running_extreme(target, input, dim, smaller))


@rewrite("logcumsumexp")
def _logcumsumexp(target: Target, input: Tensor, dim: int) -> Any:
    """Combine the terms in pairs.

    dynamo subtracts the maximum of the whole axis, after which the early terms underflow.
    """
    return _scan_from(target, -math.inf, input, dim, _log_sum) if input.ndim else input.clone()


def _log_sum(first: Tensor, second: Tensor) -> Tensor:
    high, low = torch.maximum(first, second), torch.minimum(first, second)
    # The difference of equal infinities would be NaN.
    return high + torch.nn.functional.softplus((low - high).masked_fill(low == high, 0.0))


def _running_extreme(target: Target, input: Tensor, dim: int, pick: Any) -> tuple[Tensor, Tensor]:
    if not input.ndim:
        return input.clone(), torch.zeros_like(input, dtype=torch.int64)
    numbers = input if input.is_floating_point() else as_tensor(input, torch.int64)
    length = axes.fixed_length(target, numbers, dim)
    extremes = axes.pinned(numbers, dim) if length else numbers
    for earlier in doubling_steps(extremes, dim, length):
        extremes = pick(target, extremes, extremes.index_select(dim, earlier))
    # torch gives the position of the latest element that equals the extreme.
    indices = axes.last_marked((numbers == extremes) | is_nan(numbers), dim)
    return as_tensor(extremes, input.dtype), indices


def _scan_from(target: Target, neutral: float, input: Tensor, dim: int, combine: Combine) -> Tensor:
    """Return the running totals under `combine`.

    The neutral element goes in front, where the steps that reach too far back end up.
    """
    length = axes.fixed_length(target, input, dim)
    input = axes.pinned(input, dim) if length else input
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
    earlier = axes.step_back(tensor, dim)
    for _ in range(((length or _LONGEST_AXIS) - 1).bit_length()):
        yield earlier
        earlier = earlier.index_select(0, earlier)

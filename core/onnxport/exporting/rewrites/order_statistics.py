"""Medians, quantiles and their kin, each picked from the sorted values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.sorting import stable_order
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("median")
def _median(target: Target, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median_of_all(input, skips_nan=False)
    return torch.return_types.median(_median_along(input, dim, keepdim, skips_nan=False))


@rewrite("nanmedian")
def _nanmedian(target: Target, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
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
def _kthvalue(target: Target, input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    if not input.ndim:
        return torch.return_types.kthvalue(_itself(input))
    dim %= input.ndim
    index = stable_order(input, dim).index_select(dim, as_tensor(k - 1, torch.int64).reshape(1))
    return torch.return_types.kthvalue(_picked(input, dim, index, keepdim))


@rewrite("mode")
def _mode(target: Target, input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """Pick the end of the first longest run among the sorted values."""
    if not input.ndim:
        return torch.return_types.mode(_itself(input))
    dim %= input.ndim
    order, ranks = stable_order(input, dim), axes.positions(input, dim)
    values = input.gather(dim, order)
    starts_run = ~(values == axes.previous(values, dim)) | ~ranks.bool()
    run_lengths = ranks - axes.last_marked(starts_run, dim)
    index = order.gather(dim, run_lengths.int().argmax(dim, keepdim=True))
    return torch.return_types.mode(_picked(input, dim, index, keepdim))


@rewrite("quantile")
def _quantile(target: Target, *args: Any, **kwargs: Any) -> Any:
    return _quantiles(False, *args, **kwargs)


@rewrite("nanquantile")
def _nanquantile(target: Target, *args: Any, **kwargs: Any) -> Any:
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

"""Reductions of empty selections, of tiny values and of booleans."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import as_float, as_floats, as_tensor, reduced_dims
from onnxport.exporting.rewrites.sorting import merged_places
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("mean", "the mean of a selection")
def _mean(
    target: Target, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """Divide the sum by the count, where the tensor may be empty.

    The mean of nothing is NaN in torch, and zero in ONNX Runtime.
    """
    if not target.selections.may_be_empty(input) or not input.ndim:
        return NotImplemented
    input, dims = as_tensor(input, dtype or input.dtype), reduced_dims(input, dim)
    return (_sum(input, dims, keepdim) / _count(input, dims, keepdim)).to(input.dtype)


@rewrite("var_mean", "the variance of a selection")
def _var_mean(
    target: Target,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    if not target.selections.may_be_empty(input) or not input.ndim:
        return NotImplemented
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 0 if unbiased is False else 1
    dims = reduced_dims(input, dim)
    squares = (input - _mean(target, input, dims, keepdim=True)) ** 2
    variance = _sum(squares, dims, keepdim) / (_count(input, dims, keepdim) - correction).relu()
    return variance.to(input.dtype), _mean(target, input, dims, keepdim)


@rewrite("std_mean", "the variance of a selection")
def _std_mean(target: Target, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(target, *args, **kwargs)
    return both if both is NotImplemented else (both[0].sqrt(), both[1])


@rewrite("var", "the variance of a selection")
def _var(target: Target, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(target, *args, **kwargs)
    return both if both is NotImplemented else both[0]


@rewrite("std", "the variance of a selection")
def _std(target: Target, *args: Any, **kwargs: Any) -> Any:
    variance = _var(target, *args, **kwargs)
    return variance if variance is NotImplemented else variance.sqrt()


def _sum(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Sum in at least float32, since a sum overflows float16 long before a mean does."""
    return as_tensor(input, torch.promote_types(input.dtype, torch.float32)).sum(dims, keepdim)


def _count(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Count the reduced elements without the shape, which would read a length into Python."""
    return torch.ones_like(input, dtype=torch.int64).sum(dims, keepdim).float()


@rewrite("cosine_similarity")
def _cosine_similarity(
    target: Target, input: Tensor, other: Tensor, dim: int = 1, eps: float = 1e-8
) -> Any:
    """Keep each norm above `eps`, as torch does. The exporters limit only their product."""
    input, other = as_floats(input, other)
    # An axis that is broadcast counts towards the norm as often as it is repeated.
    input, other = input + torch.zeros_like(other), other + torch.zeros_like(input)
    input, other = (functional.normalize(tensor, dim=dim, eps=eps) for tensor in (input, other))
    return (input * other).sum(dim)


@rewrite("pairwise_distance")
def _pairwise_distance(
    target: Target,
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
    target: Target, input: Tensor, other: Tensor, p: float = 2.0, compute_mode: Any = None
) -> Any:
    """Take the norm of the differences, unless `p` is 2.

    TorchScript takes no absolute values, which only squares can do without.
    """
    if p == 2:
        return NotImplemented
    return torch.linalg.vector_norm(input.unsqueeze(-2) - other.unsqueeze(-3), p, -1)


@rewrite("pdist")
def _pdist(target: Target, input: Tensor, p: float = 2.0) -> Any:
    """List the pairs by arithmetic, since no exporter knows the length of a `nonzero`."""
    size = input.size(0)
    rows, pairs = torch.arange(size), torch.arange(size * (size - 1) // 2)
    ends = (size - 1 - rows).cumsum(0)
    first = merged_places(ends, pairs, right=True)
    second = pairs - ends.index_select(0, first) + size
    differences = input.index_select(0, first) - input.index_select(0, second)
    return torch.linalg.vector_norm(differences, p, 1)


@rewrite("cumsum", "cumsum of booleans")
def _cumsum(target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Sum as int64, since CumSum takes neither booleans nor small integers."""
    if input.dtype not in (torch.bool, torch.uint8, torch.int8, torch.int16):
        return NotImplemented
    return input.long().cumsum(*args, **kwargs)


@rewrite("any", "any and all of numbers", only="torchscript")
def _any(target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Turn numbers into booleans first.

    The exporter asks whether the sum as integers is positive, and so misses 0.5 and -1.
    """
    return _on_truth_values(torch.any, input, *args, **kwargs)


@rewrite("all", "any and all of numbers", only="torchscript")
def _all(target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _on_truth_values(torch.all, input, *args, **kwargs)


def _on_truth_values(reduce: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dtype == torch.bool:
        return NotImplemented
    result = reduce(input.bool(), *args, **kwargs)
    # torch answers in bytes if it is given bytes.
    return result.byte() if input.dtype == torch.uint8 else result


@rewrite("max", "max of booleans")
def _max(target: Target, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Take the maximum of booleans as integers.

    ArgMax takes no booleans, though models use it to find the first true value.
    """
    if input.dtype != torch.bool or not isinstance(dim, int):
        return NotImplemented
    values, indices = input.int().max(dim, *args, **kwargs)
    return torch.return_types.max((values.bool(), indices))

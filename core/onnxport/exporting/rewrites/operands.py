"""Brings the arguments of a call into the form that a rewrite computes with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.table import Target

_FIRST_OPSET_WITH_INTEGER_MAX = 12


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    """Convert a tensor, a number or a symbolic size into a tensor of this dtype."""
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else value.to(dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return torch.scalar_tensor(value, dtype=dtype)
    return torch.tensor(value, dtype=dtype)


def common_dtype(first: Any, second: Any) -> torch.dtype:
    """Return the dtype in which torch computes with both."""
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0}
    return torch.result_type(*(stand_ins.get(type(value), value) for value in (first, second)))


def as_float(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def as_floats(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    dtype = common_dtype(first, second)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return as_tensor(first, dtype), as_tensor(second, dtype)


def reduced_dims(tensor: Tensor, dim: Any) -> list[int]:
    """Return the axes that the `dim` of a reduction names. None and an empty list mean all."""
    dims = [dim] if isinstance(dim, int) else list(dim or range(tensor.ndim))
    return [index % tensor.ndim for index in dims] if tensor.ndim else []


def is_nan(tensor: Tensor) -> Tensor:
    """Mark each NaN, also in the dtypes that IsNaN does not take."""
    return ~(tensor == tensor)


def larger(target: Target, first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() or target.opset >= _FIRST_OPSET_WITH_INTEGER_MAX:
        return torch.maximum(first, second)
    return torch.where(first > second, first, second)


def smaller(target: Target, first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() or target.opset >= _FIRST_OPSET_WITH_INTEGER_MAX:
        return torch.minimum(first, second)
    return torch.where(first < second, first, second)


def for_each_axis(value: Any, rank: int) -> list[Any]:
    """Expand an option such as a stride, which may be given once for all axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * rank if len(values) == 1 else values

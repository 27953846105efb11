"""Helpers for writing rewrites: converting operands, and working along an axis of any length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.table import ExportInfo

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


def larger(export: ExportInfo, first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() or export.opset >= _FIRST_OPSET_WITH_INTEGER_MAX:
        return torch.maximum(first, second)
    return torch.where(first > second, first, second)


def smaller(export: ExportInfo, first: Tensor, second: Tensor) -> Tensor:
    if first.is_floating_point() or export.opset >= _FIRST_OPSET_WITH_INTEGER_MAX:
        return torch.minimum(first, second)
    return torch.where(first < second, first, second)


def for_each_axis(value: Any, rank: int) -> list[Any]:
    """Expand an option such as a stride, which may be given once for all axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * rank if len(values) == 1 else values


def example_shape(tensor: Tensor) -> tuple[Any, ...]:
    """Return the shape in this run, without a trace recording that it was read."""
    with untraced():
        return tuple(tensor.shape)


def example_int(size: Any) -> int:
    """Return a size as an int, without a trace recording that it was read."""
    with untraced():
        return int(size)


def example_length(tensor: Tensor, dim: int) -> int | None:
    """Return an axis's length in this run, or None where `torch.export` keeps it symbolic."""
    length = example_shape(tensor)[dim]
    return int(length) if isinstance(length, int) else None


def fixed_length(export: ExportInfo, tensor: Tensor, dim: int) -> int | None:
    """Return the length if it is the same for every input, or else None.

    `torch.export` knows. A trace does not, so there it is a guess: a graph that is only right at
    that length has to take the tensor through `with_fixed_lengths`.
    """
    may_vary = dim % tensor.ndim == 0 or not export.has_fixed_sizes(tensor)
    return None if export.exporter == "torchscript" and may_vary else example_length(tensor, dim)


def with_fixed_lengths(tensor: Tensor, *dims: int) -> Tensor:
    """Return the same tensor, in a graph that fails if one of these axes has another length."""
    shape: list[Any] = list(tensor.shape)
    for dim in dims:
        shape[dim] = example_length(tensor, dim)
    return tensor.reshape(shape)


def positions_along(tensor: Tensor, dim: int) -> Tensor:
    """Return each element's position along the axis, in a shape that broadcasts with it."""
    trailing = [1] * (tensor.ndim - 1 - dim % tensor.ndim)
    return torch.arange(tensor.size(dim)).reshape(-1, *trailing)


def last_marked(marks: Tensor, dim: int) -> Tensor:
    """Return for each element, the position of the last mark up to it.

    The first element is marked.
    """
    numbers = marks.long().cumsum(dim)
    everywhere = positions_along(marks, dim).expand_as(marks)
    # The position of the n-th mark goes to place n, and all others to place 0, which nobody reads.
    places = torch.zeros_like(torch.cat([numbers.narrow(dim, 0, 1), numbers], dim))
    return places.scatter(dim, numbers * marks.long(), everywhere).gather(dim, numbers)


def previous_along(tensor: Tensor, dim: int) -> Tensor:
    """Return each element's predecessor. The first element stands for its own."""
    return tensor.index_select(dim, previous_positions(tensor, dim))


def previous_positions(tensor: Tensor, dim: int) -> Tensor:
    """Return 0, 0, 1, 2 and so on, as long as the axis."""
    index = torch.arange(tensor.size(dim))
    return index - index.sign()


def is_constant_size(size: Any, value: int) -> bool:
    """Return whether a size is the constant `value`.

    A dynamic size is not compared, since the exporter would then assume the answer.
    """
    return isinstance(size, int) and size == value


def is_computed(*numbers: Any) -> bool:
    """Return whether any of these numbers is a size, and so may differ from input to input."""
    return any(isinstance(number, Tensor | torch.SymInt | torch.SymFloat) for number in numbers)

"""Copies and changes of shape that an exporter freezes or complicates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("data", ".data")
def _data(target: Target, input: Tensor) -> Any:
    """An exporter takes the result of `.data` for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.detach()


@rewrite("__deepcopy__", "a deep copy of a tensor")
def _deepcopy(target: Target, input: Tensor, memo: Any) -> Any:
    """An exporter takes a deep copy for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.clone()


@rewrite("squeeze", only="torchscript")
def _squeeze(target: Target, input: Tensor, dim: Any = None, *more_dims: int) -> Any:
    """The exporter would add an If that tests whether the axis has the size 1."""
    dims = [dim, *more_dims] if isinstance(dim, int) else dim
    if not isinstance(dims, list | tuple) or not input.ndim:
        return NotImplemented
    with untraced():
        shape = tuple(input.shape)
    positions = sorted({index % input.ndim for index in dims})
    if any(shape[position] != 1 for position in positions):
        # It may be a dynamic axis that is 1 for other inputs, and then the If is needed.
        return NotImplemented
    for position in reversed(positions):
        input = input.select(position, 0)
    return input


@rewrite("unflatten", only="torchscript")
def _unflatten(target: Target, input: Tensor, dim: int, sizes: Any) -> Any:
    """The exporter has no translation below opset 13, and its own loses dynamic sizes."""
    if not isinstance(dim, int):
        return NotImplemented
    shape, position = list(input.shape), dim % input.ndim
    return input.reshape(*shape[:position], *sizes, *shape[position + 1 :])


@rewrite("masked_select", "masked_select with a larger mask")
def _masked_select(target: Target, input: Tensor, mask: Tensor) -> Any:
    """The exporters broadcast the mask to the input, but not the input to the mask."""
    with untraced():
        pairs = zip(reversed(input.shape), reversed(mask.shape), strict=False)
        grows = mask.ndim > input.ndim or any(_is_one(a) and not _is_one(b) for a, b in pairs)
    return torch.masked_select(*torch.broadcast_tensors(input, mask)) if grows else NotImplemented


def _is_one(size: Any) -> bool:
    """A symbolic size is not compared, since `torch.export` would then assume the answer."""
    return isinstance(size, int) and size == 1

"""Copies and changes of shape that an exporter freezes or complicates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("data", ".data")
def _data(target: Target, input: Tensor) -> Any:
    """Detach the tensor, since an exporter takes the result of `.data` for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.detach()


@rewrite("__deepcopy__", "a deep copy of a tensor")
def _deepcopy(target: Target, input: Tensor, memo: Any) -> Any:
    """Clone the tensor, since an exporter takes a deep copy for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.clone()


@rewrite("squeeze", only="torchscript")
def _squeeze(target: Target, input: Tensor, dim: Any = None, *more_dims: int) -> Any:
    """Select the only element of an axis of size 1.

    The exporter would add an If that tests whether the axis has the size 1.
    """
    dims = [dim, *more_dims] if isinstance(dim, int) else dim
    if not isinstance(dims, list | tuple) or not input.ndim:
        return NotImplemented
    with untraced():
        shape = tuple(input.shape)
    positions = sorted({index % input.ndim for index in dims})
    if isinstance(dim, int) and not more_dims and shape[dim] != 1:
        return NotImplemented
    for position in reversed(positions):
        # A longer axis may be a dynamic one that is 1 for other inputs, and then the If is needed.
        input = input.select(position, 0) if shape[position] == 1 else input.squeeze(position)
    return input


@rewrite("unflatten", only="torchscript")
def _unflatten(target: Target, input: Tensor, dim: int, sizes: Any) -> Any:
    """Reshape instead.

    The exporter has no translation below opset 13, and its own loses dynamic sizes.
    """
    if not isinstance(dim, int):
        return NotImplemented
    shape, position = list(input.shape), dim % input.ndim
    return input.reshape(*shape[:position], *sizes, *shape[position + 1 :])


@rewrite("masked_select", "masked_select with a larger mask")
def _masked_select(target: Target, input: Tensor, mask: Tensor) -> Any:
    """Broadcast the input to the mask. The exporters only broadcast the mask to the input."""
    with untraced():
        pairs = zip(reversed(input.shape), reversed(mask.shape), strict=False)
        grows = mask.ndim > input.ndim or any(_is_one(a) and not _is_one(b) for a, b in pairs)
    return torch.masked_select(*torch.broadcast_tensors(input, mask)) if grows else NotImplemented


def _is_one(size: Any) -> bool:
    """Return whether a size is the constant 1.

    A symbolic size is not compared, since `torch.export` would then assume the answer.
    """
    return isinstance(size, int) and size == 1


@rewrite("_chunk_cat")
def _chunk_cat(target: Target, tensors: list[Tensor], dim: int, num_chunks: int) -> Any:
    """Pad every tensor. torch's own decomposition pads only those that need it in the example."""
    parts, dim = [], dim % tensors[0].ndim
    for tensor in tensors:
        length = (tensor.size(dim) + num_chunks - 1) // num_chunks * num_chunks
        padding = (0, 0) * (tensor.ndim - 1 - dim) + (0, length - tensor.size(dim))
        padded = torch.nn.functional.pad(tensor, padding)
        parts.append(padded.reshape(*tensor.shape[:dim], num_chunks, -1))
    return torch.cat(parts, dim + 1)

"""Kronecker and cross products, whose translations hold only at the sizes of the example."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.operands import as_tensor, common_dtype
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("kron")
def _kron(target: Target, input: Tensor, other: Tensor) -> Any:
    dtype, rank = common_dtype(input, other), max(input.ndim, other.ndim)
    outer, inner = ([1] * (rank - t.ndim) + list(t.shape) for t in (input, other))
    blocks = as_tensor(input, dtype).reshape([n for size in outer for n in (size, 1)])
    within = as_tensor(other, dtype).reshape([n for size in inner for n in (1, size)])
    return (blocks * within).reshape([a * b for a, b in zip(outer, inner, strict=True)])


@rewrite("cross", "cross without a dim")
def _cross(target: Target, input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    """Choose the axis of the cross product inside the graph.

    Without a `dim`, torch takes the first axis of length 3, even if that is the batch.
    """
    if dim is not None:
        return NotImplemented
    # For each axis that may be the one, 1 if it is and else 0.
    is_chosen: dict[int, Tensor] = {}
    is_open = torch.ones(1, dtype=torch.int64)
    for axis in range(input.ndim):
        length = axes.fixed_length(target, input, axis)
        if length is None or length == 3:
            differs = (as_tensor(input.size(axis), torch.int64).reshape(1) - 3).abs().sign()
            is_chosen[axis], is_open = is_open * (1 - differs), is_open * differs
        if length == 3:
            break

    def rolled(tensor: Tensor, steps: int) -> Tensor:
        for axis, chosen in is_chosen.items():
            index = torch.arange(tensor.size(axis))
            tensor = tensor.index_select(axis, index + chosen * ((index + steps) % 3 - index))
        return tensor

    input, other = torch.broadcast_tensors(input, other)
    return rolled(input * rolled(other, 1) - rolled(input, 1) * other, 1)

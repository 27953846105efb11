"""Convolutions whose number of groups is a free size, where ONNX takes only a constant.

StyleGAN2 and Siamese trackers give each image its own kernel by folding the batch into the groups.
Here each group's windows are gathered and multiplied with its kernel. That is slower than a Conv,
and needs a copy of the input for each element of the kernel.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import for_each_axis
from onnxport.exporting.rewrites.table import Target, rewrite


def has_free_groups(groups: Any) -> bool:
    """Return whether the number of groups is a dynamic size, which only `torch.export` tells."""
    return isinstance(groups, torch.SymInt)


def convolved(
    rank: int,
    target: Target,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    """Convolve with a dynamic number of groups, where ONNX takes only a constant.

    StyleGAN2 and Siamese trackers give each image its own kernel by folding the batch into the
    groups. Here each group's windows are gathered and multiplied with its kernel. That is slower
    than a Conv, and needs a copy of the input for each element of the kernel.
    """
    if not has_free_groups(groups) or isinstance(padding, str) or input.ndim != rank + 2:
        return NotImplemented
    strides, margins, gaps = (for_each_axis(n, rank) for n in (stride, padding, dilation))
    windows = functional.pad(input, [n for margin in reversed(margins) for n in (margin, margin)])
    lengths: list[Any] = []
    # From the last axis on, each becomes two: the place in the kernel, and the place in the result.
    for axis in reversed(range(rank)):
        taps = weight.size(2 + axis)
        length = (windows.size(2 + axis) - gaps[axis] * (taps - 1) - 1) // strides[axis] + 1
        places = torch.arange(taps)[:, None] * gaps[axis] + torch.arange(length) * strides[axis]
        windows = windows[(slice(None),) * (2 + axis) + (places,)]
        lengths.insert(0, length)
    windows = windows.permute(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    kernels = weight.flatten(1)
    columns = windows.reshape(input.size(0), groups, kernels.size(1), -1)
    products = kernels.reshape(groups, -1, kernels.size(1)) @ columns
    result = products.reshape(input.size(0), weight.size(0), *lengths)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def convolved_transposed(
    rank: int,
    target: Target,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
) -> Any:
    """Compute a transposed convolution with a dynamic number of groups.

    That is a convolution with the mirrored kernel, of the input spread out with zeros.
    """
    if input.ndim != rank + 2:
        return NotImplemented
    options = (for_each_axis(n, rank) for n in (stride, padding, output_padding, dilation))
    for axis, (step, cut, extra, gap) in enumerate(zip(*options, strict=True), 2):
        row = input.movedim(axis, -1)
        spread = functional.pad(row.unsqueeze(-1), (0, step - 1)).flatten(-2)
        margin = gap * (weight.size(axis) - 1) - cut
        input = functional.pad(spread, (margin, margin + extra - step + 1)).movedim(-1, axis)
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
    mirrored = by_group.flip(list(range(2, 2 + rank)))
    return convolved(rank, target, input, mirrored, bias, 1, 0, dilation, groups)


for _rank in (1, 2):
    _register = rewrite(f"conv{_rank}d", "a convolution with a free number of groups", "dynamo")
    _register(partial(convolved, _rank))

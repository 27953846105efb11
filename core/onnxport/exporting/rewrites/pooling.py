"""Pooling for any sizes. The exporters need known ones that divide evenly."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.dispatch import map_tensors, tensors_in
from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.calls import Rewrite
from onnxport.exporting.rewrites.table import Target, rewrite


def _register(rank: int) -> None:
    @rewrite(f"adaptive_avg_pool{rank}d", "adaptive average pooling", only="torchscript")
    def adaptive_average(target: Target, input: Tensor, output_size: Any) -> Any:
        return _pool(input, output_size, rank, target.only_batch_varies, "avg")

    @rewrite(f"adaptive_max_pool{rank}d", "adaptive max pooling")
    def adaptive_maximum(
        target: Target, input: Tensor, output_size: Any, return_indices: bool = False
    ) -> Any:
        if return_indices:
            return NotImplemented
        return _pool(input, output_size, rank, target.only_batch_varies, "max")

    for name in (f"avg_pool{rank}d", f"max_pool{rank}d"):
        register = rewrite(name, "pooling with a window taken from a size", only="torchscript")
        register(partial(_fixed_window, getattr(functional, name)))


@rewrite("interpolate", "resizing by area", only="torchscript")
def _resize_by_area(
    target: Target, input: Tensor, size: Any = None, mode: str = "nearest", **others: Any
) -> Any:
    """It is adaptive average pooling, called where that rewrite does not see it."""
    if mode != "area" or size is None:
        return NotImplemented
    return _pool(input, size, input.ndim - 2, target.only_batch_varies, "avg")


def _fixed_window(pool: Rewrite, target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In a trace, a window such as `x.shape[2:]` consists of tensors, and ONNX needs numbers."""
    if not tensors_in((args, kwargs)):
        return NotImplemented
    with untraced():
        args, kwargs = map_tensors(int, (args, kwargs))
    return pool(input, *args, **kwargs)


def _pool(input: Tensor, output_size: Any, rank: int, fixed: bool, kind: str) -> Any:
    """`fixed` says that the pooled axes have the same sizes for every input."""
    counts = list(output_size) if isinstance(output_size, list | tuple) else [output_size] * rank
    if kind == "avg" and all(isinstance(count, int) and count == 1 for count in counts):
        return NotImplemented
    if fixed:
        with untraced():
            lengths = input.shape[-rank:]
            counts = [n if c is None else int(c) for n, c in zip(lengths, counts, strict=True)]
        if not any(length % count for length, count in zip(lengths, counts, strict=True)):
            kernel = [length // count for length, count in zip(lengths, counts, strict=True)]
            return getattr(functional, f"{kind}_pool{rank}d")(input, kernel, kernel)
    for dim, count in enumerate(counts, input.ndim - rank):
        if isinstance(count, int) and count == 1:
            input = input.mean(dim, True) if kind == "avg" else input.max(dim, True)[0]
        elif count is not None:
            input = _pool_axis(input, dim, count, kind)
    return input


def _pool_axis(input: Tensor, dim: int, count: Any, kind: str) -> Tensor:
    """Gather every window at the width of the widest, then reduce it."""
    length, index = input.size(dim), torch.arange(count)
    starts = index * length // count
    ends = ((index + 1) * length + count - 1) // count
    positions = starts[:, None] + torch.arange(length // count + 2)
    inside = positions < ends[:, None]
    # Past its end a window repeats its first element, which changes no maximum.
    positions = starts[:, None] + (positions - starts[:, None]) * inside.long()
    shape = list(input.shape)
    windows = input.index_select(dim, positions.flatten())
    windows = windows.reshape(*shape[:dim], count, positions.size(1), *shape[dim + 1 :])
    if kind == "max":
        return windows.max(dim + 1)[0]
    trailing = [1] * (input.ndim - dim - 1)
    total = windows.masked_fill(~inside.reshape(count, -1, *trailing), 0).sum(dim + 1)
    return total / (ends - starts).reshape(count, *trailing).to(input.dtype)


for _rank in (1, 2, 3):
    _register(_rank)

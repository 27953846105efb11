"""Pooling for any sizes. The exporters need known ones that divide evenly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.operands import for_each_axis
from onnxport.exporting.rewrites.table import Target, rewrite


def _register(rank: int) -> None:
    @rewrite(f"adaptive_avg_pool{rank}d", "adaptive average pooling", only="torchscript")
    def adaptive_average(target: Target, input: Tensor, output_size: Any) -> Any:
        return adaptive_pool(input, output_size, rank, target.only_batch_varies, "avg")

    @rewrite(f"adaptive_max_pool{rank}d", "adaptive max pooling")
    def adaptive_maximum(
        target: Target, input: Tensor, output_size: Any, return_indices: bool = False
    ) -> Any:
        if return_indices:
            return adaptive_maximum_with_indices(target, input, output_size)
        return adaptive_pool(input, output_size, rank, target.only_batch_varies, "max")

    @rewrite(f"adaptive_max_pool{rank}d_with_indices", "adaptive max pooling")
    def adaptive_maximum_with_indices(
        target: Target, input: Tensor, output_size: Any, return_indices: bool = True
    ) -> Any:
        counts = for_each_axis(output_size, rank)
        if target.only_batch_varies and (kernel := _even_kernel(input, counts)):
            return getattr(functional, f"max_pool{rank}d")(input, kernel, return_indices=True)
        return _maxima_with_indices(input, counts)


def adaptive_pool(input: Tensor, output_size: Any, rank: int, fixed: bool, kind: str) -> Any:
    """Pool adaptively at any size, where the exporters need known ones that divide evenly.

    `fixed` says that the pooled axes have the same sizes for every input.
    """
    counts = for_each_axis(output_size, rank)
    if kind == "avg" and all(isinstance(count, int) and count == 1 for count in counts):
        return NotImplemented
    if fixed and (kernel := _even_kernel(input, counts)):
        return getattr(functional, f"{kind}_pool{rank}d")(input, kernel, kernel)
    for dim, count in enumerate(counts, input.ndim - rank):
        if isinstance(count, int) and count == 1:
            input = input.mean(dim, True) if kind == "avg" else input.max(dim, True)[0]
        elif count is not None:
            input = _pool_axis(input, dim, count, kind)
    return input


def _even_kernel(input: Tensor, counts: list[Any]) -> list[int] | None:
    """Return the size of the windows, if they divide the axes evenly."""
    with untraced():
        lengths = input.shape[-len(counts) :]
        pairs = [(n, n if c is None else int(c)) for n, c in zip(lengths, counts, strict=True)]
    if any(length % count for length, count in pairs):
        return None
    return [length // count for length, count in pairs]


def _pool_axis(input: Tensor, dim: int, count: Any, kind: str) -> Tensor:
    """Gather every window at the width of the widest, then reduce it."""
    positions, inside = _window_positions(input.size(dim), count)
    windows = _gathered(input, dim, positions)
    if kind == "max":
        return windows.max(dim + 1)[0]
    trailing = [1] * (input.ndim - dim - 1)
    total = windows.masked_fill(~inside.reshape(count, -1, *trailing), 0).sum(dim + 1)
    return total / inside.to(input.dtype).sum(1).reshape(count, *trailing)


def _maxima_with_indices(input: Tensor, counts: list[Any]) -> tuple[Tensor, Tensor]:
    """Return the maximum of each adaptive window, and its index.

    The last axis goes first, so that of equal maxima the first in memory wins, as in torch.
    """
    sizes = input.shape[-len(counts) :]
    indices = torch.arange(math.prod(sizes)).reshape(sizes).expand_as(input)
    for dim, count in reversed(list(enumerate(counts, input.ndim - len(counts)))):
        if count is not None:
            positions, _ = _window_positions(input.size(dim), count)
            input, best = _gathered(input, dim, positions).max(dim + 1)
            indices = _gathered(indices, dim, positions).gather(dim + 1, best.unsqueeze(dim + 1))
            indices = indices.select(dim + 1, 0)
    return input, indices


def _window_positions(length: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Return a row of positions for each window, and which of them lie inside it."""
    index = torch.arange(count)
    starts = index * length // count
    ends = ((index + 1) * length + count - 1) // count
    positions = starts[:, None] + torch.arange(length // count + 2)
    inside = positions < ends[:, None]
    # Past its end a window repeats its first element, which changes no maximum.
    return starts[:, None] + (positions - starts[:, None]) * inside.long(), inside


def _gathered(input: Tensor, dim: int, positions: Tensor) -> Tensor:
    shape = list(input.shape)
    windows = input.index_select(dim, positions.flatten())
    return windows.reshape(*shape[:dim], *positions.shape, *shape[dim + 1 :])


for _rank in (1, 2, 3):
    _register(_rank)

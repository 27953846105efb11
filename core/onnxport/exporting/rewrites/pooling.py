"""Adaptive pooling, and pooling with computed or dilated windows, for inputs of any size."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.dispatch import map_tensors
from onnxport.exporting.rewrites.operands import (
    as_tensor,
    example_int,
    example_shape,
    for_each_axis,
    is_computed,
    is_constant_size,
)
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_PARAMETERS = {
    "avg": (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    ),
    "max": ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
}


def _register_adaptive(rank: int) -> None:
    @rewrite(f"adaptive_avg_pool{rank}d", "adaptive average pooling")
    def adaptive_average(export: ExportInfo, input: Tensor, output_size: Any) -> Any:
        lengths = *example_shape(input)[-rank:], *for_each_axis(output_size, rank)
        if export.exporter == "dynamo" and not is_computed(*lengths):
            return NotImplemented
        return adaptive_pool(input, output_size, rank, export.has_fixed_sizes(input), "avg")

    @rewrite(f"adaptive_max_pool{rank}d", "adaptive max pooling")
    def adaptive_maximum(
        export: ExportInfo, input: Tensor, output_size: Any, return_indices: bool = False
    ) -> Any:
        if return_indices:
            return adaptive_maximum_with_indices(export, input, output_size)
        return adaptive_pool(input, output_size, rank, export.has_fixed_sizes(input), "max")

    @rewrite(f"adaptive_max_pool{rank}d_with_indices", "adaptive max pooling")
    def adaptive_maximum_with_indices(
        export: ExportInfo, input: Tensor, output_size: Any, return_indices: bool = True
    ) -> Any:
        counts = for_each_axis(output_size, rank)
        if export.has_fixed_sizes(input) and (kernel := _even_kernel(input, counts)):
            return getattr(functional, f"max_pool{rank}d")(input, kernel, return_indices=True)
        rows = {
            dim: _window_positions(input.size(dim), count)[0]
            for dim, count in enumerate(counts, input.ndim - rank)
            if count is not None
        }
        return _maxima_with_indices(input, rank, rows)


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
    lengths = example_shape(input)[-len(counts) :]
    pairs = [(n, n if c is None else example_int(c)) for n, c in zip(lengths, counts, strict=True)]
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


def _maxima_with_indices(input: Tensor, rank: int, rows: dict[int, Tensor]) -> Any:
    """Return the maximum of each window, and its index. `rows` has the windows along each axis.

    The last axis goes first, so that of equal maxima the first in memory wins, as in torch.
    """
    sizes = input.shape[-rank:]
    indices = torch.arange(math.prod(sizes)).reshape(sizes).expand_as(input)
    for dim, positions in reversed(rows.items()):
        # Padding repeats the first position of its window that lies inside the axis.
        end = as_tensor(input.size(dim), torch.int64)
        inside = ~(positions < 0) & (positions < end)
        first = positions.gather(1, inside.int().argmax(1, keepdim=True))
        positions = torch.where(inside, positions, first)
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
    _register_adaptive(_rank)


@dataclass(frozen=True)
class _Window:
    """A pooling window along one axis. Each number may be a size, which is a tensor in a trace."""

    dim: int
    size: Any
    stride: Any
    padding: Any
    dilation: Any

    @property
    def is_constant(self) -> bool:
        return all(isinstance(n, int) for n in (self.size, self.stride, self.padding))

    @property
    def is_plain(self) -> bool:
        return is_constant_size(self.padding, 0) and is_constant_size(self.dilation, 1)


def _pool(
    kind: str, rank: int, export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Pool with windows that ONNX cannot hold: those taken from a size, or of padding alone."""
    options = dict(zip(_PARAMETERS[kind], args, strict=False)) | kwargs
    windows = _windows(input, rank, options)
    if all(window.is_constant for window in windows):
        is_plain = kind == "avg" or options.get("return_indices")
        return NotImplemented if is_plain else _with_empty_windows(input, windows, options)
    if export.exporter == "torchscript" and export.has_fixed_sizes(input):
        options = map_tensors(example_int, options)
        return getattr(functional, f"{kind}_pool{rank}d")(input, **options)
    if options.get("return_indices"):
        rows = {w.dim: _positions_in(w, input.size(w.dim), options) for w in windows}
        return _maxima_with_indices(input, rank, rows)
    divisor = options.get("divisor_override")
    for window in windows:
        if window.is_plain and export.selections.is_length_of(window.size, input, window.dim):
            input = _reduction(kind, options)(input, window.dim, keepdim=True)
        elif not (
            window.is_plain
            and is_constant_size(window.size, 1)
            and is_constant_size(window.stride, 1)
        ):
            input = _pooled_along(input, window, kind, options)
    return input / divisor if divisor else input


def _reduction(kind: str, options: dict[str, Any]) -> Callable[..., Tensor]:
    if kind == "max":
        return torch.amax
    return torch.sum if options.get("divisor_override") else torch.mean


def _with_empty_windows(input: Tensor, windows: list[_Window], options: dict[str, Any]) -> Any:
    """Give minus infinity for a window that holds only padding.

    A dilated window can step over a short axis. Its maximum is then finite in ONNX Runtime.
    """
    reaches_input = all(
        is_constant_size(window.padding, 0) or is_constant_size(window.dilation, 1)
        for window in windows
    )
    if reaches_input or not input.is_floating_point():
        return NotImplemented
    pool = partial(getattr(functional, f"max_pool{len(windows)}d"), **options)
    one_channel = input.narrow(windows[0].dim - 1, 0, 1)
    return pool(input).masked_fill(pool(torch.ones_like(one_channel)) < 0, -math.inf)


def _windows(input: Tensor, rank: int, options: dict[str, Any]) -> list[_Window]:
    sizes, stride = for_each_axis(options["kernel_size"], rank), options.get("stride")
    strides = sizes if stride is None else for_each_axis(stride, rank) or sizes
    paddings = for_each_axis(options.get("padding", 0), rank)
    dilations = for_each_axis(options.get("dilation", 1), rank)
    dims = range(input.ndim - rank, input.ndim)
    return [_Window(*row) for row in zip(dims, sizes, strides, paddings, dilations, strict=True)]


def _positions_in(window: _Window, length: Any, options: dict[str, Any]) -> Tensor:
    """Return a row of positions for each window. Those of the padding lie outside the axis."""
    room = length + 2 * window.padding - (window.size - 1) * window.dilation - 1
    count = room // window.stride + 1
    if options.get("ceil_mode"):
        # A last window that sticks out counts too, if it starts before the padding at the end.
        limits = (room + window.stride - 1, length + window.padding - 1)
        least = torch.sym_min(*limits) if not torch.is_tensor(length) else torch.minimum(*limits)
        count = least // window.stride + 1
    starts = torch.arange(count) * window.stride - window.padding
    return starts[:, None] + torch.arange(window.size) * window.dilation


def _pooled_along(input: Tensor, window: _Window, kind: str, options: dict[str, Any]) -> Tensor:
    """Gather the windows into a new axis, and reduce that."""
    dim, length = window.dim, input.size(window.dim)
    positions = _positions_in(window, length, options)
    if window.is_plain and not options.get("ceil_mode"):
        return _reduction(kind, options)(input[(slice(None),) * dim + (positions,)], dim + 1)
    end = as_tensor(length, torch.int64)
    is_outside = (positions < 0) | ~(positions < end)
    values = input[(slice(None),) * dim + (positions.masked_fill(is_outside, 0),)]
    trailing = [1] * (input.ndim - dim - 1)
    is_hidden = is_outside.reshape(*is_outside.shape, *trailing)
    if kind == "max":
        return values.masked_fill(is_hidden, -math.inf).amax(dim + 1)
    total = values.masked_fill(is_hidden, 0.0).sum(dim + 1)
    if options.get("divisor_override"):
        return total
    counted = (
        positions < end + window.padding if options.get("count_include_pad", True) else ~is_outside
    )
    return total / counted.to(input.dtype).sum(1).reshape(-1, *trailing)


for _rank in (1, 2, 3):
    for _kind, _suffix in (("avg", ""), ("max", ""), ("max", "_with_indices")):
        _name = f"{_kind}_pool{_rank}d{_suffix}"
        rewrite(_name, "pooling with a computed or dilated window")(partial(_pool, _kind, _rank))

"""Pooling windows that ONNX cannot hold: those taken from a size, and those of padding alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.dispatch import map_tensors
from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.operands import as_tensor, for_each_axis
from onnxport.exporting.rewrites.table import Target, rewrite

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
        return _is(self.padding, 0) and _is(self.dilation, 1)


def _pool(kind: str, rank: int, target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Pool with windows that ONNX cannot hold: those taken from a size, or of padding alone."""
    options = dict(zip(_PARAMETERS[kind], args, strict=False)) | kwargs
    windows = _windows(input, rank, options)
    if all(window.is_constant for window in windows):
        return _with_empty_windows(input, windows, options) if kind == "max" else NotImplemented
    if target.exporter == "torchscript" and not _seems_free(target, input, windows):
        with untraced():
            options = map_tensors(int, options)
        return getattr(functional, f"{kind}_pool{rank}d")(input, **options)
    divisor = options.get("divisor_override")
    for window in windows:
        if window.is_plain and target.selections.is_length_of(window.size, input, window.dim):
            reduce = torch.amax if kind == "max" else torch.sum if divisor else torch.mean
            input = reduce(input, window.dim, keepdim=True)
        elif not (window.is_plain and _is(window.size, 1) and _is(window.stride, 1)):
            input = _pooled_along(input, window, kind, options)
    return input / divisor if divisor else input


def _with_empty_windows(input: Tensor, windows: list[_Window], options: dict[str, Any]) -> Any:
    """Give minus infinity for a window that holds only padding.

    A dilated window can step over a short axis. Its maximum is then finite in ONNX Runtime.
    """
    reaches_input = all(_is(window.padding, 0) or _is(window.dilation, 1) for window in windows)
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


def _seems_free(target: Target, input: Tensor, windows: list[_Window]) -> bool:
    """Guess whether the size of a window differs from input to input.

    A trace does not tell, and a fixed window is the better graph. So only a window over a whole
    axis is taken to be free. If another is, the file fails its verification, and `torch.export`
    gets its turn.
    """
    with untraced():
        return not target.only_batch_varies and any(
            not window.is_constant and int(window.size) == axes.example_length(input, window.dim)
            for window in windows
        )


def _pooled_along(input: Tensor, window: _Window, kind: str, options: dict[str, Any]) -> Tensor:
    """Gather the windows into a new axis, and reduce that."""
    dim, length = window.dim, input.size(window.dim)
    room = length + 2 * window.padding - (window.size - 1) * window.dilation - 1
    count = room // window.stride + 1
    if options.get("ceil_mode"):
        # A last window that sticks out counts too, if it starts before the padding at the end.
        limits = (room + window.stride - 1, length + window.padding - 1)
        least = torch.sym_min(*limits) if not torch.is_tensor(length) else torch.minimum(*limits)
        count = least // window.stride + 1
    starts = torch.arange(count) * window.stride - window.padding
    positions = starts[:, None] + torch.arange(window.size) * window.dilation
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


def _is(number: Any, constant: int) -> bool:
    """Return whether the number is that constant.

    A size is not compared, since that would put a condition on it.
    """
    return isinstance(number, int) and number == constant


for _kind in _PARAMETERS:
    for _rank in (1, 2, 3):
        _register = rewrite(f"{_kind}_pool{_rank}d", "pooling with a computed or dilated window")
        _register(partial(_pool, _kind, _rank))

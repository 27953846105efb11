"""Ways of resizing an image that ONNX's Resize does not have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import as_tensor, for_each_axis, is_computed
from onnxport.exporting.rewrites.pooling import adaptive_pool
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_DESCRIPTION = "resizing by area, by a computed factor or with antialiasing"


@rewrite("interpolate", _DESCRIPTION)
def _interpolate(
    export: ExportInfo,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    antialias: bool = False,
    **others: Any,
) -> Any:
    if mode == "area" and size is not None and export.exporter == "torchscript":
        # It is adaptive average pooling, called where that rewrite does not see it.
        return adaptive_pool(input, size, input.ndim - 2, export.has_fixed_sizes(input), "avg")
    factors = for_each_axis(scale_factor, input.ndim - 2)
    is_free = is_computed(*factors) and not export.has_fixed_sizes(input)
    # Other factors also decide where each pixel is read, which the sizes do not tell.
    by_sizes = align_corners or others.get("recompute_scale_factor") or all(map(_is_whole, factors))
    if is_free and by_sizes and not antialias:
        size = list(map(_scaled, input.shape[2:], factors))
        return functional.interpolate(input, size, None, mode, align_corners)
    if not (antialias and mode in _FILTERS):
        return NotImplemented
    if size is not None:
        return _antialiased(input, size, mode) if align_corners else NotImplemented
    size = list(map(_scaled, input.shape[2:], factors))
    if align_corners:
        return _antialiased(input, size, mode)
    if others.get("recompute_scale_factor"):
        return NotImplemented
    # torch steps by the factor, and the exporter by the ratio of the rounded sizes.
    return _antialiased(input, size, mode, factors)


@rewrite("_upsample_bilinear2d_aa", _DESCRIPTION)
def _bilinear_antialiased(
    export: ExportInfo, input: Tensor, output_size: Any, align_corners: bool, *_: Any, **__: Any
) -> Any:
    if not align_corners or output_size is None:
        return NotImplemented
    return _antialiased(input, output_size, "bilinear")


def _antialiased(
    input: Tensor, size: Any, mode: str, factors: Sequence[float | None] = (None, None)
) -> Tensor:
    """Resize with antialiasing, as two products with matrices of weights.

    Without `factors` the corners are aligned, and torch's filter is then not that of Resize.
    """
    axes = zip(input.shape[2:], for_each_axis(size, 2), factors, strict=True)
    rows, columns = (_weights(*axis, mode).to(input.dtype) for axis in axes)
    return rows @ input @ columns.transpose(0, 1)


def _weights(length: Any, count: Any, factor: float | None, mode: str) -> Tensor:
    """Return for each new pixel, how much it takes of each old one."""
    if factor is None:
        old_gaps, new_gaps = (as_tensor(n - 1, torch.float32).reshape(1) for n in (length, count))
        scale = old_gaps / (1 + (new_gaps - 1).relu()) * new_gaps.sign()
    else:
        # torch leaves an axis alone if the factor is too close to 1 to change its size.
        is_unchanged = as_tensor(count - length, torch.int64).reshape(1) == 0
        scale = torch.tensor([1 / factor], dtype=torch.float32).masked_fill(is_unchanged, 1.0)
    centres = scale * (torch.arange(count).float() + 0.5)
    distances = (torch.arange(length).float() - centres[:, None] + 0.5).abs()
    weights = _FILTERS[mode](distances / (1 + (scale - 1).relu()))
    total = weights.sum(1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1.0)


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).relu()


def _cubic(x: Tensor) -> Tensor:
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return torch.where(x < 1, near, far).masked_fill(x > 2, 0.0)


_FILTERS = {"bilinear": _triangle, "bicubic": _cubic}


def _is_whole(factor: Any) -> bool:
    if isinstance(factor, Tensor):
        return not factor.is_floating_point()
    return isinstance(factor, int | torch.SymInt)


def _scaled(length: Any, factor: Any) -> Any:
    if _is_whole(factor):
        return length * factor
    if not torch.is_tensor(length):
        return math.floor(length * factor)
    return (length.double().reshape(1) * as_tensor(factor, torch.float64).reshape(1)).long()[0]

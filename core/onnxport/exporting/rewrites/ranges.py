"""Evenly spaced numbers and window functions, rounded as torch rounds them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import ExportInfo, rewrite


@rewrite("linspace")
def _linspace(
    export: ExportInfo, start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any
) -> Any:
    """Compute each element as torch does, since models often truncate them.

    torch counts up from the start for one half, and down from the end for the other. It rounds each
    element once, by a fused multiply-add. ONNX has none, so this uses wider numbers.
    """
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        return NotImplemented
    if _is_constant(export, start, end, steps):
        with untraced():
            return torch.linspace(start, end, steps, dtype=dtype, **options)
    step_dtype = dtype if dtype.is_floating_point else torch.float64
    start, end = (_vector(_vector(bound, dtype), step_dtype) for bound in (start, end))
    index, count = torch.arange(steps).double(), _vector(steps, torch.float64)
    step = ((end - start) / _at_least_one(count - 1).to(step_dtype)).double()

    # 0 for the first half and 1 for the second. A single element is the start.
    is_second = (index / _at_least_one((count / 2).floor())).floor().sign()
    base = start.double() * (1 - is_second) + end.double() * is_second
    distance = index - (count - 1) * is_second
    if step_dtype == torch.float32:
        return (base + step * distance).to(dtype)
    # Each part of the step has so few bits that its product with the distance is exact.
    leading = step.float().double()
    return (base + leading * distance + (step - leading) * distance).to(dtype)


@rewrite("arange", "arange with a fractional step")
def _arange(export: ExportInfo, *bounds: Any, dtype: Any = None, **options: Any) -> Any:
    """Multiply a fractional step in float64.

    ONNX Runtime adds the step again and again in float32, and torch multiplies in float64.
    """
    names = ("end",) if len(bounds) == 1 and "end" not in options else ("start", "end", "step")
    given = dict(zip(names, bounds, strict=False)) | options
    start, end, step = given.pop("start", 0), given.pop("end"), given.pop("step", 1)
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point or (_adds_exactly(start) and _adds_exactly(step)):
        return NotImplemented
    if _is_constant(export, start, end, step):
        with untraced():
            return torch.arange(start, end, step, dtype=dtype, **given)
    first, last, stride = (_vector(bound, torch.float64) for bound in (start, end, step))
    count: Any
    if any(map(torch.is_tensor, (start, end, step))):
        count = ((last - first) / stride).ceil().long()[0]
    else:
        count = math.ceil((end - start) / step)
    return (first + stride * torch.arange(count).double()).to(dtype)


@rewrite("logspace")
def _logspace(
    export: ExportInfo, start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any
) -> Any:
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not dtype.is_floating_point:
        return NotImplemented
    exponents = _linspace(export, start, end, steps, torch.float64)
    return (_vector(base, torch.float64) ** exponents).to(dtype)


def _adds_exactly(number: Any) -> bool:
    """Return whether adding the number again and again is exact in float32.

    Whole numbers, halves and quarters do, in any range that fits into memory.
    """
    if isinstance(number, Tensor):
        return not number.is_floating_point()
    return isinstance(number, int | torch.SymInt) or (
        isinstance(number, float) and (number * 4).is_integer()
    )


def _is_constant(export: ExportInfo, *numbers: Any) -> bool:
    """Return whether torch's own result can go into a trace as a constant."""
    return export.exporter == "torchscript" and not any(map(torch.is_tensor, numbers))


def _vector(number: Any, dtype: torch.dtype) -> Tensor:
    """Return the number as a tensor with one axis.

    TorchScript changes the dtype of a tensor without axes to suit the other operand.
    """
    return as_tensor(number, dtype).reshape(1)


def _at_least_one(count: Tensor) -> Tensor:
    """Return `max(count, 1)` without a comparison, which would look like a branch on a size."""
    return (count + 1 + (count - 1).abs()) / 2


def _positions(length: Any, periodic: bool, dtype: torch.dtype | None) -> Tensor:
    """Return positions from 0 at the window's start to 1 at its end. One sample is the middle."""
    dtype = dtype or torch.get_default_dtype()
    size = as_tensor(length, dtype)
    span = size if periodic else (size - 1).clamp(min=1)
    return torch.arange(length).to(dtype) / span + (size == 1).to(dtype) / 2


@rewrite("hamming_window", "a window function")
def _hamming(
    export: ExportInfo,
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: torch.dtype | None = None,
    **placement: Any,
) -> Any:
    return alpha - beta * torch.cos(2 * torch.pi * _positions(window_length, periodic, dtype))


@rewrite("hann_window", "a window function")
def _hann(export: ExportInfo, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    return _hamming(export, window_length, periodic, 0.5, 0.5, **options)


@rewrite("blackman_window", "a window function")
def _blackman(export: ExportInfo, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    angles = 2 * torch.pi * _positions(window_length, periodic, options.get("dtype"))
    return 0.08 * torch.cos(2 * angles) - 0.5 * torch.cos(angles) + 0.42


@rewrite("bartlett_window", "a window function")
def _bartlett(export: ExportInfo, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    return 1 - (2 * _positions(window_length, periodic, options.get("dtype")) - 1).abs()


@rewrite("kaiser_window", "a window function")
def _kaiser(
    export: ExportInfo,
    window_length: Any,
    periodic: bool = True,
    beta: float = 12.0,
    **options: Any,
) -> Any:
    """Store a window of a fixed length as a constant. ONNX has no Bessel function for others."""
    if not isinstance(window_length, int) or window_length < 2:
        return NotImplemented
    values = np.kaiser(window_length + periodic, beta)[:window_length]
    return torch.tensor(values, dtype=options.get("dtype") or torch.get_default_dtype())

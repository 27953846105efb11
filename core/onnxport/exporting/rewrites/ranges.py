"""Evenly spaced numbers, rounded as torch rounds them, since models often truncate them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("linspace")
def _linspace(
    target: Target, start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any
) -> Any:
    """Compute each element as torch does, since models often truncate them.

    torch counts up from the start for one half, and down from the end for the other. It rounds each
    element once, by a fused multiply-add. ONNX has none, so this uses wider numbers.
    """
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        return NotImplemented
    if _is_constant(target, start, end, steps):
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
def _arange(target: Target, *bounds: Any, dtype: Any = None, **options: Any) -> Any:
    """Multiply a fractional step in float64.

    ONNX Runtime adds the step again and again in float32, and torch multiplies in float64.
    """
    names = ("end",) if len(bounds) == 1 and "end" not in options else ("start", "end", "step")
    given = dict(zip(names, bounds, strict=False)) | options
    start, end, step = given.pop("start", 0), given.pop("end"), given.pop("step", 1)
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point or (_adds_exactly(start) and _adds_exactly(step)):
        return NotImplemented
    if _is_constant(target, start, end, step):
        with untraced():
            return torch.arange(start, end, step, dtype=dtype, **given)
    first, last, stride = (_vector(bound, torch.float64) for bound in (start, end, step))
    count: Any
    if any(map(torch.is_tensor, (start, end, step))):
        count = ((last - first) / stride).ceil().long()[0]
    else:
        count = math.ceil((end - start) / step)
    return (first + stride * torch.arange(count).double()).to(dtype)


def _adds_exactly(number: Any) -> bool:
    """Return whether adding the number again and again is exact in float32.

    Whole numbers, halves and quarters do, in any range that fits into memory.
    """
    if isinstance(number, Tensor):
        return not number.is_floating_point()
    return isinstance(number, int | torch.SymInt) or (
        isinstance(number, float) and (number * 4).is_integer()
    )


def _is_constant(target: Target, *numbers: Any) -> bool:
    """Return whether torch's own result can go into a trace as a constant."""
    return target.exporter == "torchscript" and not any(map(torch.is_tensor, numbers))


def _vector(number: Any, dtype: torch.dtype) -> Tensor:
    """Return the number as a tensor with one axis.

    TorchScript changes the dtype of a tensor without axes to suit the other operand.
    """
    return as_tensor(number, dtype).reshape(1)


def _at_least_one(count: Tensor) -> Tensor:
    """Return `max(count, 1)` without a comparison, which would look like a branch on a size."""
    return (count + 1 + (count - 1).abs()) / 2

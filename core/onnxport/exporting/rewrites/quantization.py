"""Fake quantization as Q/DQ nodes that round as torch does, in any range."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.primitives import quantized
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_PER_CHANNEL_OPSET = 13


@rewrite("fake_quantize_per_tensor_affine", "fake quantization")
def _per_tensor(
    export: ExportInfo, input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Any:
    step, zero = as_tensor(scale, torch.float32), as_tensor(zero_point, torch.int32)
    step, zero = step.reshape(()), zero.reshape(())
    values = _clipped(input, step, zero, quant_min, quant_max)
    dtype = _byte_dtype(input, quant_min, quant_max)
    if dtype is None or isinstance(input, torch.nn.Parameter):
        values = _rounded(values, step)
    return values.to(input.dtype) if dtype is None else quantized(values, step, zero.to(dtype), 1)


@rewrite("fake_quantize_per_channel_affine", "fake quantization")
def _per_channel(
    export: ExportInfo,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    dim: int,
    quant_min: int,
    quant_max: int,
) -> Any:
    if zero_point.is_floating_point():
        return NotImplemented
    shape = [-1] + [1] * (input.ndim - 1 - dim)
    step, zero = scale.reshape(shape), zero_point.reshape(shape)
    values = _rounded(_clipped(input, step, zero, quant_min, quant_max), step)
    dtype = _byte_dtype(input, quant_min, quant_max)
    if dtype is None or export.opset < _PER_CHANNEL_OPSET:
        return values.to(input.dtype)
    return quantized(values, scale, zero_point.to(dtype), dim)


def _byte_dtype(input: Tensor, low: int, high: int) -> torch.dtype | None:
    """Return the dtype for Q/DQ nodes with this range, or None if there is none.

    The nodes turn float32 into bytes. Any other rounding is left as plain arithmetic.
    """
    for dtype in (torch.uint8, torch.int8) if input.dtype == torch.float32 else ():
        if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max:
            return dtype
    return None


def _clipped(input: Tensor, step: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    """Clip the values to the range of the quantizer.

    Even a whole byte is clipped ahead of the nodes. Otherwise ONNX Runtime would fuse the layer
    before into an integer kernel, which rounds the bias, and the weights too if the model leaves
    them as floats.
    """
    offset = zero.to(step.dtype)
    return input.maximum((low - offset) * step).minimum((high - offset) * step)


def _rounded(input: Tensor, step: Tensor) -> Tensor:
    """Round to a multiple of `step`, as torch does.

    torch multiplies by the reciprocal where ONNX divides, so they differ at a tie. The largest
    weight of a symmetric range lies on one. So weights are rounded ahead of the nodes, which costs
    nothing once the constants are folded.
    """
    return (input * step.reciprocal()).round() * step

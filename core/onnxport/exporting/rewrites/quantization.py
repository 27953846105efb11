"""Fake quantization as Q/DQ nodes that round as torch does, in any range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target, rewrite

_BYTE_RANGES = ((0, 255), (-128, 127))
"""Those of QuantizeLinear."""
_PER_CHANNEL_OPSET = 13


@rewrite("fake_quantize_per_tensor_affine", "fake quantization")
def _per_tensor(
    target: Target, input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Any:
    step, zero = as_tensor(scale, torch.float32), as_tensor(zero_point, torch.int32)
    step, zero = step.reshape(()), zero.reshape(())

    def with_nodes(values: Tensor, low: int, high: int) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(values, step, zero, low, high)

    if isinstance(input, torch.nn.Parameter):
        input = _rounded(input, step)
    return _with_nodes(input, step, zero, quant_min, quant_max, with_nodes)


@rewrite("fake_quantize_per_channel_affine", "fake quantization")
def _per_channel(
    target: Target,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
) -> Any:
    if zero_point.is_floating_point():
        return NotImplemented

    def with_nodes(values: Tensor, low: int, high: int) -> Tensor:
        return torch.fake_quantize_per_channel_affine(values, scale, zero_point, axis, low, high)

    shape = [-1] + [1] * (input.ndim - 1 - axis % input.ndim)
    step, zero = scale.reshape(shape), zero_point.reshape(shape)
    if target.opset < _PER_CHANNEL_OPSET:
        return _rounded(_clipped(input, step, zero, quant_min, quant_max), step)
    return _with_nodes(_rounded(input, step), step, zero, quant_min, quant_max, with_nodes)


def _with_nodes(
    input: Tensor,
    step: Tensor,
    zero: Tensor,
    low: int,
    high: int,
    quantize: Callable[[Tensor, int, int], Tensor],
) -> Tensor:
    """A range that is wider than a byte has no nodes, and is plain arithmetic.

    Even a whole byte is clipped first. Otherwise ONNX Runtime would fuse the layer before into an
    integer kernel, which rounds the bias, and the weights too if the model leaves them as floats.
    """
    clipped = _clipped(input, step, zero, low, high)
    for lowest, highest in _BYTE_RANGES:
        if lowest <= low and high <= highest:
            return quantize(clipped, lowest, highest)
    return _rounded(clipped, step)


def _clipped(input: Tensor, step: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    offset = zero.to(step.dtype)
    return input.maximum((low - offset) * step).minimum((high - offset) * step)


def _rounded(input: Tensor, step: Tensor) -> Tensor:
    """torch multiplies by the reciprocal where ONNX divides, so they differ at a tie.

    The largest weight of a symmetric range lies on one. So weights are rounded ahead of the
    nodes, which costs nothing once the constants are folded.
    """
    return (input * step.reciprocal()).round() * step

"""Elementwise functions that an exporter gets wrong near zero or in their tails."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import (
    as_float,
    as_floats,
    common_dtype,
    is_nan,
    larger,
    smaller,
)
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("log_sigmoid", "logsigmoid")
def _log_sigmoid(target: Target, input: Tensor) -> Any:
    """Use Softplus. As the log of a sigmoid, it would be minus infinity from -18 down."""
    return -functional.softplus(-input)


@rewrite("atan2")
def _atan2(target: Target, input: Tensor, other: Tensor) -> Any:
    """Compute the angle from `atan` and the signs of the arguments.

    The exporters' own translations are wrong where either argument is zero.
    """
    input, other = as_floats(input, other)
    at_origin = (input == 0) & (other == 0)
    angle = torch.atan(input / torch.where(at_origin, torch.ones_like(other), other))
    turn = torch.where(_has_minus_sign(input), angle - torch.pi, angle + torch.pi)
    return torch.where(_has_minus_sign(other), turn, angle)


def _has_minus_sign(input: Tensor) -> Tensor:
    """Mark the negative values and -0.0, whose reciprocal is minus infinity."""
    return (input < 0) | (input.reciprocal() < 0)


@rewrite("log1p")
def _log1p(target: Target, input: Tensor) -> Any:
    """Compute `log1p` so that it is exact near zero.

    The exporters compute `log(1 + x)`, and that sum drops the digits of a small `x`.
    """
    return log1p(as_float(input))


def log1p(input: Tensor) -> Tensor:
    total = 1 + input
    kept = total - 1
    # The logarithm is right for the part of `x` that the sum kept, and is scaled up to all of it.
    scaled = torch.where(kept == input, total.log(), total.log() * (input / kept))
    return torch.where(kept == 0, input, scaled)


@rewrite("expm1")
def _expm1(target: Target, input: Tensor) -> Any:
    """Use a product with `tanh` near zero, where the exporters' `exp(x) - 1` cancels."""
    input = as_float(input)
    power = input.exp()
    return torch.where(input.abs() < 1, torch.tanh(input / 2) * (power + 1), power - 1)


@rewrite("logaddexp")
def _logaddexp(target: Target, input: Tensor, other: Tensor) -> Any:
    """Factor out the larger term. dynamo does not, and its exponentials overflow from 89 up."""
    input, other = as_floats(input, other)
    return torch.maximum(input, other) + log1p(torch.exp(-_gap(input, other)))


@rewrite("logaddexp2")
def _logaddexp2(target: Target, input: Tensor, other: Tensor) -> Any:
    input, other = as_floats(input, other)
    smaller_part = torch.exp(_gap(input, other) * -math.log(2))
    return torch.maximum(input, other) + log1p(smaller_part) / math.log(2)


def _gap(input: Tensor, other: Tensor) -> Tensor:
    """Return the absolute difference, which is zero and not NaN between equal infinities."""
    return (input - other).abs().masked_fill(input == other, 0.0)


@rewrite("softplus", "softplus with a threshold", only="torchscript")
def _softplus(target: Target, input: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """Apply a threshold below the default, which the exporter ignores."""
    if threshold >= 20:
        return NotImplemented
    return torch.where(input * beta > threshold, input, functional.softplus(input, beta))


@rewrite("hypot")
def _hypot(target: Target, input: Tensor, other: Tensor) -> Any:
    """Scale by the longer side first, since the squares would overflow or vanish."""
    first, second = (side.abs() for side in as_floats(input, other))
    longer, shorter = torch.maximum(first, second), torch.minimum(first, second)
    ratio = (shorter / longer).masked_fill(shorter == longer, 1.0)
    length = longer * (1 + ratio * ratio).sqrt()
    return length.masked_fill((first == math.inf) | (second == math.inf), math.inf)


@rewrite("fmax")
def _fmax(target: Target, input: Tensor, other: Tensor) -> Any:
    return _ignoring_nan(target, larger, input, other)


@rewrite("fmin")
def _fmin(target: Target, input: Tensor, other: Tensor) -> Any:
    return _ignoring_nan(target, smaller, input, other)


def _ignoring_nan(target: Target, pick: Any, input: Tensor, other: Tensor) -> Tensor:
    dtype = common_dtype(input, other)
    if not dtype.is_floating_point:
        return pick(target, input.long(), other.long()).to(dtype)
    input, other = as_floats(input, other)
    extreme = torch.where(is_nan(input), other, pick(target, input, other))
    return torch.where(is_nan(other), input, extreme)


@rewrite("copysign")
def _copysign(target: Target, input: Tensor, other: Any) -> Any:
    input, other = as_floats(input, other)
    return input.abs() * (1 - 2 * _has_minus_sign(other).to(input.dtype))

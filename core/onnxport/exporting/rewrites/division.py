"""Division that rounds, and remainders, for negative operands and for large ones.

TorchScript's floor division of integers is repaired in `symbolics.py`, which sees the graph and
can leave it alone where it divides sizes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_floats, as_tensor, common_dtype
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("div", "division with rounding")
def _div(target: Target, input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    dtype = common_dtype(input, other)
    if not dtype.is_floating_point and target.exporter == "torchscript":
        return NotImplemented
    input, other = as_tensor(input, dtype), as_tensor(other, dtype)
    if dtype.is_floating_point and rounding_mode == "floor":
        return _floor_of_quotient(input, other)
    if dtype.is_floating_point:
        # TorchScript truncates by a cast to int64, which cannot hold every float.
        quotient = input / other
        return torch.where(quotient < 0, quotient.ceil(), quotient.floor())
    # dynamo divides integers as float32, which has only 24 bits.
    if rounding_mode == "floor":
        return torch.floor_divide(input, other)
    return torch.floor_divide(input.abs(), other.abs()) * input.sign() * other.sign()


@rewrite("floor_divide", "division with rounding")
def _floor_divide(target: Target, input: Any, other: Any) -> Any:
    return _div(target, input, other, "floor")


@rewrite("remainder")
def _remainder(target: Target, input: Any, other: Any) -> Any:
    """Derive the remainder of floats from `fmod`, which is exact.

    The exporters compute `a - floor(a / b) * b` for floats, which rounds twice.
    """
    dtype = common_dtype(input, other)
    if not dtype.is_floating_point:
        # dynamo's translation cannot take a size as the divisor.
        return (
            input % as_tensor(other, dtype) if isinstance(other, torch.SymInt) else NotImplemented
        )
    input, other = as_floats(input, other)
    rest = torch.fmod(input, other)
    return torch.where(_signs_differ(rest, other), rest + other, rest)


@rewrite("fmod", "fmod of integers")
def _fmod(target: Target, input: Tensor, other: Any) -> Any:
    """Compute `fmod` of int64 in integers.

    ONNX Runtime computes it in float64, which cannot hold every int64.
    """
    if common_dtype(input, other) != torch.int64:
        return NotImplemented
    input, other = as_tensor(input, torch.int64), as_tensor(other, torch.int64)
    return torch.remainder(input.abs(), other.abs()) * input.sign()


def _floor_of_quotient(input: Tensor, other: Tensor) -> Tensor:
    """Return the floor of the exact quotient.

    That of the rounded one would make `1 // 0.1` 10, not 9.
    """
    rest = torch.fmod(input, other)
    quotient = (input - rest) / other - _signs_differ(rest, other).to(input.dtype)
    # The quotient is a whole number but for rounding.
    whole = quotient.floor()
    whole = whole + (quotient - whole > 0.5).to(input.dtype)
    return torch.where(other.bool(), whole, input / other)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest * divisor.sign() < 0

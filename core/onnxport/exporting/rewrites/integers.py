"""Operators on integers that the exporters compute in the wrong dtype, or not at all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_float, as_tensor, common_dtype
from onnxport.exporting.rewrites.table import Target, rewrite

_SIGN_BIT = 63
_EXPONENT_BITS = 7


@rewrite("bitwise_left_shift", "bit shifts")
def _left_shift(target: Target, input: Any, other: Any) -> Any:
    """Multiply by a power of two.

    ONNX shifts only unsigned integers, and does not say what a shift past the width gives.
    """
    dtype = common_dtype(input, other)
    factors = [*(2**bits for bits in range(_SIGN_BIT)), -(2**_SIGN_BIT), 0]
    return as_tensor(as_tensor(input, torch.int64) * _looked_up(factors, other), dtype)


@rewrite("bitwise_right_shift", "bit shifts")
def _right_shift(target: Target, input: Any, other: Any) -> Any:
    """Divide by a power of two, rounding down.

    TorchScript divides and rounds towards zero, so `-1 >> 1` would be 0.
    """
    dtype = common_dtype(input, other)
    divisors = [2**bits for bits in range(_SIGN_BIT)]
    shifted = torch.floor_divide(as_tensor(input, torch.int64), _looked_up(divisors, other))
    if not (isinstance(other, int) and 0 <= other < _SIGN_BIT):
        # No int64 holds the divisor that leaves only the sign, so that takes a second division.
        shifted = torch.floor_divide(shifted, _looked_up([1] * _SIGN_BIT + [2], other))
    return as_tensor(shifted, dtype)


def _looked_up(values: list[int], bits: Any) -> Tensor:
    """Return the value for each number of bits.

    The last value stands for all longer shifts, and for negative ones, as in torch.
    """
    last = len(values) - 1
    if isinstance(bits, int):
        return torch.tensor(values[bits if 0 <= bits < last else last])
    bits = as_tensor(bits, torch.int64)
    positions = bits.masked_fill((bits < 0) | (bits > last), last)
    return torch.tensor(values).index_select(0, positions.reshape(-1)).reshape_as(positions)


@rewrite("pow", "powers of integers")
def _pow(target: Target, input: Any, exponent: Any) -> Any:
    """Raise integers to a power by multiplying.

    Computed in floats, a square would lose its last digits from 4097 up.
    """
    if isinstance(exponent, Tensor) and not common_dtype(input, exponent).is_floating_point:
        return _power_by_tensor(input, exponent)
    if not isinstance(exponent, int) or exponent < 1 or input.is_floating_point():
        return NotImplemented
    result = input = as_tensor(input, common_dtype(input, exponent))
    for bit in f"{exponent:b}"[1:]:
        result = result * result * input if bit == "1" else result * result
    return result.clone()


def _power_by_tensor(base: Any, exponent: Tensor) -> Tensor:
    """Square and multiply, for each bit of the exponent.

    A base other than 0, 1 and -1 overflows long before 2 ** `_EXPONENT_BITS`, so a larger exponent
    is replaced by one with the same parity. A negative one gives 0 for those other bases.
    """
    dtype, exponent = common_dtype(base, exponent), as_tensor(exponent, torch.int64)
    limit, is_negative = 2**_EXPONENT_BITS, exponent < 0
    bits = torch.where(is_negative | (exponent > limit - 1), exponent % 2 + (limit - 2), exponent)
    if isinstance(base, int):
        powers = torch.tensor([_wrapped(base**number) for number in range(limit)])
        result = powers.index_select(0, bits.reshape(-1)).reshape_as(bits)
        return as_tensor(result.masked_fill(is_negative, 0) if abs(base) > 1 else result, dtype)
    square = base = as_tensor(base, torch.int64)
    result = (~is_negative | (base.abs() == 1)).long()
    for _ in range(_EXPONENT_BITS):
        result = torch.where((bits % 2).bool(), result * square, result)
        bits, square = torch.floor_divide(bits, 2), square * square
    return as_tensor(result, dtype)


def _wrapped(number: int) -> int:
    """Wrap a number around as int64 does."""
    return (number + 2**_SIGN_BIT) % 2 ** (_SIGN_BIT + 1) - 2**_SIGN_BIT


@rewrite("threshold", "threshold of integers")
def _threshold(target: Target, input: Tensor, threshold: float, value: float) -> Any:
    if input.is_floating_point():
        return NotImplemented
    return input.masked_fill(input <= int(threshold), int(value))


@rewrite("logsumexp", "logsumexp of integers")
def _logsumexp(target: Target, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Turn integers into floats first, as torch does and the exporters do not."""
    if input.is_floating_point():
        return NotImplemented
    return as_float(input).logsumexp(*args, **kwargs)


@rewrite("ceil", "rounding of integers")
@rewrite("floor", "rounding of integers")
@rewrite("round", "rounding of integers")
@rewrite("trunc", "rounding of integers")
def _rounded(target: Target, input: Tensor, decimals: int = 0) -> Any:
    """Leave integers as they are, since ONNX rounds only floats."""
    return NotImplemented if input.is_floating_point() or decimals else input.clone()

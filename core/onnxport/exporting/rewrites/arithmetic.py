"""Division that rounds, remainders, and the operators on integers that the exporters get wrong.

TorchScript's floor division of integers is repaired in `symbolics.py`, which sees the graph and
can leave it alone where it divides sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_float, as_floats, as_tensor, common_dtype
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_SIGN_BIT = 63
_EXPONENT_BITS = 7


@rewrite("div", "division with rounding")
def _div(export: ExportInfo, input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    dtype = common_dtype(input, other)
    if not dtype.is_floating_point and export.exporter == "torchscript":
        return NotImplemented
    input, other = as_tensor(input, dtype), as_tensor(other, dtype)
    if dtype.is_floating_point and rounding_mode == "floor":
        return _floor_of_quotient(input, other)
    if dtype.is_floating_point:
        # TorchScript truncates by a cast to int64, which cannot hold every float.
        return _trunc(export, input / other)
    # dynamo divides integers as float32, which has only 24 bits.
    if rounding_mode == "floor":
        return torch.floor_divide(input, other)
    return torch.floor_divide(input.abs(), other.abs()) * input.sign() * other.sign()


@rewrite("floor_divide", "division with rounding")
def _floor_divide(export: ExportInfo, input: Any, other: Any) -> Any:
    return _div(export, input, other, "floor")


@rewrite("remainder")
def _remainder(export: ExportInfo, input: Any, other: Any) -> Any:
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
def _fmod(export: ExportInfo, input: Tensor, other: Any) -> Any:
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


@rewrite("bitwise_left_shift", "bit shifts")
def _left_shift(export: ExportInfo, input: Any, other: Any) -> Any:
    """Multiply by a power of two.

    ONNX shifts only unsigned integers, and does not say what a shift past the width gives.
    """
    dtype = common_dtype(input, other)
    factors = [*(2**bits for bits in range(_SIGN_BIT)), -(2**_SIGN_BIT), 0]
    return as_tensor(as_tensor(input, torch.int64) * _looked_up(factors, other), dtype)


@rewrite("bitwise_right_shift", "bit shifts")
def _right_shift(export: ExportInfo, input: Any, other: Any) -> Any:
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
def _pow(export: ExportInfo, input: Any, exponent: Any) -> Any:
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


@rewrite("threshold")
def _threshold(export: ExportInfo, input: Tensor, threshold: float, value: float) -> Any:
    """Fill by a mask. TorchScript knows only the case of a ReLU, and dynamo only floats."""
    if not input.is_floating_point():
        threshold, value = int(threshold), int(value)
    return input.masked_fill((input < threshold) | (input == threshold), value)


@rewrite("logsumexp", "logsumexp of integers")
def _logsumexp(export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Turn integers into floats first, as torch does and the exporters do not."""
    if input.is_floating_point():
        return NotImplemented
    return as_float(input).logsumexp(*args, **kwargs)


@rewrite("ceil", "rounding of integers")
@rewrite("floor", "rounding of integers")
@rewrite("round", "rounding of integers")
def _rounded(export: ExportInfo, input: Tensor, decimals: int = 0) -> Any:
    """Leave integers as they are, since ONNX rounds only floats."""
    return NotImplemented if input.is_floating_point() or decimals else input.clone()


@rewrite("trunc")
def _trunc(export: ExportInfo, input: Tensor) -> Any:
    if not input.is_floating_point():
        return input.clone()
    return torch.where(input < 0, input.ceil(), input.floor())


@contextmanager
def sizes_roundable(export: ExportInfo) -> Iterator[None]:
    """Let Python's `round` take a size in a trace, where it is a tensor."""
    with ExitStack() as stack:
        if export.exporter == "torchscript":
            stack.enter_context(patch.object(Tensor, "__round__", _nearest_integer, create=True))
        yield


def _nearest_integer(number: Tensor) -> Tensor:
    return number.round().long() if number.is_floating_point() else number

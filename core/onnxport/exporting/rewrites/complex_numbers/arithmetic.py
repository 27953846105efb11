"""Sums, quotients and the elementary functions of complex values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.complex_numbers.products import product, times
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target

_MAX_REPEATED_PRODUCT = 8
"""A whole power up to this is multiplied out, which is more exact than going by the logarithm."""


@lowers("add")
def _add(target: Target, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    input, other = as_parts(input), as_parts(other)
    other = other if alpha == 1 else times(other, alpha)
    return Parts(input.real + other.real, input.imag + other.imag)


@lowers("sub", "subtract")
def _sub(target: Target, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    input, other = as_parts(input), as_parts(other)
    other = other if alpha == 1 else times(other, alpha)
    return Parts(input.real - other.real, input.imag - other.imag)


@lowers("rsub")
def _rsub(target: Target, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _sub(target, other, input, alpha=alpha)


@lowers("addcmul")
def _addcmul(target: Target, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return _add(target, input, times(as_parts(tensor1), tensor2), alpha=value)


@lowers("addmm", "addmv", "baddbmm")
def _addmm(
    target: Target, input: Parts, left: Parts, right: Parts, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    # With a beta of zero the input may be uninitialized memory.
    start = 0 if beta == 0 else times(input, beta)
    return _add(target, start, product(torch.matmul, left, right), alpha=alpha)


@lowers("lerp")
def _lerp(target: Target, input: Parts, end: Parts, weight: Any) -> Any:
    return _add(target, input, times(_sub(target, end, input), weight))


@lowers("div", "truediv", "true_divide")
def _div(target: Target, input: Any, other: Any, *, rounding_mode: None = None) -> Any:
    if not isinstance(other, Parts):
        return input.map(lambda part: part / other)
    return times(input, _reciprocal(target, other))


@lowers("reciprocal")
def _reciprocal(target: Target, input: Parts) -> Any:
    size = _abs(target, input)
    return Parts(input.real / size / size, -input.imag / size / size)


@lowers("conj", "conj_physical", "_conj")
def _conj(target: Target, input: Parts) -> Any:
    return Parts(input.real.clone(), -input.imag)


@lowers("mH", "H", "adjoint")
def _adjoint(target: Target, input: Parts) -> Any:
    return _conj(target, input).map(lambda part: part.transpose(-2, -1))


@lowers("abs", "absolute")
def _abs(target: Target, input: Parts) -> Any:
    """Scale by the larger part first.

    The squares of the parts could overflow or vanish, in half precision already at 256.
    """
    if not isinstance(input.real, Tensor):
        return math.hypot(input.real, input.imag)
    real, imag = input.real.abs(), input.imag.abs()
    larger = real.maximum(imag)
    ratio = real.minimum(imag) / larger.masked_fill(~(larger > 0), 1.0)
    return larger * (1 + ratio * ratio).sqrt()


@lowers("angle")
def _angle(target: Target, input: Parts) -> Any:
    return torch.atan2(input.imag, input.real)


@lowers("sgn")
def _sgn(target: Target, input: Parts) -> Any:
    size = _abs(target, input)
    return _div(target, input, size.masked_fill(size == 0, 1.0))


@lowers("exp")
def _exp(target: Target, input: Parts) -> Any:
    size = input.real.exp()
    return Parts(size * input.imag.cos(), size * input.imag.sin())


@lowers("log")
def _log(target: Target, input: Parts) -> Any:
    return Parts(_abs(target, input).log(), _angle(target, input))


@lowers("log2")
def _log2(target: Target, input: Parts) -> Any:
    return _div(target, _log(target, input), math.log(2))


@lowers("log10")
def _log10(target: Target, input: Parts) -> Any:
    return _div(target, _log(target, input), math.log(10))


@lowers("expm1")
def _expm1(target: Target, input: Parts) -> Any:
    """Use a form that does not cancel near zero."""
    half_sin = (input.imag / 2).sin()
    real = input.real.expm1() * input.imag.cos() - 2 * half_sin * half_sin
    return Parts(real, _exp(target, input).imag)


@lowers("sqrt")
def _sqrt(target: Target, input: Parts) -> Any:
    """Find the larger part first, since the formula for the smaller one cancels."""
    larger = ((_abs(target, input) + input.real.abs()) / 2).sqrt()
    smaller = input.imag / (2 * larger.masked_fill(larger == 0, 1.0))
    is_left, is_below = input.real < 0, input.imag.reciprocal() < 0
    return Parts(
        torch.where(is_left, smaller.abs(), larger),
        torch.where(is_left, torch.where(is_below, -larger, larger), smaller),
    )


@lowers("rsqrt")
def _rsqrt(target: Target, input: Parts) -> Any:
    return _reciprocal(target, _sqrt(target, input))


@lowers("square")
def _square(target: Target, input: Parts) -> Any:
    return times(input, input)


@lowers("pow")
def _pow(target: Target, input: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in range(1, _MAX_REPEATED_PRODUCT + 1):
        result = input.map(torch.clone)
        for _ in range(int(exponent) - 1):
            result = times(result, input)
        return result
    base, exponent = as_parts(input), as_parts(exponent)
    dtype = torch.result_type(base.real, exponent.real)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    base = base.map(lambda part: as_tensor(part, dtype))
    # Zero has no logarithm. Its powers are those of the real zero.
    is_zero = _eq(target, base, 0)
    logarithm = _log(target, Parts(base.real.masked_fill(is_zero, 1.0), base.imag))
    power = _exp(target, times(logarithm, exponent))
    of_zero = torch.zeros_like(power.real) ** exponent.real
    return Parts(torch.where(is_zero, of_zero, power.real), power.imag)


def _cosh_and_sinh(input: Tensor) -> tuple[Tensor, Tensor]:
    """Compute both from `exp` and `tanh`, since the TorchScript exporter has neither."""
    cosh = (input.exp() + (-input).exp()) / 2
    return cosh, cosh * input.tanh()


@lowers("sin")
def _sin(target: Target, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.imag)
    return Parts(input.real.sin() * cosh, input.real.cos() * sinh)


@lowers("cos")
def _cos(target: Target, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.imag)
    return Parts(input.real.cos() * cosh, -input.real.sin() * sinh)


@lowers("sinh")
def _sinh(target: Target, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.real)
    return Parts(sinh * input.imag.cos(), cosh * input.imag.sin())


@lowers("cosh")
def _cosh(target: Target, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.real)
    return Parts(cosh * input.imag.cos(), sinh * input.imag.sin())


@lowers("tan")
def _tan(target: Target, input: Parts) -> Any:
    swapped = _tanh(target, Parts(input.imag, input.real))
    return Parts(swapped.imag, swapped.real)


@lowers("tanh")
def _tanh(target: Target, input: Parts) -> Any:
    """Use the addition theorem, in a form that cannot overflow."""
    tanh, cos, sin = input.real.tanh(), input.imag.cos(), input.imag.sin()
    return _div(target, Parts(tanh * cos, sin), Parts(cos, tanh * sin))


@lowers("sigmoid")
def _sigmoid(target: Target, input: Parts) -> Any:
    tanh = _tanh(target, _div(target, input, 2))
    return Parts((tanh.real + 1) / 2, tanh.imag / 2)


@lowers("eq")
def _eq(target: Target, input: Any, other: Any) -> Any:
    input, other = as_parts(input), as_parts(other)
    return (input.real == other.real) & (input.imag == other.imag)


@lowers("ne")
def _ne(target: Target, input: Any, other: Any) -> Any:
    return ~_eq(target, input, other)


@lowers("isnan")
def _isnan(target: Target, input: Parts) -> Any:
    return input.real.isnan() | input.imag.isnan()


@lowers("isinf")
def _isinf(target: Target, input: Parts) -> Any:
    return input.real.isinf() | input.imag.isinf()


@lowers("isfinite")
def _isfinite(target: Target, input: Parts) -> Any:
    return input.real.isfinite() & input.imag.isfinite()


@lowers("var")
def _var(target: Target, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return input.real.var(*args, **kwargs) + input.imag.var(*args, **kwargs)


@lowers("std")
def _std(target: Target, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return _var(target, input, *args, **kwargs).sqrt()


@lowers("normalize")
def _normalize(
    target: Target, input: Parts, p: float = 2.0, dim: Any = 1, eps: float = 1e-12
) -> Any:
    return _div(target, input, _norm(target, input, p, dim, keepdim=True).clamp_min(eps))


@lowers("linalg_vector_norm")
def _vector_norm(target: Target, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return torch.linalg.vector_norm(_abs(target, input), *args, **kwargs)


@lowers("linalg_norm")
def _linalg_norm(target: Target, input: Parts, ord: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Take the norm of the absolute values, unless it goes by singular values."""
    dim = args[0] if args else kwargs.get("dim")
    axes = input.real.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if axes == 2 and ord in ("nuc", 2, -2):
        return NotImplemented
    return torch.linalg.norm(_abs(target, input), ord, *args, **kwargs)


@lowers("norm")
def _norm(target: Target, input: Parts, p: Any = "fro", *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if p == "nuc" else torch.norm(_abs(target, input), p, *args, **kwargs)

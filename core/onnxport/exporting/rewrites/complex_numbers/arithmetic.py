"""Products, sums, quotients and the elementary functions of complex values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import ExportInfo

_MAX_REPEATED_PRODUCT = 8
"""A whole power up to this is multiplied out, which is more exact than going by the logarithm."""


def product(multiply: Callable[..., Any], *factors: Any) -> Parts:
    """Multiply complex factors, by applying `multiply` to their parts.

    `multiply` is linear in each of its real arguments. Some of the factors may be real.
    """
    index = next(i for i, factor in enumerate(factors) if isinstance(factor, Parts))
    choices = [
        (*factors[:index], part, *factors[index + 1 :])
        for part in (factors[index].real, factors[index].imag)
    ]
    if not any(isinstance(factor, Parts) for factor in choices[0]):
        return Parts(*(multiply(*choice) for choice in choices))
    first, second = (product(multiply, *choice) for choice in choices)
    return Parts(first.real - second.imag, first.imag + second.real)


def _times(input: Any, other: Any) -> Parts:
    return product(lambda left, right: left * right, input, other)


@lowers("mul", "multiply")
def _mul(export: ExportInfo, input: Any, other: Any) -> Any:
    return _times(input, other)


def _of_two(
    func: Any, export: ExportInfo, input: Any, other: Any, *args: Any, **kwargs: Any
) -> Any:
    return product(lambda left, right: func(left, right, *args, **kwargs), input, other)


for _name in ("matmul", "mm", "bmm", "mv", "dot", "inner", "outer", "kron", "tensordot"):
    lowers(_name)(partial(_of_two, getattr(torch, _name)))
lowers("linalg_matmul")(partial(_of_two, torch.matmul))


@lowers("vdot")
def _vdot(export: ExportInfo, input: Parts, other: Parts) -> Any:
    return product(torch.dot, Parts(input.real, -input.imag), other)


@lowers("linalg_vecdot")
def _vecdot(export: ExportInfo, input: Parts, y: Parts, *, dim: int = -1) -> Any:
    return _times(Parts(input.real, -input.imag), y).map(lambda part: part.sum(dim))


@lowers("einsum")
def _einsum(export: ExportInfo, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        return NotImplemented
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    return product(partial(torch.einsum, equation), *factors)


@lowers("linalg_solve")
def _solve(export: ExportInfo, input: Parts, B: Parts) -> Any:
    """Solve a real system of twice the size, with the imaginary parts below the real ones."""
    is_vector = B.real.ndim == 1 or (
        B.real.ndim == input.real.ndim - 1 and B.real.shape == input.real.shape[:-1]
    )
    right = B.map(lambda part: part.unsqueeze(-1)) if is_vector else B
    right_side = torch.cat([right.real, right.imag], -2)
    while right_side.ndim < input.real.ndim:
        # With one axis fewer than the matrix, it could pass for a batch of vectors.
        right_side = right_side.unsqueeze(0)
    result = Parts(*torch.linalg.solve(_real_matrix(input), right_side).chunk(2, -2))
    return result.map(lambda part: part.select(-1, 0)) if is_vector else result


@lowers("linalg_inv", "inverse")
def _inverse(export: ExportInfo, input: Parts) -> Any:
    return Parts(*torch.linalg.inv(_real_matrix(input)).chunk(2, -1)[0].chunk(2, -2))


def _real_matrix(matrix: Parts) -> Any:
    top, bottom = [matrix.real, -matrix.imag], [matrix.imag, matrix.real]
    return torch.cat([torch.cat(top, -1), torch.cat(bottom, -1)], -2)


def _layer(
    func: Any,
    export: ExportInfo,
    input: Any,
    weight: Any,
    bias: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def apply(values: Any, weights: Any, offset: Any = None) -> Any:
        return func(values, weights, offset, *args, **kwargs)

    real_bias, imag_bias = (None, None) if bias is None else (bias.real, bias.imag)
    return Parts(
        apply(input.real, weight.real, real_bias) - apply(input.imag, weight.imag),
        apply(input.real, weight.imag, imag_bias) + apply(input.imag, weight.real),
    )


for _name in ("linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))):
    lowers(_name)(partial(_layer, getattr(functional, _name)))


@lowers("add")
def _add(export: ExportInfo, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    input, other = as_parts(input), as_parts(other)
    other = other if alpha == 1 else _times(other, alpha)
    return Parts(input.real + other.real, input.imag + other.imag)


@lowers("sub", "subtract")
def _sub(export: ExportInfo, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    input, other = as_parts(input), as_parts(other)
    other = other if alpha == 1 else _times(other, alpha)
    return Parts(input.real - other.real, input.imag - other.imag)


@lowers("rsub")
def _rsub(export: ExportInfo, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _sub(export, other, input, alpha=alpha)


@lowers("addcmul")
def _addcmul(export: ExportInfo, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return _add(export, input, _times(as_parts(tensor1), tensor2), alpha=value)


@lowers("addmm", "addmv", "baddbmm")
def _addmm(
    export: ExportInfo, input: Parts, left: Parts, right: Parts, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    # With a beta of zero the input may be uninitialized memory.
    start = 0 if beta == 0 else _times(input, beta)
    return _add(export, start, product(torch.matmul, left, right), alpha=alpha)


@lowers("lerp")
def _lerp(export: ExportInfo, input: Parts, end: Parts, weight: Any) -> Any:
    return _add(export, input, _times(_sub(export, end, input), weight))


@lowers("div", "truediv", "true_divide")
def _div(export: ExportInfo, input: Any, other: Any, *, rounding_mode: None = None) -> Any:
    if not isinstance(other, Parts):
        return input.map(lambda part: part / other)
    return _times(input, _reciprocal(export, other))


@lowers("reciprocal")
def _reciprocal(export: ExportInfo, input: Parts) -> Any:
    size = _abs(export, input)
    return Parts(input.real / size / size, -input.imag / size / size)


@lowers("conj", "conj_physical", "_conj")
def _conj(export: ExportInfo, input: Parts) -> Any:
    return Parts(input.real.clone(), -input.imag)


@lowers("mH", "H", "adjoint")
def _adjoint(export: ExportInfo, input: Parts) -> Any:
    return _conj(export, input).map(lambda part: part.transpose(-2, -1))


@lowers("abs", "absolute")
def _abs(export: ExportInfo, input: Parts) -> Any:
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
def _angle(export: ExportInfo, input: Parts) -> Any:
    return torch.atan2(input.imag, input.real)


@lowers("sgn")
def _sgn(export: ExportInfo, input: Parts) -> Any:
    size = _abs(export, input)
    return _div(export, input, size.masked_fill(size == 0, 1.0))


@lowers("exp")
def _exp(export: ExportInfo, input: Parts) -> Any:
    size = input.real.exp()
    return Parts(size * input.imag.cos(), size * input.imag.sin())


@lowers("log")
def _log(export: ExportInfo, input: Parts) -> Any:
    return Parts(_abs(export, input).log(), _angle(export, input))


@lowers("log2")
def _log2(export: ExportInfo, input: Parts) -> Any:
    return _div(export, _log(export, input), math.log(2))


@lowers("log10")
def _log10(export: ExportInfo, input: Parts) -> Any:
    return _div(export, _log(export, input), math.log(10))


@lowers("expm1")
def _expm1(export: ExportInfo, input: Parts) -> Any:
    """Use a form that does not cancel near zero."""
    half_sin = (input.imag / 2).sin()
    real = input.real.expm1() * input.imag.cos() - 2 * half_sin * half_sin
    return Parts(real, _exp(export, input).imag)


@lowers("sqrt")
def _sqrt(export: ExportInfo, input: Parts) -> Any:
    """Find the larger part first, since the formula for the smaller one cancels."""
    larger = ((_abs(export, input) + input.real.abs()) / 2).sqrt()
    smaller = input.imag / (2 * larger.masked_fill(larger == 0, 1.0))
    is_left, is_below = input.real < 0, input.imag.reciprocal() < 0
    return Parts(
        torch.where(is_left, smaller.abs(), larger),
        torch.where(is_left, torch.where(is_below, -larger, larger), smaller),
    )


@lowers("rsqrt")
def _rsqrt(export: ExportInfo, input: Parts) -> Any:
    return _reciprocal(export, _sqrt(export, input))


@lowers("square")
def _square(export: ExportInfo, input: Parts) -> Any:
    return _times(input, input)


@lowers("pow")
def _pow(export: ExportInfo, input: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in range(1, _MAX_REPEATED_PRODUCT + 1):
        result = input.map(torch.clone)
        for _ in range(int(exponent) - 1):
            result = _times(result, input)
        return result
    base, exponent = as_parts(input), as_parts(exponent)
    dtype = torch.result_type(base.real, exponent.real)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    base = base.map(lambda part: as_tensor(part, dtype))
    # Zero has no logarithm. Its powers are those of the real zero.
    is_zero = _eq(export, base, 0)
    logarithm = _log(export, Parts(base.real.masked_fill(is_zero, 1.0), base.imag))
    power = _exp(export, _times(logarithm, exponent))
    of_zero = torch.zeros_like(power.real) ** exponent.real
    return Parts(torch.where(is_zero, of_zero, power.real), power.imag)


def _cosh_and_sinh(input: Tensor) -> tuple[Tensor, Tensor]:
    """Compute both from `exp` and `tanh`, since the TorchScript exporter has neither."""
    cosh = (input.exp() + (-input).exp()) / 2
    return cosh, cosh * input.tanh()


@lowers("sin")
def _sin(export: ExportInfo, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.imag)
    return Parts(input.real.sin() * cosh, input.real.cos() * sinh)


@lowers("cos")
def _cos(export: ExportInfo, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.imag)
    return Parts(input.real.cos() * cosh, -input.real.sin() * sinh)


@lowers("sinh")
def _sinh(export: ExportInfo, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.real)
    return Parts(sinh * input.imag.cos(), cosh * input.imag.sin())


@lowers("cosh")
def _cosh(export: ExportInfo, input: Parts) -> Any:
    cosh, sinh = _cosh_and_sinh(input.real)
    return Parts(cosh * input.imag.cos(), sinh * input.imag.sin())


@lowers("tan")
def _tan(export: ExportInfo, input: Parts) -> Any:
    swapped = _tanh(export, Parts(input.imag, input.real))
    return Parts(swapped.imag, swapped.real)


@lowers("tanh")
def _tanh(export: ExportInfo, input: Parts) -> Any:
    """Use the addition theorem, in a form that cannot overflow."""
    tanh, cos, sin = input.real.tanh(), input.imag.cos(), input.imag.sin()
    return _div(export, Parts(tanh * cos, sin), Parts(cos, tanh * sin))


@lowers("sigmoid")
def _sigmoid(export: ExportInfo, input: Parts) -> Any:
    tanh = _tanh(export, _div(export, input, 2))
    return Parts((tanh.real + 1) / 2, tanh.imag / 2)


@lowers("eq")
def _eq(export: ExportInfo, input: Any, other: Any) -> Any:
    input, other = as_parts(input), as_parts(other)
    return (input.real == other.real) & (input.imag == other.imag)


@lowers("ne")
def _ne(export: ExportInfo, input: Any, other: Any) -> Any:
    return ~_eq(export, input, other)


@lowers("isnan")
def _isnan(export: ExportInfo, input: Parts) -> Any:
    return input.real.isnan() | input.imag.isnan()


@lowers("isinf")
def _isinf(export: ExportInfo, input: Parts) -> Any:
    return input.real.isinf() | input.imag.isinf()


@lowers("isfinite")
def _isfinite(export: ExportInfo, input: Parts) -> Any:
    return input.real.isfinite() & input.imag.isfinite()


@lowers("var")
def _var(export: ExportInfo, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return input.real.var(*args, **kwargs) + input.imag.var(*args, **kwargs)


@lowers("std")
def _std(export: ExportInfo, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return _var(export, input, *args, **kwargs).sqrt()


@lowers("normalize")
def _normalize(
    export: ExportInfo, input: Parts, p: float = 2.0, dim: Any = 1, eps: float = 1e-12
) -> Any:
    return _div(export, input, _norm(export, input, p, dim, keepdim=True).clamp_min(eps))


@lowers("linalg_vector_norm")
def _vector_norm(export: ExportInfo, input: Parts, *args: Any, **kwargs: Any) -> Any:
    return torch.linalg.vector_norm(_abs(export, input), *args, **kwargs)


@lowers("linalg_norm")
def _linalg_norm(
    export: ExportInfo, input: Parts, ord: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Take the norm of the absolute values, unless it goes by singular values."""
    dim = args[0] if args else kwargs.get("dim")
    axes = input.real.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if axes == 2 and ord in ("nuc", 2, -2):
        return NotImplemented
    return torch.linalg.norm(_abs(export, input), ord, *args, **kwargs)


@lowers("norm")
def _norm(export: ExportInfo, input: Parts, p: Any = "fro", *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if p == "nuc" else torch.norm(_abs(export, input), p, *args, **kwargs)

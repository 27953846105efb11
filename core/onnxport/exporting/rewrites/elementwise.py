"""Elementwise functions that an exporter lacks, or gets wrong near zero or in their tails.

The relatives of the error function and of the gamma function are as exact as float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import (
    as_float,
    as_floats,
    as_tensor,
    common_dtype,
    is_nan,
    larger,
    smaller,
)
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
"""The Chebyshev fit known from Numerical Recipes, from the constant term up."""
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_STIRLING_SHIFT = 7
"""From here up, Stirling's series with those Bernoulli numbers is right to eleven digits."""


@rewrite("log_sigmoid", "logsigmoid")
def _log_sigmoid(export: ExportInfo, input: Tensor) -> Any:
    """Use Softplus. As the log of a sigmoid, it would be minus infinity from -18 down."""
    return -functional.softplus(-input)


@rewrite("atan2")
def _atan2(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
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
def _log1p(export: ExportInfo, input: Tensor) -> Any:
    """Compute `log1p` so that it is exact near zero.

    The exporters compute `log(1 + x)`, and that sum drops the digits of a small `x`.
    """
    return _exact_log1p(as_float(input))


def _exact_log1p(input: Tensor) -> Tensor:
    total = 1 + input
    kept = total - 1
    # The logarithm is right for the part of `x` that the sum kept, and is scaled up to all of it.
    scaled = torch.where(kept == input, total.log(), total.log() * (input / kept))
    return torch.where(kept == 0, input, scaled)


@rewrite("expm1")
def _expm1(export: ExportInfo, input: Tensor) -> Any:
    """Use a product with `tanh` near zero, where the exporters' `exp(x) - 1` cancels."""
    input = as_float(input)
    power = input.exp()
    return torch.where(input.abs() < 1, torch.tanh(input / 2) * (power + 1), power - 1)


@rewrite("logaddexp")
def _logaddexp(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    """Factor out the larger term. dynamo does not, and its exponentials overflow from 89 up."""
    input, other = as_floats(input, other)
    return torch.maximum(input, other) + _exact_log1p(torch.exp(-_gap(input, other)))


@rewrite("logaddexp2")
def _logaddexp2(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    input, other = as_floats(input, other)
    smaller_part = torch.exp(_gap(input, other) * -math.log(2))
    return torch.maximum(input, other) + _exact_log1p(smaller_part) / math.log(2)


def _gap(input: Tensor, other: Tensor) -> Tensor:
    """Return the absolute difference, which is zero and not NaN between equal infinities."""
    return (input - other).abs().masked_fill(input == other, 0.0)


@rewrite("softplus", "softplus with a threshold", only="torchscript")
def _softplus(export: ExportInfo, input: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """Apply a threshold below the default, which the exporter ignores."""
    if threshold >= 20:
        return NotImplemented
    return torch.where(input * beta > threshold, input, functional.softplus(input, beta))


@rewrite("hypot")
def _hypot(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    """Scale by the longer side first, since the squares would overflow or vanish."""
    first, second = (side.abs() for side in as_floats(input, other))
    longer, shorter = torch.maximum(first, second), torch.minimum(first, second)
    ratio = (shorter / longer).masked_fill(shorter == longer, 1.0)
    length = longer * (1 + ratio * ratio).sqrt()
    return length.masked_fill((first == math.inf) | (second == math.inf), math.inf)


@rewrite("fmax")
def _fmax(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    return _ignoring_nan(export, larger, input, other)


@rewrite("fmin")
def _fmin(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    return _ignoring_nan(export, smaller, input, other)


def _ignoring_nan(export: ExportInfo, pick: Any, input: Tensor, other: Tensor) -> Tensor:
    dtype = common_dtype(input, other)
    if not dtype.is_floating_point:
        return pick(export, input.long(), other.long()).to(dtype)
    input, other = as_floats(input, other)
    extreme = torch.where(is_nan(input), other, pick(export, input, other))
    return torch.where(is_nan(other), input, extreme)


@rewrite("copysign")
def _copysign(export: ExportInfo, input: Tensor, other: Any) -> Any:
    input, other = as_floats(input, other)
    return input.abs() * (1 - 2 * _has_minus_sign(other).to(input.dtype))


@rewrite("signbit")
def _signbit(export: ExportInfo, input: Tensor) -> Any:
    return _has_minus_sign(input) if input.is_floating_point() else input < 0


def _of_float32(name: str) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    """Register a function of one tensor. float64 is left alone, since it needs more digits."""

    def register(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        @rewrite(name)
        def call(export: ExportInfo, input: Tensor) -> Any:
            input = as_float(input)
            return function(input) if input.dtype == torch.float32 else NotImplemented

        return function

    return register


def _logarithm(base: int, x: Tensor) -> Tensor:
    """Take the logarithm of what is left over the nearest power of the base.

    The exporters divide two natural logarithms. At a power that can end just below the whole
    number, and `log2(count).long()` is then one too low.
    """
    largest = math.floor(math.log(torch.finfo(x.dtype).max, base)) - 1
    whole = (x.log() / math.log(base) + 0.5).floor().clamp(-largest, largest)
    return whole + (x / as_tensor(base, x.dtype).pow(whole)).log() / math.log(base)


for _base in (2, 10):
    _of_float32(f"log{_base}")(partial(_logarithm, _base))


@_of_float32("erfc")
def _erfc(x: Tensor) -> Tensor:
    """Compute the tail from a fit. dynamo computes `1 - erf(x)`, which is zero from 4 up."""
    factor, exponent = _scaled_tail(x)
    tail = factor * torch.exp(exponent - x * x)
    return torch.where(x < 0, 2 - tail, tail)


@_of_float32("erfcx")
def _erfcx(x: Tensor) -> Tensor:
    factor, exponent = _scaled_tail(x)
    tail = factor * exponent.exp()
    return torch.where(x < 0, 2 * torch.exp(x * x) - tail, tail)


@_of_float32("log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    factor, exponent = _scaled_tail(x * math.sqrt(0.5))
    log_tail = (factor / 2).log() + exponent - x * x / 2
    return torch.where(x < 0, log_tail, _exact_log1p(-log_tail.exp()))


def _scaled_tail(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a factor and an exponent, such that `erfcx(abs(x))` is `factor * exp(exponent)`."""
    t = 1 / (1 + x.abs() / 2)
    return t, _polynomial(_ERFC_FIT, t)


@_of_float32("erfinv")
def _erfinv(x: Tensor) -> Tensor:
    return x * _erfinv_ratio((1 - x) * (1 + x))


@_of_float32("ndtri")
def _ndtri(p: Tensor) -> Tensor:
    return (2 * p - 1) * math.sqrt(2) * _erfinv_ratio(4 * p * (1 - p))


def _erfinv_ratio(rest: Tensor) -> Tensor:
    """Compute `erfinv(x) / x` from `1 - x * x`, which keeps the digits of the tails."""
    root = (4 - rest.log()).sqrt()
    fit = _erfinv_fit()
    offset, scale = map(float, fit.mapparms())
    return root * _polynomial(fit.coef.real.tolist(), offset + scale / root)


@functools.cache
def _erfinv_fit() -> np.polynomial.Polynomial:
    """Fit `erfinv(x) / x / root` as a polynomial in `1 / root`.

    That is smooth down to the smallest float32.
    """

    def exact(reciprocal: float) -> float:
        rest = math.exp(4 - reciprocal**-2)
        x = math.sqrt(1 - rest)
        return -NormalDist().inv_cdf(rest / (1 + x) / 2) / math.sqrt(2) / x * reciprocal

    domain = [0.09, 0.5]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 14, domain)
    return fit.convert(domain, np.polynomial.Polynomial)


@_of_float32("gammaln")
@_of_float32("lgamma")
def _lgamma(input: Tensor) -> Tensor:
    """Use Stirling's series at a larger argument, and the reflection formula below zero."""
    x = input.double()
    z = torch.where(x < 0, 1 - x, x)
    shifted, skipped = z + _STIRLING_SHIFT, z
    for step in range(1, _STIRLING_SHIFT):
        skipped = skipped * (z + step)
    series = [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]
    result = (shifted - 0.5) * shifted.log() - shifted + math.log(2 * math.pi) / 2 - skipped.log()
    result = result + _polynomial(series, 1 / (shifted * shifted)) / shifted
    reflected = math.log(math.pi) - torch.sin(_angle(input)).abs().log() - result
    result = torch.where(x < 0, reflected, result).float().masked_fill(input.isinf(), math.inf)
    return result.masked_fill((input == 1) | (input == 2), 0.0)


@rewrite("mvlgamma")
@rewrite("multigammaln", "mvlgamma")
def _mvlgamma(export: ExportInfo, input: Tensor, p: int) -> Any:
    input = as_float(input)
    if input.dtype != torch.float32:
        return NotImplemented
    terms = _lgamma(input.unsqueeze(-1) - torch.arange(p) * 0.5)
    return terms.sum(input.ndim) + p * (p - 1) * math.log(math.pi) / 4


@_of_float32("psi")
@_of_float32("digamma")
def _digamma(input: Tensor) -> Tensor:
    x = input.double()
    z = torch.where(x < 0, 1 - x, x)
    shifted = z + _STIRLING_SHIFT
    series = [0.0, *(number / n for n, number in _BERNOULLI.items())]
    result = shifted.log() - 0.5 / shifted - _polynomial(series, 1 / (shifted * shifted))
    for step in range(_STIRLING_SHIFT):
        result = result - 1 / (z + step if step else z)
    angle = _angle(input)
    cotangent = torch.sin(angle + math.pi / 2) / torch.sin(angle)
    reflected = (result - math.pi * cotangent).masked_fill(angle == 0, math.nan)
    return torch.where(x < 0, reflected, result).float()


def _angle(x: Tensor) -> Tensor:
    """Return pi times the distance from the nearest whole number, in float64."""
    return (x - x.round()).double() * math.pi


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Evaluate a polynomial, whose coefficients run from the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result

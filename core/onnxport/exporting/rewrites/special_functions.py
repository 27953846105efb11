"""The relatives of the error function and of the gamma function, as exact as float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.exporting.rewrites.elementwise import log1p
from onnxport.exporting.rewrites.operands import as_float
from onnxport.exporting.rewrites.table import Target, rewrite

_ERFC_FIT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)
"""The Chebyshev fit known from Numerical Recipes, from the constant term up."""
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_STIRLING_SHIFT = 7
"""From here up, Stirling's series with those Bernoulli numbers is right to eleven digits."""


def _of_float32(name: str) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    """Register a function of one tensor. float64 is left alone, since it needs more digits."""

    def register(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        @rewrite(name)
        def call(target: Target, input: Tensor) -> Any:
            input = as_float(input)
            return function(input) if input.dtype == torch.float32 else NotImplemented

        return function

    return register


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
    return torch.where(x < 0, log_tail, log1p(-log_tail.exp()))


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
def _mvlgamma(target: Target, input: Tensor, p: int) -> Any:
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

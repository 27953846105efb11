"""Functions that ONNX Runtime has only in float32, written so that they keep float64's digits."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import INT64, Builder, Expr
from onnxport.graph.queries import Facts, as_written, attributes_of
from onnxport.graph.rules import Rule, each_node

_ERF_IS_ONE_FROM = 6
_ERF_STEPS = 64
"""How many values are stored for each unit of the argument."""
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _atan(x: Expr) -> Expr:
    """Correct the float32 angle by the tangent of what it lacks, which at that size is the same."""
    x = x.at_most(1e300).at_least(-1e300)
    rough = x.to(np.float32).op("Atan").to(x.dtype)
    sine, cosine = rough.op("Sin"), rough.op("Cos")
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _log1p(x: Expr) -> Expr:
    """Take the logarithm of the part of `x` that adding 1 keeps, and scale it up to all of it."""
    total = x + 1
    kept, logarithm = total - 1, total.op("Log")
    scaled = logarithm.where(x.op("Abs") > 0.5, logarithm * (x / kept))
    return x.where(x.op("Abs") < 1e-15, scaled)


def _expm1(x: Expr) -> Expr:
    return (x * 0.5).op("Tanh") * (x.op("Exp") + 1)


def _cosh(x: Expr) -> Expr:
    root = (x.op("Abs") * 0.5).op("Exp")
    return root * 0.5 * root + (root * root).op("Reciprocal") * 0.5


def _asinh(x: Expr) -> Expr:
    size = x.op("Abs").at_most(1e300)
    inverse = size.op("Reciprocal")
    result = _log1p(x.op("Abs") + size / (inverse + (inverse * inverse + 1).op("Sqrt")))
    return _with_sign_of(x, result)


def _erf(x: Expr) -> Expr:
    """Look up the next lower stored value, and integrate from there by Gauss's rule."""
    size = x.op("Abs").at_most(_ERF_IS_ONE_FROM)
    steps = (size * _ERF_STEPS).op("Floor").where(size > 0, 0)
    stored = [math.erf(step / _ERF_STEPS) for step in range(_ERF_IS_ONE_FROM * _ERF_STEPS + 1)]
    result = x.builder.constant(stored, x.dtype).op("Gather", steps.to(INT64))
    start = steps / _ERF_STEPS
    width = size - start
    for place, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
        point = start + width * ((place + 1) / 2)
        result = result + (point * point).op("Neg").op("Exp") * width * (weight / math.pi**0.5)
    return _with_sign_of(x, result)


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return size.op("Neg").where(x < 0, size)


def _softplus(x: Expr) -> Expr:
    return x.at_least(0) + _log1p(x.op("Abs").op("Neg").op("Exp"))


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return (x * alpha + beta).at_least(0).at_most(1)


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return x.where(x > 0, _expm1(x) * alpha)


def _celu(x: Expr, alpha: float = 1.0) -> Expr:
    return x.where(x > 0, _expm1(x / alpha) * alpha)


def _selu(x: Expr, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Expr:
    return _elu(x, alpha) * gamma


def _leaky_relu(x: Expr, alpha: float = 0.01) -> Expr:
    return x.where(x > 0, x * alpha)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Acos": lambda x: _atan(((1 - x) / (x + 1)).op("Sqrt")) * 2,
    "Acosh": lambda x: _log1p(x - 1 + (x - 1).op("Sqrt") * (x + 1).op("Sqrt")),
    "Asin": lambda x: _atan(x / ((1 - x) * (x + 1)).op("Sqrt")),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda x: (_log1p(x) - _log1p(x.op("Neg"))) * 0.5,
    "Celu": _celu,
    "Cosh": _cosh,
    "Elu": _elu,
    "Erf": _erf,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": _leaky_relu,
    "Mish": lambda x: x * _softplus(x).op("Tanh"),
    "PRelu": lambda x: x.where(x > 0, x * x.builder.input(1)),
    "Selu": _selu,
    "Sinh": lambda x: x.op("Tanh") * _cosh(x),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (x.op("Abs") + 1),
    "Tan": lambda x: x.op("Sin") / x.op("Cos"),
}
"""By operator, a function of its first input and of its attributes."""


def _spelled_out(builder: Builder, node: ir.Node) -> Expr:
    # An attribute holds only float32.
    selu = _SELU_ALPHA, _SELU_GAMMA
    settings = {name: as_written(value, selu) for name, value in attributes_of(node).items()}
    return _FUNCTIONS[node.op_type](builder.input(0), **settings)


def _is_float64(facts: Facts, node: ir.Node) -> bool:
    return facts.dtype(node.inputs[0]) == ir.DataType.DOUBLE


SPELLED_OUT = Rule(
    "spelled out a function that ONNX Runtime lacks in float64",
    _FUNCTIONS,
    each_node(_spelled_out),
    _is_float64,
)

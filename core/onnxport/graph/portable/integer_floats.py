"""Computes float64 arithmetic exactly with int64 operators, for runtimes that have no float64.

A number is held as the bits of its magnitude, negated if it is negative. Such integers are ordered
as the numbers are, so operators that only move values about, and Neg and Abs, stay as they are.
The others work on the mantissa and the exponent, and round to nearest even as the hardware does.
That takes about a hundred nodes for each, which suits sizes and single numbers only.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import INT64, Builder, Expr
from onnxport.spec import Array

_ONE = 2**52
"""The leading bit of a mantissa."""
_BIAS = 1075
"""A number is its mantissa times 2 ** (exponent - _BIAS)."""
_INFINITY = 2047 * _ONE
_POWERS = 2 ** np.arange(63)
_NORMAL_FLOAT32_POWERS = 2.0 ** np.arange(-126, 128)
_FLOAT32_POWERS = np.array([0, *2.0 ** np.arange(-149, 128), np.inf])


def encoded(numbers: Array) -> Array:
    """Return the integers that stand for these float64 numbers."""
    bits = np.array(np.abs(numbers)).view(np.int64)
    return np.where(numbers < 0, -bits, bits)


def write(builder: Builder, node: ir.Node, inputs: list[Expr], is_finite: bool) -> Expr:
    """Write one of the `OPERATORS`, and return its result.

    Those `inputs` that were float64 hold encoded numbers. `is_finite` leaves out the nodes that
    deal with infinity and NaN.
    """
    name = node.op_type
    if name in ("Cast", "CastLike"):
        source, target = builder.input(0).dtype, builder.read(node.outputs[0]).dtype
        return _cast(inputs[0], source, target)
    if name == "Reciprocal":
        name, inputs = "Div", [builder.constant(encoded(np.array(1.0))), *inputs]
    if name in _COMPARISONS:
        holds = builder.add(name, inputs, bool)
        return holds if is_finite else holds.op("And", _all_below(inputs, _INFINITY + 1))
    exact = _ARITHMETIC[name](*inputs)
    if is_finite:
        return exact
    is_ordinary = _all_below(inputs, _INFINITY)
    if name in ("Min", "Max"):
        return exact.where(_all_below(inputs, _INFINITY + 1), _INFINITY + 1)
    if name == "Div":
        is_ordinary = is_ordinary.op("And", inputs[1].op("Abs") > 0)
    # What is left gives 0, infinity or NaN, and float32 finds which.
    first, *others = map(_to_float32, inputs)
    return exact.where(is_ordinary, _from_float32(first.op(name, *others)))


def _all_below(numbers: list[Expr], limit: int) -> Expr:
    return reduce(lambda a, b: a.op("And", b), (number.op("Abs") < limit for number in numbers))


def _cast(value: Expr, source: np.dtype[np.generic], target: np.dtype[np.generic]) -> Expr:
    if source == np.float64:
        number = value
    elif source.kind in "iub":
        whole = value.to(INT64)
        number = _rounded(whole.op("Abs"), value.builder.constant(_BIAS)) * _sign(whole)
    else:
        number = _from_float32(value.to(np.float32))
    if target == np.float64:
        return number
    if target.kind == "b":
        return number.to(target)
    if target.kind in "iu":
        mantissa, exponent = _parts(number)
        whole = mantissa * _power(exponent - _BIAS) / _power(_BIAS - exponent)
        return (whole * _sign(number)).to(target)
    return _to_float32(number).to(target)


def _from_float32(value: Expr) -> Expr:
    builder, magnitude = value.builder, value.op("Abs")
    powers, is_finite = builder.constant(_NORMAL_FLOAT32_POWERS, np.float32), magnitude < np.inf
    position = (_count_reached(magnitude, powers) - 1).at_least(0)
    mantissa = (magnitude.where(is_finite, 0) / powers.op("Gather", position) * 2**23).to(INT64)
    number = _rounded(mantissa, position + (_BIAS - 126 - 23))
    special = builder.constant(_INFINITY).where(magnitude > 0, _INFINITY + 1)
    return number.where(is_finite, special) * _sign(value)


def _to_float32(number: Expr) -> Expr:
    mantissa, exponent = _parts(number)
    position = (exponent + (52 - _BIAS + 150)).at_least(0).at_most(len(_FLOAT32_POWERS) - 1)
    power = number.builder.constant(_FLOAT32_POWERS, np.float32).op("Gather", position)
    result = (mantissa * _sign(number)).to(np.float32) / _ONE * power
    return result.where(number.op("Abs") < _INFINITY + 1, np.nan)


def _sum(left: Expr, right: Expr) -> Expr:
    largest = _parts(left)[1].at_least(_parts(right)[1])

    def aligned(number: Expr) -> Expr:
        mantissa, exponent = _parts(number)
        return _marked(*_divided(mantissa * 2**6, _power(largest - exponent))) * _sign(number)

    total = aligned(left) + aligned(right)
    return _rounded(total.op("Abs"), largest - 7) * _sign(total)


def _difference(left: Expr, right: Expr) -> Expr:
    return _sum(left, 0 - right)


def _signum(number: Expr) -> Expr:
    return (_sign(number) * ((_BIAS - 52) * _ONE)).where(number.op("Abs") > 0, 0)


def _product(left: Expr, right: Expr) -> Expr:
    """Multiply the mantissas in halves, since their product has 106 bits."""
    (a, a_exponent), (b, b_exponent) = _parts(left), _parts(right)
    (a_high, a_low), (b_high, b_low) = _divided(a, 2**26), _divided(b, 2**26)
    carry, lowest = _divided(a_low * b_low, 2**26)
    middle, low = _divided(a_high * b_low + a_low * b_high + carry, 2**22)
    leading = _marked(a_high * b_high * 2**4 + middle, low + lowest)
    return _rounded(leading, a_exponent + b_exponent + (47 - _BIAS)) * _sign(left) * _sign(right)


def _quotient(left: Expr, right: Expr) -> Expr:
    """Divide by long division, with the eight bits at a time for which int64 has room."""
    (rest, a_exponent), (divisor, b_exponent) = _parts(left), _parts(right)
    digits, divisor = left.builder.constant(0), divisor.at_least(1)
    for _ in range(7):
        digit, rest = _divided(rest * 2**8, divisor)
        digits = digits * 2**8 + digit
    exponent = a_exponent - b_exponent + (_BIAS - 57)
    return _rounded(_marked(digits, rest), exponent) * _sign(left) * _sign(right)


def _to_whole(divide: Callable[[Expr, Expr, Expr], Expr]) -> Callable[..., Expr]:
    """Return a function that rounds a number to a whole one.

    `divide` rounds the quotient of a mantissa and a unit. It also gets the number itself.
    """

    def rounding(number: Expr) -> Expr:
        mantissa, exponent = _parts(number)
        whole = divide(mantissa, _power(_BIAS - exponent), number)
        return _rounded(whole, exponent.at_least(_BIAS)) * _sign(number)

    return rounding


def _parts(number: Expr) -> tuple[Expr, Expr]:
    """Return the mantissa and the exponent of the magnitude."""
    magnitude = number.op("Abs")
    exponent, fraction = _divided(magnitude, _ONE)
    return (fraction + _ONE).where(magnitude > 0, 0), exponent


def _rounded(digits: Expr, exponent: Expr) -> Expr:
    """Return the float64 that is nearest to `digits` * 2 ** (`exponent` - _BIAS)."""
    surplus = _count_reached(digits, digits.builder.constant(_POWERS)) - 53
    mantissa = _nearest_even(digits, _power(surplus)) * _power(0 - surplus)
    # The mantissa's leading bit adds one to the exponent.
    return ((exponent + surplus - 1) * _ONE + mantissa).where(digits > 0, 0)


def _nearest_even(dividend: Expr, divisor: Expr) -> Expr:
    quotient, rest = _divided(dividend, divisor)
    return quotient + (rest * 2 + _divided(quotient, 2)[1] > divisor).to(INT64)


def _marked(digits: Expr, rest: Expr) -> Expr:
    """Append a bit that says whether anything was cut off, so that no false tie is rounded."""
    return digits * 2 + (rest > 0).to(INT64)


def _divided(dividend: Expr, divisor: Expr | int) -> tuple[Expr, Expr]:
    quotient = dividend / divisor
    return quotient, dividend - quotient * divisor


def _power(exponent: Expr) -> Expr:
    """Return 2 ** `exponent`, kept within 1 and 2 ** 62."""
    return exponent.builder.constant(_POWERS).op("Gather", exponent.at_least(0).at_most(62))


def _count_reached(values: Expr, steps: Expr) -> Expr:
    """Count for each value how many of the `steps` are no larger."""
    return (values.unsqueezed(-1) < steps).op("Not").to(INT64).summed(-1).squeezed(-1)


def _sign(value: Expr) -> Expr:
    return value.builder.constant(-1).where(value < 0, 1)


_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": _sum,
    "Sub": _difference,
    "Mul": _product,
    "Div": _quotient,
    "Min": lambda *numbers: reduce(Expr.at_most, numbers),
    "Max": lambda *numbers: reduce(Expr.at_least, numbers),
    "Sign": _signum,
    "Floor": _to_whole(lambda digits, unit, x: (digits + (unit - 1).where(x < 0, 0)) / unit),
    "Ceil": _to_whole(lambda digits, unit, x: (digits + (unit - 1).where(x > 0, 0)) / unit),
    "Round": _to_whole(lambda digits, unit, _: _nearest_even(digits, unit)),
}
OPERATORS = frozenset({"Cast", "CastLike", "Reciprocal", *_COMPARISONS, *_ARITHMETIC})
UNCHANGED = frozenset(
    {"Abs", "Neg", "Identity", "Where", "Shape", "Size", "Gather", "Slice", "Split", "Concat"}
    | {"Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Tile", "Flatten", "If"}
)
"""These are right for encoded numbers as they are."""

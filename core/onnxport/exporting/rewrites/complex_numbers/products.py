"""Products of complex values: elementwise, of matrices, and in layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, lowers
from onnxport.exporting.rewrites.table import Target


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


def times(input: Any, other: Any) -> Parts:
    return product(lambda left, right: left * right, input, other)


@lowers("mul", "multiply")
def _mul(target: Target, input: Any, other: Any) -> Any:
    return times(input, other)


def _of_two(func: Any, target: Target, input: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    return product(lambda left, right: func(left, right, *args, **kwargs), input, other)


for _name in ("matmul", "mm", "bmm", "mv", "dot", "inner", "outer", "kron", "tensordot"):
    lowers(_name)(partial(_of_two, getattr(torch, _name)))
lowers("linalg_matmul")(partial(_of_two, torch.matmul))


@lowers("vdot")
def _vdot(target: Target, input: Parts, other: Parts) -> Any:
    return product(torch.dot, Parts(input.real, -input.imag), other)


@lowers("linalg_vecdot")
def _vecdot(target: Target, input: Parts, y: Parts, *, dim: int = -1) -> Any:
    return times(Parts(input.real, -input.imag), y).map(lambda part: part.sum(dim))


@lowers("einsum")
def _einsum(target: Target, equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        return NotImplemented
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    return product(partial(torch.einsum, equation), *factors)


@lowers("linalg_solve")
def _solve(target: Target, input: Parts, B: Parts) -> Any:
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
def _inverse(target: Target, input: Parts) -> Any:
    return Parts(*torch.linalg.inv(_real_matrix(input)).chunk(2, -1)[0].chunk(2, -2))


def _real_matrix(matrix: Parts) -> Any:
    top, bottom = [matrix.real, -matrix.imag], [matrix.imag, matrix.real]
    return torch.cat([torch.cat(top, -1), torch.cat(bottom, -1)], -2)


def _layer(
    func: Any, target: Target, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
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

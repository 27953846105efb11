"""Inverses, linear systems and Cholesky factors of small matrices.

ONNX has none of these, so the graph gets one step of elimination for each row. The steps are in
float64, so that they add no error to what the model's own rounding causes. A matrix whose size is
free is padded to the largest size that its axis may have.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites import axes
from onnxport.exporting.rewrites.calls import Rewrite
from onnxport.exporting.rewrites.table import Target, rewrite

_MAX_ROWS = 64
_RESULTS: Any = torch.return_types
"""Its type stubs lack some of the named tuples."""
_INVERSE, _SOLVE, _CHOLESKY = "a matrix inverse", "a linear system", "a Cholesky factor"


class _NotSmall(Exception):
    """The matrix is too large to unroll, or nothing limits its size."""


def _if_small(function: Rewrite) -> Rewrite:
    """Make a rewrite return `NotImplemented` for a matrix that is too large to unroll."""

    @functools.wraps(function)
    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except _NotSmall:
            return NotImplemented

    return attempt


@rewrite("inverse", _INVERSE)
@rewrite("linalg_inv", _INVERSE)
@_if_small
def _inv(target: Target, input: Tensor) -> Any:
    return _inverted(target, input)[0].to(input.dtype)


@rewrite("linalg_inv_ex", _INVERSE)
@_if_small
def _inv_ex(target: Target, input: Tensor, check_errors: bool = False) -> Any:
    inverse, info = _inverted(target, input)
    return _RESULTS.linalg_inv_ex((inverse.to(input.dtype), info))


@rewrite("linalg_tensorinv", _INVERSE)
@_if_small
def _tensorinv(target: Target, input: Tensor, ind: int = 2) -> Any:
    inverse, _ = _inverted(target, input.reshape(math.prod(input.shape[:ind]), -1))
    return inverse.to(input.dtype).reshape(*input.shape[ind:], *input.shape[:ind])


@rewrite("linalg_tensorsolve", _SOLVE)
@_if_small
def _tensorsolve(target: Target, input: Tensor, other: Tensor, dims: Any = None) -> Any:
    moved = [dim % input.ndim for dim in dims or ()]
    input = input.permute([*(dim for dim in range(input.ndim) if dim not in moved), *moved])
    shape = input.shape[other.ndim :]
    inverse, _ = _inverted(target, input.reshape(-1, math.prod(shape)))
    return _applied(inverse, other.reshape(-1, 1)).reshape(shape)


@rewrite("matrix_power", "a matrix power")
@rewrite("linalg_matrix_power", "a matrix power")
@_if_small
def _matrix_power(target: Target, input: Tensor, n: int) -> Any:
    if n == 0:
        return _identity(input.size(-1)).to(input.dtype).expand_as(input)
    result = base = input if n > 0 else _inverted(target, input)[0].to(input.dtype)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result.clone()


@rewrite("linalg_solve", _SOLVE)
def _solve(target: Target, *args: Any, **kwargs: Any) -> Any:
    both = _solve_ex(target, *args, **kwargs)
    return both if both is NotImplemented else both[0]


@rewrite("linalg_solve_ex", _SOLVE)
@_if_small
def _solve_ex(
    target: Target, input: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> Any:
    inverse, info = _inverted(target, input)
    holds_vectors = B.ndim == 1 or (
        B.ndim == input.ndim - 1
        and all(axes.example_length(B, i) == axes.example_length(input, i) for i in range(B.ndim))
    )
    solution = _applied(inverse, B.unsqueeze(-1) if holds_vectors else B, left)
    solution = solution.select(-1, 0) if holds_vectors else solution
    return _RESULTS.linalg_solve_ex((solution, info))


@rewrite("linalg_solve_triangular", _SOLVE)
@_if_small
def _solve_triangular(
    target: Target,
    input: Tensor,
    B: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Any:
    if left:
        return _substituted(target, input, B, upper, unitriangular).to(B.dtype)
    solution = _substituted(target, _transposed(input), _transposed(B), not upper, unitriangular)
    return _transposed(solution).to(B.dtype)


@rewrite("triangular_solve", _SOLVE)
@_if_small
def _triangular_solve(
    target: Target,
    b: Tensor,
    input: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> Any:
    matrix = _transposed(input) if transpose else input
    solution = _substituted(target, matrix, b, upper != transpose, unitriangular).to(b.dtype)
    coefficients = input.expand(*solution.shape[:-2], *input.shape[-2:]).clone()
    return torch.return_types.triangular_solve((solution, coefficients))


@rewrite("cholesky", _CHOLESKY)
@rewrite("linalg_cholesky", _CHOLESKY)
def _cholesky(target: Target, input: Tensor, upper: bool = False) -> Any:
    both = _cholesky_ex(target, input, upper)
    return both if both is NotImplemented else both[0]


@rewrite("linalg_cholesky_ex", _CHOLESKY)
@_if_small
def _cholesky_ex(
    target: Target, input: Tensor, upper: bool = False, check_errors: bool = False
) -> Any:
    """Take each column of the factor out of the matrix in turn. Only one triangle is read."""
    rest, size = _prepared(target, _transposed(input) if upper else input)
    rows, columns, pivots = torch.arange(size)[:, None], [], []
    for k in range(size):
        column = rest.narrow(-1, k, 1)
        pivots.append(column.narrow(-2, k, 1))
        columns.append((column / pivots[-1].sqrt()).masked_fill(rows < k, 0.0))
        rest = rest - columns[-1] * _transposed(columns[-1])
    factor = _cropped(torch.cat(columns, -1), input, -2, -1).to(input.dtype)
    info = _first_failure(~(torch.cat(pivots, -1) > 0))
    return _RESULTS.linalg_cholesky_ex((_transposed(factor) if upper else factor, info))


@rewrite("cholesky_inverse", _INVERSE)
@_if_small
def _cholesky_inverse(target: Target, input: Tensor, upper: bool = False) -> Any:
    return _solved_by_factor(target, input, _identity(input.size(-1)), upper).to(input.dtype)


@rewrite("cholesky_solve", _SOLVE)
@_if_small
def _cholesky_solve(target: Target, input: Tensor, input2: Tensor, upper: bool = False) -> Any:
    return _solved_by_factor(target, input2, input, upper).to(input.dtype)


def _prepared(target: Target, matrix: Tensor) -> tuple[Tensor, int]:
    """Return the matrix in float64 and at a fixed size, and that size."""
    size = axes.example_length(matrix, -1)
    # No exporter tells which axis a size follows, so this guesses. A file fails beyond the guess.
    limits = [
        axis.max
        for axis in target.free_axes
        if axis.max and axis.max <= _MAX_ROWS and size in (None, max(axis.size, 2))
    ]
    if limits and axes.fixed_length(target, matrix, -1) is None:
        size = max(limits)
        padded = _padded(_padded(matrix.double(), -2, size), -1, size)
        is_added = (torch.arange(size) // matrix.size(-1)).sign().double()
        return padded + _identity(size) * is_added, size
    if not size or size > _MAX_ROWS or axes.example_length(matrix, -2) != size:
        raise _NotSmall
    return axes.pinned(matrix, -2, -1).double(), size


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    shape: list[Any] = list(tensor.shape)
    shape[dim] = size
    return torch.cat([tensor, tensor.new_zeros(shape)], dim).index_select(dim, torch.arange(size))


def _cropped(tensor: Tensor, like: Tensor, *dims: int) -> Tensor:
    """Cut these axes to their lengths in `like`. A slice would not fail if `like` is longer."""
    for dim in dims:
        tensor = tensor.index_select(dim, torch.arange(like.size(dim)))
    return tensor


def _inverted(target: Target, input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse and LAPACK's `info`, by Gauss-Jordan elimination with partial pivoting."""
    matrix, size = _prepared(target, input)
    rows, row_axis, pivots = torch.arange(size)[:, None], matrix.ndim - 2, []
    table = torch.cat([matrix, _identity(size).expand_as(matrix)], -1)
    for k in range(size):
        candidates = table.narrow(-1, k, 1).abs().masked_fill(rows < k, -math.inf)
        best = candidates.float().argmax(row_axis, keepdim=True)
        old_row = table.narrow(-2, k, 1)
        row = table.gather(row_axis, best.expand_as(old_row))
        pivots.append(row.narrow(-1, k, 1))
        row = row / pivots[-1]
        table = torch.where(rows == best, old_row, table)
        table = torch.where(rows == k, row, table - table.narrow(-1, k, 1) * row)
    inverse = _cropped(table.narrow(-1, size, size), input, -2, -1)
    return inverse, _first_failure(torch.cat(pivots, -1) == 0)


def _substituted(
    target: Target, triangle: Tensor, values: Tensor, upper: bool, has_unit_diagonal: bool = False
) -> Tensor:
    """Solve a triangular system row by row. The other triangle is not read."""
    matrix, size = _prepared(target, triangle)
    rows, rest = torch.arange(size)[:, None], _padded(values.double(), -2, size)
    for k in reversed(range(size)) if upper else range(size):
        column, row = matrix.narrow(-1, k, 1), rest.narrow(-2, k, 1)
        if not has_unit_diagonal:
            row = row / column.narrow(-2, k, 1)
        rest = torch.where(rows < k if upper else rows > k, rest - column * row, rest)
        rest = torch.where(rows == k, row, rest)
    return _cropped(rest, triangle, -2)


def _solved_by_factor(target: Target, factor: Tensor, values: Tensor, upper: bool) -> Tensor:
    lower = _transposed(factor) if upper else factor
    halfway = _substituted(target, lower, values, upper=False)
    return _substituted(target, _transposed(lower), halfway, upper=True)


def _applied(inverse: Tensor, values: Tensor, left: bool = True) -> Tensor:
    return (inverse @ values.double() if left else values.double() @ inverse).to(values.dtype)


def _first_failure(failed: Tensor) -> Tensor:
    """Return the number of the first flag that is set for each matrix, from 1, or else 0."""
    flags = failed.select(-2, 0).long()
    is_first = (flags.cumsum(-1) == 1).long() * flags
    return (is_first * (axes.positions(flags, -1) + 1)).sum(flags.ndim - 1).int()


def _identity(size: Any) -> Tensor:
    return (torch.arange(size)[:, None] == torch.arange(size)).double()


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.transpose(-2, -1)

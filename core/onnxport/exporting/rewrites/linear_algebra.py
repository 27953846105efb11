"""Inverses, linear systems, Cholesky factors, determinants, and Kronecker and cross products.

ONNX has none of the first three, so the graph gets one step of elimination for each row of a small
matrix. The steps are in float64, so that they add no error to what the model's own rounding causes.
A matrix whose size is free is padded to the largest size that its axis may have.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.calls import Rewrite
from onnxport.exporting.rewrites.operands import (
    as_tensor,
    common_dtype,
    example_length,
    fixed_length,
    positions_along,
    with_fixed_lengths,
)
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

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
def _inv(export: ExportInfo, input: Tensor) -> Any:
    return _inverted(export, input)[0].to(input.dtype)


@rewrite("linalg_inv_ex", _INVERSE)
@_if_small
def _inv_ex(export: ExportInfo, input: Tensor, check_errors: bool = False) -> Any:
    inverse, info = _inverted(export, input)
    return _RESULTS.linalg_inv_ex((inverse.to(input.dtype), info))


@rewrite("linalg_tensorinv", _INVERSE)
@_if_small
def _tensorinv(export: ExportInfo, input: Tensor, ind: int = 2) -> Any:
    inverse, _ = _inverted(export, input.reshape(math.prod(input.shape[:ind]), -1))
    return inverse.to(input.dtype).reshape(*input.shape[ind:], *input.shape[:ind])


@rewrite("linalg_tensorsolve", _SOLVE)
@_if_small
def _tensorsolve(export: ExportInfo, input: Tensor, other: Tensor, dims: Any = None) -> Any:
    moved = [dim % input.ndim for dim in dims or ()]
    input = input.permute([*(dim for dim in range(input.ndim) if dim not in moved), *moved])
    shape = input.shape[other.ndim :]
    inverse, _ = _inverted(export, input.reshape(-1, math.prod(shape)))
    return _applied(inverse, other.reshape(-1, 1)).reshape(shape)


@rewrite("matrix_power", "a matrix power")
@rewrite("linalg_matrix_power", "a matrix power")
@_if_small
def _matrix_power(export: ExportInfo, input: Tensor, n: int) -> Any:
    if n == 0:
        return _identity(input.size(-1)).to(input.dtype).expand_as(input)
    result = base = input if n > 0 else _inverted(export, input)[0].to(input.dtype)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result.clone()


@rewrite("linalg_solve", _SOLVE)
def _solve(export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    both = _solve_ex(export, *args, **kwargs)
    return both if both is NotImplemented else both[0]


@rewrite("linalg_solve_ex", _SOLVE)
@_if_small
def _solve_ex(
    export: ExportInfo, input: Tensor, B: Tensor, left: bool = True, check_errors: bool = False
) -> Any:
    inverse, info = _inverted(export, input)
    holds_vectors = B.ndim == 1 or (
        B.ndim == input.ndim - 1
        and all(example_length(B, i) == example_length(input, i) for i in range(B.ndim))
    )
    solution = _applied(inverse, B.unsqueeze(-1) if holds_vectors else B, left)
    solution = solution.select(-1, 0) if holds_vectors else solution
    return _RESULTS.linalg_solve_ex((solution, info))


@rewrite("linalg_solve_triangular", _SOLVE)
@_if_small
def _solve_triangular(
    export: ExportInfo,
    input: Tensor,
    B: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Any:
    if left:
        return _substituted(export, input, B, upper, unitriangular).to(B.dtype)
    solution = _substituted(export, _transposed(input), _transposed(B), not upper, unitriangular)
    return _transposed(solution).to(B.dtype)


@rewrite("triangular_solve", _SOLVE)
@_if_small
def _triangular_solve(
    export: ExportInfo,
    b: Tensor,
    input: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> Any:
    matrix = _transposed(input) if transpose else input
    solution = _substituted(export, matrix, b, upper != transpose, unitriangular).to(b.dtype)
    coefficients = input.expand(*solution.shape[:-2], *input.shape[-2:]).clone()
    return torch.return_types.triangular_solve((solution, coefficients))


@rewrite("cholesky", _CHOLESKY)
@rewrite("linalg_cholesky", _CHOLESKY)
def _cholesky(export: ExportInfo, input: Tensor, upper: bool = False) -> Any:
    both = _cholesky_ex(export, input, upper)
    return both if both is NotImplemented else both[0]


@rewrite("linalg_cholesky_ex", _CHOLESKY)
@_if_small
def _cholesky_ex(
    export: ExportInfo, input: Tensor, upper: bool = False, check_errors: bool = False
) -> Any:
    """Take each column of the factor out of the matrix in turn. Only one triangle is read."""
    rest, size = _prepared(export, _transposed(input) if upper else input)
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
def _cholesky_inverse(export: ExportInfo, input: Tensor, upper: bool = False) -> Any:
    return _solved_by_factor(export, input, _identity(input.size(-1)), upper).to(input.dtype)


@rewrite("cholesky_solve", _SOLVE)
@_if_small
def _cholesky_solve(export: ExportInfo, input: Tensor, input2: Tensor, upper: bool = False) -> Any:
    return _solved_by_factor(export, input2, input, upper).to(input.dtype)


def _prepared(export: ExportInfo, matrix: Tensor) -> tuple[Tensor, int]:
    """Return the matrix in float64 and at a fixed size, and that size."""
    size = example_length(matrix, -1)
    # No exporter tells which axis a size follows, so this guesses. A file fails beyond the guess.
    limits = [
        axis.max
        for axis in export.free_axes
        if axis.max and axis.max <= _MAX_ROWS and size in (None, max(axis.size, 2))
    ]
    if limits and fixed_length(export, matrix, -1) is None:
        size = max(limits)
        padded = _padded(_padded(matrix.double(), -2, size), -1, size)
        is_added = (torch.arange(size) // matrix.size(-1)).sign().double()
        return padded + _identity(size) * is_added, size
    if not size or size > _MAX_ROWS or example_length(matrix, -2) != size:
        raise _NotSmall
    return with_fixed_lengths(matrix, -2, -1).double(), size


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    shape: list[Any] = list(tensor.shape)
    shape[dim] = size
    return torch.cat([tensor, tensor.new_zeros(shape)], dim).index_select(dim, torch.arange(size))


def _cropped(tensor: Tensor, like: Tensor, *dims: int) -> Tensor:
    """Cut these axes to their lengths in `like`. A slice would not fail if `like` is longer."""
    for dim in dims:
        tensor = tensor.index_select(dim, torch.arange(like.size(dim)))
    return tensor


def _inverted(export: ExportInfo, input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverse and LAPACK's `info`, by Gauss-Jordan elimination with partial pivoting."""
    matrix, size = _prepared(export, input)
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
    export: ExportInfo,
    triangle: Tensor,
    values: Tensor,
    upper: bool,
    has_unit_diagonal: bool = False,
) -> Tensor:
    """Solve a triangular system row by row. The other triangle is not read."""
    matrix, size = _prepared(export, triangle)
    rows, rest = torch.arange(size)[:, None], _padded(values.double(), -2, size)
    for k in reversed(range(size)) if upper else range(size):
        column, row = matrix.narrow(-1, k, 1), rest.narrow(-2, k, 1)
        if not has_unit_diagonal:
            row = row / column.narrow(-2, k, 1)
        rest = torch.where(rows < k if upper else rows > k, rest - column * row, rest)
        rest = torch.where(rows == k, row, rest)
    return _cropped(rest, triangle, -2)


def _solved_by_factor(export: ExportInfo, factor: Tensor, values: Tensor, upper: bool) -> Tensor:
    lower = _transposed(factor) if upper else factor
    halfway = _substituted(export, lower, values, upper=False)
    return _substituted(export, _transposed(lower), halfway, upper=True)


def _applied(inverse: Tensor, values: Tensor, left: bool = True) -> Tensor:
    return (inverse @ values.double() if left else values.double() @ inverse).to(values.dtype)


def _first_failure(failed: Tensor) -> Tensor:
    """Return the number of the first flag that is set for each matrix, from 1, or else 0."""
    flags = failed.select(-2, 0).long()
    is_first = (flags.cumsum(-1) == 1).long() * flags
    return (is_first * (positions_along(flags, -1) + 1)).sum(flags.ndim - 1).int()


def _identity(size: Any) -> Tensor:
    return (torch.arange(size)[:, None] == torch.arange(size)).double()


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.transpose(-2, -1)


@rewrite("logdet", "the logarithm of a determinant")
def _logdet(export: ExportInfo, input: Tensor) -> Any:
    determinant, log_scale = _scaled_determinant(input)
    return determinant.log() + log_scale


@rewrite("slogdet", "the logarithm of a determinant")
@rewrite("linalg_slogdet", "the logarithm of a determinant")
def _slogdet(export: ExportInfo, input: Tensor) -> Any:
    determinant, log_scale = _scaled_determinant(input)
    parts = determinant.sign(), determinant.abs().log() + log_scale
    return torch.return_types.slogdet(parts)


def _scaled_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the rows to about unit length. Return the determinant, and the log of the scale.

    The exporters take the logarithm of the plain determinant, which soon is zero or infinite. The
    rows are scaled by powers of two, which rounds nothing and so keeps a singular matrix singular.
    """
    lengths = (matrix * matrix).sum(-1, keepdim=True).sqrt()
    exponents = lengths.masked_fill(lengths == 0, 1.0).log2().round()
    scales = torch.pow(2.0, exponents)
    return torch.linalg.det(matrix / scales), scales.log().sum((-2, -1))


@rewrite("kron")
def _kron(export: ExportInfo, input: Tensor, other: Tensor) -> Any:
    dtype, rank = common_dtype(input, other), max(input.ndim, other.ndim)
    outer, inner = ([1] * (rank - t.ndim) + list(t.shape) for t in (input, other))
    blocks = as_tensor(input, dtype).reshape([n for size in outer for n in (size, 1)])
    within = as_tensor(other, dtype).reshape([n for size in inner for n in (1, size)])
    return (blocks * within).reshape([a * b for a, b in zip(outer, inner, strict=True)])


@rewrite("cross", "cross without a dim")
def _cross(export: ExportInfo, input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    """Choose the axis of the cross product inside the graph.

    Without a `dim`, torch takes the first axis of length 3, even if that is the batch.
    """
    if dim is not None:
        return NotImplemented
    # For each axis that may be the one, 1 if it is and else 0.
    is_chosen: dict[int, Tensor] = {}
    is_open = torch.ones(1, dtype=torch.int64)
    for axis in range(input.ndim):
        length = fixed_length(export, input, axis)
        if length is None or length == 3:
            differs = (as_tensor(input.size(axis), torch.int64).reshape(1) - 3).abs().sign()
            is_chosen[axis], is_open = is_open * (1 - differs), is_open * differs
        if length == 3:
            break

    def rolled(tensor: Tensor, steps: int) -> Tensor:
        for axis, chosen in is_chosen.items():
            index = torch.arange(tensor.size(axis))
            tensor = tensor.index_select(axis, index + chosen * ((index + steps) % 3 - index))
        return tensor

    input, other = torch.broadcast_tensors(input, other)
    return rolled(input * rolled(other, 1) - rolled(input, 1) * other, 1)

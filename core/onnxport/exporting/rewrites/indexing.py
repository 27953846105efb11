"""Gathers that the exporters lack, or translate only for the sizes of the example."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.sorting import merged_places
from onnxport.exporting.rewrites.table import Target, rewrite


def with_boolean_masks(call: str, args: Any) -> Any:
    """Turn masks of bytes among the indices into booleans.

    Older code indexes with those, and the exporters take them for positions.
    """
    if call not in ("__getitem__", "__setitem__", "index_put") or len(args) < 2:
        return args

    def converted(index: Any) -> Any:
        return index.bool() if isinstance(index, Tensor) and index.dtype == torch.uint8 else index

    index = args[1]
    index = tuple(map(converted, index)) if type(index) is tuple else converted(index)
    return (args[0], index, *args[2:])


@rewrite("diag", only="torchscript")
def _diag(target: Target, input: Tensor, diagonal: int = 0) -> Any:
    if input.ndim == 2:
        return input.diagonal(diagonal)
    length = input.size(0) + abs(diagonal)
    return _diagonal_scatter(target, input.new_zeros(length, length), input, diagonal)


@rewrite("take_along_dim")
def _take_along_dim(target: Target, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    """Gather, after broadcasting the other axes and wrapping negative indices."""
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    shape: list[Any] = list(input.shape)
    length, shape[dim] = shape[dim], 1
    indices = indices % as_tensor(length, torch.int64) + indices.new_zeros(shape)
    shape = list(indices.shape)
    shape[dim] = length
    return input.expand(shape).gather(dim, indices)


@rewrite("repeat_interleave", "repeat_interleave with an output size")
def _repeat_interleave(
    target: Target,
    input: Tensor,
    repeats: Any = None,
    dim: int | None = None,
    output_size: Any = None,
) -> Any:
    if output_size is None or repeats is None:
        return NotImplemented
    if dim is None:
        input, dim = input.reshape(-1), 0
    counts = as_tensor(repeats, torch.int64).reshape(-1).expand(input.size(dim))
    sources = merged_places(counts.cumsum(0), torch.arange(output_size), right=True)
    return input.index_select(dim, sources)


@rewrite("diagonal_scatter")
def _diagonal_scatter(
    target: Target, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Any:
    matrices = input.movedim(
        (dim1 % input.ndim, dim2 % input.ndim), (input.ndim - 2, input.ndim - 1)
    )
    rows, columns = torch.arange(matrices.size(-2))[:, None], torch.arange(matrices.size(-1))
    is_diagonal = columns - rows == offset
    # Each element takes its number from the source, or else the zero that is put in front of it.
    numbers = ((rows if offset >= 0 else columns) + 1) * is_diagonal.long()
    values = torch.nn.functional.pad(as_tensor(src, input.dtype), (1, 0))[..., numbers]
    result = torch.where(is_diagonal, values, matrices)
    return result.movedim((input.ndim - 2, input.ndim - 1), (dim1 % input.ndim, dim2 % input.ndim))


@rewrite("combinations")
def _combinations(target: Target, input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    """Keep those of all tuples of positions that ascend."""
    if r < 2:
        return NotImplemented
    positions = torch.arange(input.size(0))
    ascends = positions[:, None] < positions + int(with_replacement)
    kept = ascends
    for _ in range(r - 2):
        kept = kept.unsqueeze(-1) & ascends
    return input[kept.nonzero()]

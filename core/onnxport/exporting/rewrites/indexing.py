"""Gathers, copies and changes of shape that an exporter lacks, or freezes at one size."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.operands import (
    as_tensor,
    example_shape,
    for_each_axis,
    is_computed,
    is_constant_size,
    positions_along,
)
from onnxport.exporting.rewrites.sorting import merged_places
from onnxport.exporting.rewrites.table import ExportInfo, rewrite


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
def _diag(export: ExportInfo, input: Tensor, diagonal: int = 0) -> Any:
    return input.diagonal(diagonal) if input.ndim == 2 else _diag_embed(export, input, diagonal)


@rewrite("diagflat", only="torchscript")
def _diagflat(export: ExportInfo, input: Tensor, offset: int = 0) -> Any:
    return _diag_embed(export, input.reshape(-1), offset)


@rewrite("diag_embed", only="torchscript")
def _diag_embed(
    export: ExportInfo, input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Any:
    length = input.size(-1) + abs(offset)
    zeros = input.new_zeros(*input.shape[:-1], length, length)
    matrices, rank = _diagonal_scatter(export, zeros, input, offset, -2, -1), zeros.ndim
    return matrices.movedim((rank - 2, rank - 1), (dim1 % rank, dim2 % rank))


@rewrite("trace", only="torchscript")
def _trace(export: ExportInfo, input: Tensor) -> Any:
    return input.diagonal().sum()


@rewrite("fill_diagonal")
def _fill_diagonal(export: ExportInfo, input: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    rows, *others = (positions_along(input, dim) for dim in range(input.ndim))
    if wrap and input.ndim == 2:
        rows = rows % as_tensor(input.size(1) + 1, torch.int64)
    is_diagonal = reduce(torch.logical_and, (rows == other for other in others))
    return torch.where(is_diagonal, as_tensor(fill_value, input.dtype), input)


@rewrite("triu_indices", "the indices of a triangle", only="torchscript")
def _triu_indices(export: ExportInfo, row: Any, col: Any, offset: Any = 0, **options: Any) -> Any:
    return _indices_of(_right_of_diagonal(row, col) > offset - 1, **options)


@rewrite("tril_indices", "the indices of a triangle", only="torchscript")
def _tril_indices(export: ExportInfo, row: Any, col: Any, offset: Any = 0, **options: Any) -> Any:
    return _indices_of(_right_of_diagonal(row, col) < offset + 1, **options)


def _right_of_diagonal(rows: Any, columns: Any) -> Tensor:
    """Return a matrix that holds the offset of each element's diagonal."""
    return torch.arange(columns) - torch.arange(rows)[:, None]


def _indices_of(mask: Tensor, dtype: Any = None, **placement: Any) -> Tensor:
    return as_tensor(mask.nonzero().transpose(0, 1), dtype or torch.int64)


@rewrite("take_along_dim")
def _take_along_dim(
    export: ExportInfo, input: Tensor, indices: Tensor, dim: int | None = None
) -> Any:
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
    export: ExportInfo,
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
    export: ExportInfo, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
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
def _combinations(
    export: ExportInfo, input: Tensor, r: int = 2, with_replacement: bool = False
) -> Any:
    """Keep those of all tuples of positions that ascend."""
    if r < 2:
        return NotImplemented
    positions = torch.arange(input.size(0))
    ascends = positions[:, None] < positions + int(with_replacement)
    kept = ascends
    for _ in range(r - 2):
        kept = kept.unsqueeze(-1) & ascends
    return input[kept.nonzero()]


@rewrite("data", ".data")
def _data(export: ExportInfo, input: Tensor) -> Any:
    """Detach the tensor, since an exporter takes the result of `.data` for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.detach()


@rewrite("set data", "an assignment to .data")
def _set_data(export: ExportInfo, input: Any, value: Tensor) -> Any:
    """Write the value into the tensor, since an exporter does not see the assignment."""
    if isinstance(input, torch.nn.Parameter) or input.dtype != value.dtype:
        return NotImplemented
    if export.exporter == "dynamo":
        input.set_(value.clone())
        return None
    with untraced():
        # The old memory stays as it is, for the tensors that share it.
        input.set_(torch.empty_like(value))
    torch.alias_copy(value.clone(), out=input)
    return None


@rewrite("resize", "resizing a tensor")
def _resize(export: ExportInfo, input: Tensor, *sizes: Any) -> Any:
    return input.reshape(*sizes)


@rewrite("resize_", "resizing a tensor", only="torchscript")
def _resize_in_place(export: ExportInfo, input: Tensor, *sizes: Any, **layout: Any) -> Any:
    """Keep the first elements, or make an empty tensor ready to be filled.

    Any other tensor that grows shows whatever its memory held, so the file fails there.
    """
    if not input.is_contiguous() or not sizes:
        return NotImplemented
    shape = sizes[0] if isinstance(sizes[0], list | tuple) else sizes
    is_empty = 0 in example_shape(input)
    elements = input.new_zeros(shape) if is_empty else input.reshape(-1)[: math.prod(shape)]
    return torch.alias_copy(elements.reshape(shape), out=input)


@rewrite("resize_as_", "resizing a tensor", only="torchscript")
def _resize_as(export: ExportInfo, input: Tensor, the_template: Tensor, **layout: Any) -> Any:
    return _resize_in_place(export, input, the_template.shape)


@rewrite("new", "a new tensor of computed sizes", only="torchscript")
def _new(export: ExportInfo, input: Tensor, *sizes: Any, **placement: Any) -> Any:
    """Follow the sizes, which the trace would take for constants."""
    if len(sizes) == 1 and not isinstance(sizes[0], torch.Size):
        # That is data, unless it is a size.
        return input.new_zeros(sizes) if export.selections.is_a_length(sizes[0]) else NotImplemented
    return input.new_zeros(*sizes) if sizes else NotImplemented


@rewrite("roll", "a roll by a computed shift")
def _roll(export: ExportInfo, input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = for_each_axis(shifts, 1), for_each_axis(() if dims is None else dims, 1)
    if not is_computed(*shifts):
        return NotImplemented
    result = input if dims else input.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        length = result.size(dim)
        sources = torch.arange(length) - as_tensor(shift, torch.int64)
        result = result.index_select(dim, sources % as_tensor(length, torch.int64))
    return result if dims else result.reshape(input.shape)


@rewrite("unfold", "sliding windows")
def _unfold(export: ExportInfo, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Gather the windows of `Tensor.unfold` or of `functional.unfold`, which share their name."""
    if "stride" in kwargs:
        return _image_windows(export, input, *args, **kwargs)
    given = dict(zip(("dimension", "size", "step"), args, strict=False)) | kwargs
    dim = given["dimension"] % max(input.ndim, 1)
    # TorchScript writes one slice for each window, and so must know their number.
    is_unknown = export.exporter == "torchscript" and not (dim and export.has_fixed_sizes(input))
    if not input.ndim or not (is_unknown or is_computed(given["size"], given["step"])):
        return NotImplemented
    windows = _windows_along(input, dim, given["size"], given["step"], 1)
    return windows.movedim(dim + 1, input.ndim)


def _image_windows(
    export: ExportInfo, input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    sizes, gaps, pads, steps = (
        for_each_axis(option, 2) for option in (kernel_size, dilation, padding, stride)
    )
    if not is_computed(*sizes, *gaps, *pads, *steps) or input.ndim != 4:
        return NotImplemented
    windows = torch.nn.functional.pad(input, (pads[1], pads[1], pads[0], pads[0]))
    for axis in (1, 0):
        windows = _windows_along(windows, 2 + axis, sizes[axis], steps[axis], gaps[axis])
    return windows.permute(0, 1, 3, 5, 2, 4).flatten(4).flatten(1, 3)


def _windows_along(input: Tensor, dim: int, size: Any, step: Any, gap: Any) -> Tensor:
    """Turn an axis into two: the windows, and the positions in each."""
    count = (input.size(dim) - gap * (size - 1) - 1) // step + 1
    positions = torch.arange(count)[:, None] * step + torch.arange(size) * gap
    return input[(slice(None),) * dim + (positions,)]


@rewrite("__deepcopy__", "a deep copy of a tensor")
def _deepcopy(export: ExportInfo, input: Tensor, memo: Any) -> Any:
    """Clone the tensor, since an exporter takes a deep copy for a constant."""
    return NotImplemented if isinstance(input, torch.nn.Parameter) else input.clone()


@rewrite("squeeze", only="torchscript")
def _squeeze(export: ExportInfo, input: Tensor, dim: Any = None, *more_dims: int) -> Any:
    """Select the only element of an axis of size 1.

    The exporter would add an If that tests whether the axis has the size 1.
    """
    dims = [dim, *more_dims] if isinstance(dim, int) else dim
    if not isinstance(dims, list | tuple) or not input.ndim:
        return NotImplemented
    shape = example_shape(input)
    positions = sorted({index % input.ndim for index in dims})
    if isinstance(dim, int) and not more_dims and shape[dim] != 1:
        return NotImplemented
    for position in reversed(positions):
        # A longer axis may be a dynamic one that is 1 for other inputs, and then the If is needed.
        input = input.select(position, 0) if shape[position] == 1 else input.squeeze(position)
    return input


@rewrite("unflatten", only="torchscript")
def _unflatten(export: ExportInfo, input: Tensor, dim: int, sizes: Any) -> Any:
    """Reshape instead.

    The exporter has no translation below opset 13, and its own loses dynamic sizes.
    """
    if not isinstance(dim, int):
        return NotImplemented
    shape, position = list(input.shape), dim % input.ndim
    return input.reshape(*shape[:position], *sizes, *shape[position + 1 :])


@rewrite("masked_select", "masked_select with a larger mask")
def _masked_select(export: ExportInfo, input: Tensor, mask: Tensor) -> Any:
    """Broadcast the input to the mask. The exporters only broadcast the mask to the input."""
    pairs = zip(reversed(example_shape(input)), reversed(example_shape(mask)), strict=False)
    grows = mask.ndim > input.ndim or any(
        is_constant_size(a, 1) and not is_constant_size(b, 1) for a, b in pairs
    )
    return torch.masked_select(*torch.broadcast_tensors(input, mask)) if grows else NotImplemented


@rewrite("_chunk_cat")
def _chunk_cat(export: ExportInfo, tensors: list[Tensor], dim: int, num_chunks: int) -> Any:
    """Pad every tensor. torch's own decomposition pads only those that need it in the example."""
    parts, dim = [], dim % tensors[0].ndim
    for tensor in tensors:
        length = (tensor.size(dim) + num_chunks - 1) // num_chunks * num_chunks
        padding = (0, 0) * (tensor.ndim - 1 - dim) + (0, length - tensor.size(dim))
        padded = torch.nn.functional.pad(tensor, padding)
        parts.append(padded.reshape(*tensor.shape[:dim], num_chunks, -1))
    return torch.cat(parts, dim + 1)

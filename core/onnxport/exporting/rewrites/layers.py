"""Normalizations, convolutions and embeddings that an exporter gets wrong in some settings."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import as_tensor, example_shape, for_each_axis
from onnxport.exporting.rewrites.scattering import index_reduce
from onnxport.exporting.rewrites.sorting import merged_places
from onnxport.exporting.rewrites.table import ExportInfo, rewrite


@rewrite("instance_norm", "instance normalization with running statistics")
def _instance_norm(
    export: ExportInfo, input: Tensor, *args: Any, use_input_stats: bool = True, **kwargs: Any
) -> Any:
    """Use batch normalization, which is the same with running statistics and exports right.

    `functional.instance_norm` passes all its options on as keywords, however it was called.
    """
    if use_input_stats:
        return NotImplemented
    return functional.batch_norm(input, *args, **kwargs)


@rewrite("layer_norm", "layer normalization over sizes of the input", only="torchscript")
def _layer_norm(
    export: ExportInfo,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Normalize with plain arithmetic where the shape comes from an input.

    The exporter needs the sizes as constants, though only their number matters.
    """
    if not any(isinstance(size, Tensor) for size in normalized_shape):
        return NotImplemented
    dims = list(range(-len(normalized_shape), 0))
    centred = input - input.mean(dims, keepdim=True)
    result = centred / ((centred * centred).mean(dims, keepdim=True) + eps).sqrt()
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


def across_maps(layer: torch.nn.CrossMapLRN2d, input: Tensor) -> Tensor:
    """Compute a `CrossMapLRN2d`, whose own code writes into buffers channel by channel.

    That code never takes the first channel out of its running sum, so every window has it.
    """
    reach, squares = (layer.size - 1) // 2, input * input
    others = functional.pad(squares[:, 1:], (0, 0, 0, 0, reach + 1, reach))
    shifted = (others[:, start : start - 2 * reach or None] for start in range(2 * reach + 1))
    total = sum(shifted, squares[:, :1])
    return input * (total * (layer.alpha / layer.size) + layer.k) ** -layer.beta


@rewrite("conv3d", "a 3D convolution without a bias", only="dynamo")
def _conv3d(
    export: ExportInfo, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Add a bias of zeros. Where there is none, dynamo adds one of the wrong shape."""
    if bias is not None:
        return NotImplemented
    return functional.conv3d(input, weight, weight.new_zeros(weight.shape[0]), *args, **kwargs)


@rewrite("native_batch_norm", "batch normalization with the batch's statistics")
@rewrite("_native_batch_norm_legit", "batch normalization with the batch's statistics")
def _native_batch_norm(
    export: ExportInfo, input: Tensor, weight: Any, bias: Any, *args: Any, **kwargs: Any
) -> Any:
    """Normalize by the batch's own statistics with plain arithmetic.

    Where there are running statistics, dynamo uses those even if it is told not to.
    """
    names = ("running_mean", "running_var", "training", "momentum", "eps")
    options = dict(zip(names, args, strict=False)) | kwargs
    if not isinstance(options.get("running_mean"), Tensor) or not options["training"]:
        return NotImplemented
    dims, shape = [0, *range(2, input.ndim)], [-1, *[1] * (input.ndim - 2)]
    mean = input.mean(dims)
    centred = input - mean.reshape(shape)
    scale = ((centred * centred).mean(dims) + options["eps"]).rsqrt()
    result = centred * (scale if weight is None else scale * weight).reshape(shape)
    return result if bias is None else result + bias.reshape(shape), mean, scale


def _conv_transpose(
    rank: int,
    export: ExportInfo,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """Add a large output padding after the convolution, and handle dynamic groups.

    ONNX Runtime refuses an output padding as large as the stride, which dilation allows.
    """
    if _has_free_groups(groups):
        options = stride, padding, output_padding, groups, dilation
        return _convolved_transposed(rank, export, input, weight, bias, *options)
    strides, cuts, extras = (for_each_axis(n, rank) for n in (stride, padding, output_padding))
    is_constant = all(isinstance(n, int) for n in (*strides, *extras))
    if not is_constant or all(a < b for a, b in zip(extras, strides, strict=True)):
        return NotImplemented
    convolve = getattr(torch, f"conv_transpose{rank}d")
    whole = convolve(input, weight, None, stride, 0, 0, groups, dilation)
    result = functional.pad(whole, [n for extra in reversed(extras) for n in (0, extra)])
    result = result[
        (slice(None),) * (input.ndim - rank) + tuple(slice(n, -n or None) for n in cuts)
    ]
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


for _rank in (1, 2, 3):
    _register = rewrite(f"conv_transpose{_rank}d", "a transposed convolution that ONNX lacks")
    _register(partial(_conv_transpose, _rank))


@rewrite("conv_tbc")
def _conv_tbc(export: ExportInfo, input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Any:
    """Convolve with one extra step, and drop it.

    torch allows a result without any step, and ONNX's Conv does not. So one more is made.
    """
    padded = functional.pad(input.permute(1, 2, 0), (pad, pad + 1))
    return functional.conv1d(padded, weight.permute(2, 1, 0), bias)[..., :-1].permute(2, 0, 1)


def _has_free_groups(groups: Any) -> bool:
    """Return whether the number of groups is a dynamic size, which only `torch.export` tells."""
    return isinstance(groups, torch.SymInt)


def _convolved(
    rank: int,
    export: ExportInfo,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    """Convolve with a dynamic number of groups, where ONNX takes only a constant.

    StyleGAN2 and Siamese trackers give each image its own kernel by folding the batch into the
    groups. Here each group's windows are gathered and multiplied with its kernel. That is slower
    than a Conv, and needs a copy of the input for each element of the kernel.
    """
    if not _has_free_groups(groups) or isinstance(padding, str) or input.ndim != rank + 2:
        return NotImplemented
    strides, margins, gaps = (for_each_axis(n, rank) for n in (stride, padding, dilation))
    windows = functional.pad(input, [n for margin in reversed(margins) for n in (margin, margin)])
    lengths: list[Any] = []
    # From the last axis on, each becomes two: the place in the kernel, and the place in the result.
    for axis in reversed(range(rank)):
        taps = weight.size(2 + axis)
        length = (windows.size(2 + axis) - gaps[axis] * (taps - 1) - 1) // strides[axis] + 1
        places = torch.arange(taps)[:, None] * gaps[axis] + torch.arange(length) * strides[axis]
        windows = windows[(slice(None),) * (2 + axis) + (places,)]
        lengths.insert(0, length)
    windows = windows.permute(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    kernels = weight.flatten(1)
    columns = windows.reshape(input.size(0), groups, kernels.size(1), -1)
    products = kernels.reshape(groups, -1, kernels.size(1)) @ columns
    result = products.reshape(input.size(0), weight.size(0), *lengths)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _convolved_transposed(
    rank: int,
    export: ExportInfo,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
) -> Any:
    """Compute a transposed convolution with a dynamic number of groups.

    That is a convolution with the mirrored kernel, of the input spread out with zeros.
    """
    if input.ndim != rank + 2:
        return NotImplemented
    options = (for_each_axis(n, rank) for n in (stride, padding, output_padding, dilation))
    for axis, (step, cut, extra, gap) in enumerate(zip(*options, strict=True), 2):
        row = input.movedim(axis, -1)
        spread = functional.pad(row.unsqueeze(-1), (0, step - 1)).flatten(-2)
        margin = gap * (weight.size(axis) - 1) - cut
        input = functional.pad(spread, (margin, margin + extra - step + 1)).movedim(-1, axis)
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
    mirrored = by_group.flip(list(range(2, 2 + rank)))
    return _convolved(rank, export, input, mirrored, bias, 1, 0, dilation, groups)


for _rank in (1, 2):
    _register = rewrite(f"conv{_rank}d", "a convolution with a free number of groups", "dynamo")
    _register(partial(_convolved, _rank))


@rewrite("embedding", "an embedding with max_norm")
def _embedding(export: ExportInfo, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Look up with `max_norm`, without writing to the table. Its options come as keywords."""
    if kwargs.get("max_norm") is None:
        return NotImplemented
    return functional.embedding(input, _shrunk(weight, kwargs))


@rewrite("embedding_bag", "a bag of embeddings")
def _embedding_bag(
    export: ExportInfo, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Reduce the bags without the exporters' loop, on which ONNX Runtime may crash."""
    if input.is_nested:
        return NotImplemented
    table = weight if kwargs.get("max_norm") is None else _shrunk(weight, kwargs)
    ids, mode, padding = input.long(), kwargs["mode"], kwargs.get("padding_idx")
    rows = functional.embedding(ids, table)
    if (factors := kwargs.get("per_sample_weights")) is not None:
        rows = rows * factors.unsqueeze(-1)
    if input.ndim == 2 and padding is None:
        return getattr(rows, "amax" if mode == "max" else mode)(1)
    if input.ndim == 2:
        count = input.size(0)
        bags = torch.arange(count)[:, None].expand_as(ids)
    else:
        offsets = kwargs["offsets"].long()
        count = offsets.size(0) - int(kwargs["include_last_offset"])
        bags = merged_places(offsets, torch.arange(ids.size(0)), right=True) - 1
    # Padding, and whatever follows a last offset, goes into one more bag, which is dropped.
    if padding is not None:
        is_padding = ids == padding % example_shape(weight)[0]
        bags = torch.where(is_padding, as_tensor(count, torch.int64), bags)
    empty, reduction = rows.new_zeros(count + 1, rows.size(-1)), "amax" if mode == "max" else mode
    rows = rows.flatten(0, -2)
    return index_reduce(export, empty, 0, bags.reshape(-1), rows, reduction, False)[:-1]


def _shrunk(weight: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the table as it is once every row has been read."""
    limit = options["max_norm"]
    norms = torch.linalg.vector_norm(weight, options["norm_type"], dim=1, keepdim=True)
    return weight * torch.where(norms > limit, limit / (norms + 1e-7), torch.ones_like(norms))

"""Layers of `torch.nn` that an exporter gets wrong in some settings."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.grouped_convolutions import convolved_transposed, has_free_groups
from onnxport.exporting.rewrites.operands import for_each_axis
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("instance_norm", "instance normalization with running statistics")
def _instance_norm(
    target: Target, input: Tensor, *args: Any, use_input_stats: bool = True, **kwargs: Any
) -> Any:
    """Use batch normalization, which is the same with running statistics and exports right.

    `functional.instance_norm` passes all its options on as keywords, however it was called.
    """
    if use_input_stats:
        return NotImplemented
    return functional.batch_norm(input, *args, **kwargs)


@rewrite("layer_norm", "layer normalization over sizes of the input", only="torchscript")
def _layer_norm(
    target: Target,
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


@rewrite("conv3d", "a 3D convolution without a bias", only="dynamo")
def _conv3d(
    target: Target, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Add a bias of zeros. Where there is none, dynamo adds one of the wrong shape."""
    if bias is not None:
        return NotImplemented
    return functional.conv3d(input, weight, weight.new_zeros(weight.shape[0]), *args, **kwargs)


@rewrite("native_batch_norm", "batch normalization with the batch's statistics")
@rewrite("_native_batch_norm_legit", "batch normalization with the batch's statistics")
def _native_batch_norm(
    target: Target, input: Tensor, weight: Any, bias: Any, *args: Any, **kwargs: Any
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
    target: Target,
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
    if has_free_groups(groups):
        options = stride, padding, output_padding, groups, dilation
        return convolved_transposed(rank, target, input, weight, bias, *options)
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
def _conv_tbc(target: Target, input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Any:
    """Convolve with one extra step, and drop it.

    torch allows a result without any step, and ONNX's Conv does not. So one more is made.
    """
    padded = functional.pad(input.permute(1, 2, 0), (pad, pad + 1))
    return functional.conv1d(padded, weight.permute(2, 1, 0), bias)[..., :-1].permute(2, 0, 1)

"""Calls that the TorchScript exporter lacks, by their definitions in calls that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_float, as_tensor, for_each_axis, reduced_dims
from onnxport.exporting.rewrites.table import ExportInfo, rewrite


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    wide = as_tensor(input, torch.promote_types(input.dtype, torch.float32))
    mean = (wide * wide).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    result = wide / (mean + (torch.finfo(wide.dtype).eps if eps is None else eps)).sqrt()
    return as_tensor(result if weight is None else result * weight, input.dtype)


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    grouped = input.reshape(input.size(0), groups, input.size(1) // groups, *input.shape[2:])
    return grouped.transpose(1, 2).reshape(input.shape)


def _rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        input = input.flip(dims[1]).transpose(*dims)
    return input.clone()


def _count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    marks = input.bool().long()
    return marks.sum(reduced_dims(input, dim)) if input.ndim else marks


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if not n or input.dtype == torch.bool:
        return NotImplemented
    input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    before = (slice(None),) * (dim % input.ndim)
    for _ in range(n):
        input = input[*before, 1:] - input[*before, :-1]
    return input


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    if output_size is None:
        options = (for_each_axis(n, rank) for n in (kernel_size, stride or kernel_size, padding))
        axes = zip(input.shape[-rank:], *options, strict=True)
        output_size = [(length - 1) * step + size - 2 * pad for length, size, step, pad in axes]
    result = input.new_zeros(*input.shape[:-rank], *output_size[-rank:])
    first = input.ndim - rank
    filled = result.flatten(first).scatter(first, indices.flatten(first), input.flatten(first))
    return filled.reshape(result.shape)


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    "argwhere": lambda input: input.nonzero(),
    "channel_shuffle": _channel_shuffle,
    "count_nonzero": _count_nonzero,
    "deg2rad": lambda input: as_float(input) * (math.pi / 180),
    "diff": _diff,
    "fliplr": lambda input: input.flip(1),
    "flipud": lambda input: input.flip(0),
    **{f"max_unpool{rank}d": partial(_max_unpool, rank) for rank in (1, 2, 3)},
    "rad2deg": lambda input: as_float(input) * (180 / math.pi),
    "rms_norm": _rms_norm,
    "rot90": _rot90,
    # These give views, as the calls that they stand for do.
    "mT": lambda input: input.transpose(-2, -1),
    "ravel": lambda input: input.reshape(-1),
}


def _defined(definition: Callable[..., Any], export: ExportInfo, *args: Any, **kwargs: Any) -> Any:
    return definition(*args, **kwargs)


for _name, _definition in _DEFINITIONS.items():
    rewrite(_name, only="torchscript")(partial(_defined, _definition))

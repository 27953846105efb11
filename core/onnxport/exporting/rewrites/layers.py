"""Layers of `torch.nn` that an exporter gets wrong in some settings."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("instance_norm", "instance normalization with running statistics")
def _instance_norm(
    target: Target, input: Tensor, *args: Any, use_input_stats: bool = True, **kwargs: Any
) -> Any:
    """With running statistics this is batch normalization, which exports correctly.

    `functional.instance_norm` passes all its options on as keywords, however it was called.
    """
    if use_input_stats:
        return NotImplemented
    return functional.batch_norm(input, *args, **kwargs)


@rewrite("conv3d", "a 3D convolution without a bias", only="dynamo")
def _conv3d(
    target: Target, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Where there is no bias, dynamo adds one of the wrong shape."""
    if bias is not None:
        return NotImplemented
    return functional.conv3d(input, weight, weight.new_zeros(weight.shape[0]), *args, **kwargs)


@rewrite("kl_div", only="torchscript")
def _kl_div(
    _: Target,
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    log_target: bool = False,
    **deprecated: Any,
) -> Any:
    """The exporter skips a negative target, for which torch gives NaN."""
    if log_target or any(value is not None for value in deprecated.values()):
        return NotImplemented
    terms = target * (target.masked_fill(target == 0, 1.0).log() - input)
    if reduction == "batchmean":
        return terms.sum() / input.shape[0]
    return terms if reduction == "none" else getattr(terms, reduction)()

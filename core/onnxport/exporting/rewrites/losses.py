"""Losses that an exporter lacks, or computes through a sigmoid that saturates."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import TABLE, ExportInfo, rewrite

_LOWEST_LOGARITHM = -100
"""torch cuts the logarithms of a binary cross-entropy off here."""


@rewrite("triplet_margin_with_distance_loss")
def _triplet_margin_with_distance_loss(
    export: ExportInfo,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    distance_function: Any = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Any:
    """Spell the loss out, since the rewrite of its default distance does not see inside it."""
    if distance_function not in (None, torch.pairwise_distance):
        return NotImplemented
    distance = partial(TABLE["pairwise_distance"].function, export)
    to_negative = distance(anchor, negative)
    if swap:
        to_negative = torch.minimum(to_negative, distance(positive, negative))
    terms = (margin + distance(anchor, positive) - to_negative).clamp_min(0)
    return _reduced(terms, reduction=reduction)


@rewrite("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    export: ExportInfo,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    **reduction: Any,
) -> Any:
    log_loss = functional.softplus(-input)
    if pos_weight is not None:
        log_loss = log_loss * ((pos_weight - 1) * target + 1)
    terms = (1 - target) * input + log_loss
    return _reduced(terms if weight is None else terms * weight, **reduction)


@rewrite("multilabel_soft_margin_loss")
def _multilabel_soft_margin_loss(
    export: ExportInfo,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    **reduction: Any,
) -> Any:
    terms = target * functional.softplus(-input) + (1 - target) * functional.softplus(input)
    return _reduced((terms if weight is None else terms * weight).mean(-1), **reduction)


@rewrite("cross_entropy", "cross-entropy with soft labels")
def _cross_entropy(
    export: ExportInfo,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **reduction: Any,
) -> Any:
    """Compute the loss for soft or smoothed labels by its definition.

    SoftmaxCrossEntropyLoss takes only class numbers, and does not smooth them.
    """
    if not target.is_floating_point() and not label_smoothing:
        return NotImplemented
    dim = min(input.ndim - 1, 1)
    losses = -functional.log_softmax(input, dim)
    if weight is not None:
        losses = losses * weight.reshape(-1, *[1] * (input.ndim - dim - 1))
    if target.is_floating_point():
        terms = (losses * target).sum(dim)
        return _reduced(_smoothed(terms, losses.mean(dim), label_smoothing), **reduction)

    is_ignored = target == ignore_index
    classes = target.long().masked_fill(is_ignored, 0)
    terms = losses.gather(dim, classes.unsqueeze(dim)).select(dim, 0)
    terms = _smoothed(terms, losses.mean(dim), label_smoothing).masked_fill(is_ignored, 0.0)
    if _reduction_name(**reduction) != "mean":
        return _reduced(terms, **reduction)
    weights = torch.ones_like(terms) if weight is None else weight.take(classes)
    return terms.sum() / weights.masked_fill(is_ignored, 0.0).sum()


@rewrite("gaussian_nll_loss")
def _gaussian_nll_loss(
    export: ExportInfo,
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """Compute the loss by its definition.

    torch's own code branches on whether a variance is negative.
    """
    var = as_tensor(var, input.dtype)
    var = (var.unsqueeze(-1) if 0 < var.ndim < input.ndim else var).clamp(min=eps)
    terms = (var.log() + (input - target) ** 2 / var) / 2
    return _reduced(terms + math.log(2 * math.pi) / 2 if full else terms, reduction)


@rewrite("kl_div", only="torchscript")
def _kl_div(
    export: ExportInfo,
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    log_target: bool = False,
    **deprecated: Any,
) -> Any:
    """Compute the divergence by its definition.

    The exporter skips a negative target, for which torch gives NaN.
    """
    if log_target or any(value is not None for value in deprecated.values()):
        return NotImplemented
    terms = target * (target.masked_fill(target == 0, 1.0).log() - input)
    return terms.sum() / input.shape[0] if reduction == "batchmean" else _reduced(terms, reduction)


@rewrite("l1_loss", only="torchscript")
def _l1_loss(
    export: ExportInfo, input: Tensor, target: Tensor, weight: Any = None, **reduction: Any
) -> Any:
    return _reduced((input - target).abs(), **reduction) if weight is None else NotImplemented


@rewrite("smooth_l1_loss", only="torchscript")
def _smooth_l1_loss(
    export: ExportInfo, input: Tensor, target: Tensor, beta: float = 1.0, **reduction: Any
) -> Any:
    gap = (input - target).abs()
    terms = torch.where(gap < beta, gap * gap * (0.5 / beta), gap - beta / 2) if beta else gap
    return _reduced(terms, **reduction)


@rewrite("binary_cross_entropy", only="torchscript")
def _binary_cross_entropy(
    export: ExportInfo, input: Tensor, target: Tensor, weight: Any = None, **reduction: Any
) -> Any:
    logarithms = input.log(), TABLE["log1p"].function(export, -input)
    of_one, of_zero = (logarithm.clamp(min=_LOWEST_LOGARITHM) for logarithm in logarithms)
    terms = (target - 1) * of_zero - target * of_one
    return _reduced(terms if weight is None else terms * weight, **reduction)


def _smoothed(terms: Tensor, uniform: Tensor, smoothing: float) -> Tensor:
    return terms * (1 - smoothing) + uniform * smoothing if smoothing else terms


def _reduced(terms: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = _reduction_name(*args, **kwargs)
    return terms if name == "none" else getattr(terms, name)()


def _reduction_name(
    reduction: str = "mean", size_average: bool | None = None, reduce: bool | None = None
) -> str:
    """Return the reduction that the options ask for. The two deprecated flags take precedence."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"

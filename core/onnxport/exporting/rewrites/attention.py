"""Attention: masks that hide a whole row, what TorchScript cannot translate, and causal masks."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.layers import causal_mask_detector
from onnxport.exporting.rewrites.calls import RewriteLog, replaced
from onnxport.exporting.rewrites.operands import as_tensor, example_shape
from onnxport.exporting.rewrites.table import ExportInfo, rewrite

_FIRST_OPSET_WITH_ATTENTION = 14


@rewrite("scaled_dot_product_attention", "fused attention")
def _attention(
    export: ExportInfo,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    has_traced_option = isinstance(is_causal, Tensor) or isinstance(scale, Tensor)
    is_translated = export.exporter == "dynamo" or (
        export.opset >= _FIRST_OPSET_WITH_ATTENTION and not enable_gqa and not has_traced_option
    )
    if dropout_p or (is_translated and attn_mask is None):
        return NotImplemented
    attend = functional.scaled_dot_product_attention if is_translated else _spelt_out
    result = attend(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if attn_mask is None:
        return result
    # In torch, a row that may attend to nothing gives zeros. The exporters make it NaN, or the
    # mean of the values.
    is_visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -torch.inf
    return result.masked_fill(is_visible.float().sum(-1, keepdim=True) < 1, 0.0)


@rewrite("_scaled_dot_product_flash_attention_for_cpu", "fused attention")
def _attention_with_log_sums(
    export: ExportInfo,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Compute attention and the log-sum of each row's scores.

    dynamo returns something else in place of the second result.
    """
    scores = _scores(query, _for_each_head(key, query), attn_mask, is_causal, scale)
    log_sums = scores.logsumexp(-1, keepdim=True)
    sees_nothing = log_sums == -torch.inf
    result = scores.softmax(-1).masked_fill(sees_nothing, 0.0) @ _for_each_head(value, query)
    return result, log_sums.masked_fill(sees_nothing, 0.0).select(-1, 0)


def _spelt_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    return _scores(query, key, attn_mask, is_causal, scale).softmax(-1) @ value


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat the keys or values that a group of heads has in common."""
    groups = example_shape(query)[-3] // example_shape(shared)[-3]
    if groups == 1:
        return shared
    return shared.index_select(shared.ndim - 3, torch.arange(int(query.shape[-3])) // groups)


def _scores(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = query @ key.transpose(-2, -1)
    if scale is None:
        scores = scores / as_tensor(query.shape[-1], query.dtype).sqrt()
    else:
        scores = scores * scale
    if is_causal:
        is_past = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
        scores = scores.masked_fill(~is_past, -torch.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores


def masks_taken_as_given(log: RewriteLog) -> AbstractContextManager[Any]:
    """Keep the mask of `nn.Transformer`, its encoder and its decoder in the graph.

    torch compares a mask with the causal one in Python, only to choose a faster kernel. Applying
    the mask as it is gives the same result, whichever mask it is.
    """

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
        if mask is not None and is_causal is None:
            log.used.append("the test for a causal mask")
        return is_causal is True

    detector = causal_mask_detector()
    return replaced(*detector, detect) if detector else nullcontext()

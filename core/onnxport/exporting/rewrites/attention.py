"""Fused attention, for masks that hide a whole row and for what TorchScript cannot translate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target, rewrite

_FIRST_OPSET = 14


@rewrite("scaled_dot_product_attention", "fused attention")
def _attention(
    target: Target,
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
    is_translated = target.exporter == "dynamo" or (
        target.opset >= _FIRST_OPSET and not enable_gqa and not has_traced_option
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


def _spelt_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    with untraced():
        groups = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    if groups > 1:
        heads = torch.arange(int(query.shape[-3])) // groups
        key, value = (tensor.index_select(tensor.ndim - 3, heads) for tensor in (key, value))
    scores = query @ key.transpose(-2, -1)
    if scale is None:
        scores = scores / as_tensor(query.shape[-1], query.dtype).sqrt()
    else:
        scores = scores * scale
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1) @ value

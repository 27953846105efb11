"""Fused attention, spelt out for the cases that the TorchScript exporter cannot translate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.calls import Rewrite

FIRST_OPSET = 14


def attention(opset: int) -> Rewrite:
    def rewrite(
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
        if dropout_p or (opset >= FIRST_OPSET and not enable_gqa and not has_traced_option):
            return NotImplemented
        with untraced():
            width = query.shape[-1]
            groups = query.shape[-3] // key.shape[-3] if enable_gqa else 1
        if groups > 1:
            heads = torch.arange(int(query.shape[-3])) // groups
            key, value = (tensor.index_select(tensor.ndim - 3, heads) for tensor in (key, value))
        scores = query @ key.transpose(-2, -1) * (width**-0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
        if attn_mask is None:
            return scores.softmax(-1) @ value
        if attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -torch.inf)
        else:
            scores = scores + attn_mask
        weights = scores.softmax(-1)
        # As in torch, a row that may attend to nothing gives zeros.
        return weights.masked_fill(weights.isnan(), 0.0) @ value

    return rewrite

"""Runs a mixture of experts so that its file multiplies by each expert's weights where they lie."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

IMPLEMENTATION = "onnxport"


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Give each expert the tokens that picked it, which may be none.

    The model that a file is compared with runs transformers' own grouped form, whose operator
    ONNX lacks.
    """
    states, picks, shares = hidden_states, top_k_index, top_k_weights
    if not torch.onnx.is_in_onnx_export():
        return moe.grouped_mm_experts_forward(module, states, picks, shares)
    if module.has_post_expert_norm:
        return moe.batched_mm_experts_forward(module, states, picks, shares)
    total, flat_shares = torch.zeros_like(states), shares.reshape(-1, 1)
    for expert in range(module.num_experts):
        places = (picks.reshape(-1) == expert).nonzero()[:, 0]
        tokens = places // picks.size(-1)
        up = "gate_up_proj" if module.has_gate else "up_proj"
        inner = _projected(module, up, expert, states.index_select(0, tokens))
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        own = _projected(module, "down_proj", expert, inner) * flat_shares.index_select(0, places)
        total.index_add_(0, tokens, own)
    return total


def _projected(module: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    weight = getattr(module, name)[expert]
    product = rows @ (weight if module.is_transposed else weight.t())
    return product + getattr(module, f"{name}_bias")[expert] if module.has_bias else product


moe.ExpertsInterface.register(IMPLEMENTATION, _experts)

"""A copy of a model for plugins to patch, which costs no memory for the weights."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Copy a model for plugins to patch, without copying the memory of its weights."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, torch.Tensor):
                memo.setdefault(id(value), value.detach())
    try:
        return copy.deepcopy(model, dict(memo))
    except (TypeError, RuntimeError):
        # Locks, open files and Python modules cannot be copied, so both models keep them.
        blanks = {id(module): None for module in model.modules()}
        for module in model.modules():
            for value in vars(module).values():
                try:
                    copy.deepcopy(value, memo | blanks)
                except (TypeError, RuntimeError):
                    memo[id(value)] = value
        return copy.deepcopy(model, memo)

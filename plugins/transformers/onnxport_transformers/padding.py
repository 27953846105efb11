"""Gives the padding of a prompt a definite value in the cache."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

_MASK = "attention_mask"
_BARELY_SEEN = -1e4
"""Below any bias of a real token, and far above that of a masked one."""


@contextmanager
def padding_sees_itself(model: nn.Module) -> Iterator[None]:
    """Let each token of padding attend to itself, as every real token does.

    Otherwise it may attend to nothing. What it then leaves in the cache is never read, but differs
    from one kernel to the next, so that a file with fused attention could not be compared.
    """
    with ExitStack() as hooks:
        for module in model.modules():
            is_attention = getattr(module, "is_causal", False) is True
            if is_attention and _MASK in inspect.signature(module.forward).parameters:
                hooks.enter_context(module.register_forward_pre_hook(_unmask, with_kwargs=True))
        yield


def _unmask(module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    mask = named.get(_MASK)
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 4 and mask.is_floating_point()):
        return None
    queries, keys = (torch.arange(size, device=mask.device) for size in mask.shape[2:])
    is_own = keys == queries[:, None] + (mask.shape[3] - mask.shape[2])
    floor = torch.where(is_own, _BARELY_SEEN, torch.finfo(mask.dtype).min)
    return given, named | {_MASK: mask.maximum(floor)}

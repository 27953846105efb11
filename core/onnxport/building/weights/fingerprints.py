"""Recognizes a tensor by its values, whatever it is called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

Fingerprint = tuple[int, int]
"""The number of values and the sum of their bits. Transposing or reshaping keeps both."""


def of_parameters(model: nn.Module) -> dict[str, Fingerprint]:
    """Return the fingerprint of each parameter, by its name.

    Constant ones, such as a bias of zeros, are left out, since they match any checkpoint.
    """
    return {
        name: _fingerprint(tensor)
        for name, tensor in model.named_parameters()
        if _is_dense(tensor) and not _is_constant(tensor)
    }


def of_checkpoint(contents: Any) -> set[Fingerprint]:
    return {_fingerprint(tensor) for tensor in _tensors_in(contents) if _is_dense(tensor)}


def _fingerprint(tensor: torch.Tensor) -> Fingerprint:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.numel(), int(values.float().view(torch.int32).sum(dtype=torch.int64))


def _is_dense(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and tensor.numel() > 0


def _is_constant(tensor: torch.Tensor) -> bool:
    first = tensor.detach().flatten()[0]
    return bool((tensor == first).all()) if tensor.numel() > 1 else first.item() in (0, 1)


def _tensors_in(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.export.ExportedProgram):
        value = value.state_dict
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield torch.from_numpy(value.astype(np.float32))
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)

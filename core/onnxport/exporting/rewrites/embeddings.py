"""Bags of embeddings, and embeddings whose `max_norm` shrinks their table as they read it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("embedding", "an embedding with max_norm")
def _embedding(target: Target, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Look up with `max_norm`, without writing to the table. Its options come as keywords."""
    if kwargs.get("max_norm") is None:
        return NotImplemented
    return functional.embedding(input, _shrunk(weight, kwargs), **_without_limit(kwargs))


@rewrite("embedding_bag", "a bag of embeddings")
def _embedding_bag(target: Target, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Reduce the bags without the exporters' loop, on which ONNX Runtime may crash."""
    has_limit = kwargs.get("max_norm") is not None
    table = _shrunk(weight, kwargs) if has_limit else weight
    if input.ndim == 2 and not input.is_nested and kwargs.get("padding_idx") is None:
        rows = functional.embedding(input, table)
        if (factors := kwargs.get("per_sample_weights")) is not None:
            rows = rows * factors.unsqueeze(-1)
        return getattr(rows, "amax" if kwargs["mode"] == "max" else kwargs["mode"])(1)
    if not has_limit:
        return NotImplemented
    return functional.embedding_bag(input, table, **_without_limit(kwargs))


def _without_limit(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"max_norm": None}


def _shrunk(weight: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the table as it is once every row has been read."""
    limit = options["max_norm"]
    norms = torch.linalg.vector_norm(weight, options["norm_type"], dim=1, keepdim=True)
    return weight * torch.where(norms > limit, limit / (norms + 1e-7), torch.ones_like(norms))

"""Embeddings with `max_norm`, which shrink the rows of their table in place as they read them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("embedding", "an embedding with max_norm")
def _embedding(target: Target, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`functional.embedding` passes all its options on as keywords, however it was called."""
    if kwargs.get("max_norm") is None:
        return NotImplemented
    return functional.embedding(input, _shrunk(weight, kwargs), **_without_limit(kwargs))


@rewrite("embedding_bag", "an embedding with max_norm")
def _embedding_bag(target: Target, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("max_norm") is None:
        return NotImplemented
    return functional.embedding_bag(input, _shrunk(weight, kwargs), **_without_limit(kwargs))


def _without_limit(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"max_norm": None}


def _shrunk(weight: Tensor, options: dict[str, Any]) -> Tensor:
    """Return the table as it is once every row has been read."""
    limit = options["max_norm"]
    norms = torch.linalg.vector_norm(weight, options["norm_type"], dim=1, keepdim=True)
    return weight * torch.where(norms > limit, limit / (norms + 1e-7), torch.ones_like(norms))

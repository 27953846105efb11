"""Covariance and correlation, for which torch's own code reads values into Python."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_float
from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("cov")
def _cov(target: Target, *args: Any, **kwargs: Any) -> Any:
    return _covariances(*args, **kwargs).squeeze()


@rewrite("corrcoef")
def _corrcoef(target: Target, input: Tensor) -> Any:
    matrix = _covariances(input)
    deviations = matrix.gather(1, torch.arange(matrix.size(0))[:, None]).sqrt()
    return (matrix / deviations / deviations.transpose(0, 1)).clamp(-1, 1).squeeze()


def _covariances(
    input: Tensor,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Compute the covariance matrix without reading values into Python, as torch's code does."""
    rows = as_float(input if input.ndim == 2 else input.reshape(1, -1))
    weights = torch.ones_like(rows[0])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(rows.dtype)
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return centred @ (centred * weights).transpose(0, 1) / (total - lost).relu()

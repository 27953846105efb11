"""Linear algebra whose intermediate results leave the range of float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.table import Target, rewrite


@rewrite("logdet", "the logarithm of a determinant")
def _logdet(target: Target, input: Tensor) -> Any:
    determinant, log_scale = _scaled_determinant(input)
    return determinant.log() + log_scale


@rewrite("slogdet", "the logarithm of a determinant")
@rewrite("linalg_slogdet", "the logarithm of a determinant")
def _slogdet(target: Target, input: Tensor) -> Any:
    determinant, log_scale = _scaled_determinant(input)
    parts = determinant.sign(), determinant.abs().log() + log_scale
    return torch.return_types.slogdet(parts)


def _scaled_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the rows to about unit length. Return the determinant, and the log of the scale.

    The exporters take the logarithm of the plain determinant, which soon is zero or infinite. The
    rows are scaled by powers of two, which rounds nothing and so keeps a singular matrix singular.
    """
    lengths = (matrix * matrix).sum(-1, keepdim=True).sqrt()
    exponents = lengths.masked_fill(lengths == 0, 1.0).log2().round()
    scales = torch.pow(2.0, exponents)
    return torch.linalg.det(matrix / scales), scales.log().sum((-2, -1))

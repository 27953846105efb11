"""Window functions, of which the exporters have few, and those only at recent opsets."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target, rewrite


def _positions(length: Any, periodic: bool, dtype: torch.dtype | None) -> Tensor:
    """Return positions from 0 at the window's start to 1 at its end. One sample is the middle."""
    dtype = dtype or torch.get_default_dtype()
    size = as_tensor(length, dtype)
    span = size if periodic else (size - 1).clamp(min=1)
    return torch.arange(length).to(dtype) / span + (size == 1).to(dtype) / 2


@rewrite("hamming_window", "a window function")
def _hamming(
    target: Target,
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: torch.dtype | None = None,
    **placement: Any,
) -> Any:
    return alpha - beta * torch.cos(2 * torch.pi * _positions(window_length, periodic, dtype))


@rewrite("hann_window", "a window function")
def _hann(target: Target, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    return _hamming(target, window_length, periodic, 0.5, 0.5, **options)


@rewrite("blackman_window", "a window function")
def _blackman(target: Target, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    angles = 2 * torch.pi * _positions(window_length, periodic, options.get("dtype"))
    return 0.08 * torch.cos(2 * angles) - 0.5 * torch.cos(angles) + 0.42


@rewrite("bartlett_window", "a window function")
def _bartlett(target: Target, window_length: Any, periodic: bool = True, **options: Any) -> Any:
    return 1 - (2 * _positions(window_length, periodic, options.get("dtype")) - 1).abs()


@rewrite("kaiser_window", "a window function")
def _kaiser(
    target: Target, window_length: Any, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Any:
    """Store a window of a fixed length as a constant. ONNX has no Bessel function for others."""
    if not isinstance(window_length, int) or window_length < 2:
        return NotImplemented
    values = np.kaiser(window_length + periodic, beta)[:window_length]
    return torch.tensor(values, dtype=options.get("dtype") or torch.get_default_dtype())

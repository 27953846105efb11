"""Between tensors and NumPy arrays, for every dtype."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from onnxport.spec import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def numpy_dtype(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0


def to_array(tensor: torch.Tensor) -> Array:
    """A copy, since a model may reuse the memory of what it returns."""
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(BFLOAT16)
    return tensor.numpy(force=True).copy()


def to_tensor(array: Array) -> torch.Tensor:
    """A copy, since a model may write into its inputs. Complex values become pairs of reals."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(as_real(array).copy())


def as_real(array: Array) -> Array:
    """ONNX Runtime has no complex tensors, so a file takes a last axis of real and imaginary."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array

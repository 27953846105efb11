"""Between tensors and NumPy arrays, for every dtype."""

from __future__ import annotations

import numpy as np
import torch

from onnxport._support.dtypes import BFLOAT16, as_real
from onnxport.spec import Array


def to_array(tensor: torch.Tensor) -> Array:
    """Copy a tensor into an array, since a model may reuse the memory of what it returns."""
    return as_array(tensor).copy()


def as_array(tensor: torch.Tensor) -> Array:
    """Return a tensor as an array, which may share its memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(BFLOAT16)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    """Copy an array into a tensor, since a model may write into its inputs.

    Complex values become pairs of reals.
    """
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(as_real(array).copy())

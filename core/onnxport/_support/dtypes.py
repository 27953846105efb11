"""The NumPy equivalents of tensor dtypes, including bfloat16. It needs no torch."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from onnxport.spec import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def numpy_dtype(name: str) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def epsilon(dtype: np.dtype[Any]) -> float:
    """Return the machine epsilon of a float dtype, and 0 for any other."""
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0


def as_real(array: Array) -> Array:
    """Return a complex array with its two parts in a new last axis, and any other as it is.

    ONNX Runtime has no complex tensors.
    """
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array

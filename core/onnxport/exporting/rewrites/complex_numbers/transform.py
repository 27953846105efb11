"""The discrete Fourier transform of the last axis, on which all of `torch.fft` is built.

A short transform is a product with a matrix, which every opset and runtime has. Its cost grows with
the square of the length, so a long one, or one of unknown length, uses ONNX's DFT where it can.

A length is an int, or a size that the exporter follows: a tensor in a trace, and else a `SymInt`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxport._torch.tracer import untraced
from onnxport.exporting.primitives import DFT_OPSET, dft
from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts
from onnxport.exporting.rewrites.complex_numbers.products import product
from onnxport.exporting.rewrites.operands import as_tensor
from onnxport.exporting.rewrites.table import Target

_MAX_STORED_LENGTH = 1024
"""Up to this length the matrix is stored in the file, where it takes at most 8 MB."""
_MAX_FOLDED_LENGTH = 256
"""Up to this length the optimizer will store a matrix that the graph computes."""
_NOISE = 1e-11
"""The rounding error of a float64 transform is below this share of the input's total."""


def transform(
    target: Target, signal: Tensor | Parts, length: Any, bins: Any, inverse: bool
) -> Parts:
    """Return the first `bins` terms of the unscaled DFT of the last axis.

    `signal` counts as padded with zeros to `length`.
    """
    first = signal.real if isinstance(signal, Parts) else signal
    if isinstance(length, int) and isinstance(bins, int) and length <= _MAX_STORED_LENGTH:
        # The callers have cut or padded the signal to a number of samples that `length` decides.
        with untraced():
            samples = int(first.shape[-1])
        matrix = _stored_matrix(samples, length, bins, first.dtype)
    elif target.opset < DFT_OPSET or _is_short_and_likely_fixed(target, length):
        matrix = _computed_matrix(first.shape[-1], length, bins, first.dtype)
    else:
        return _with_operator(as_parts(signal), length, bins, inverse)
    if inverse:
        matrix = Parts(matrix.real, 0 - matrix.imag)
    return product(torch.matmul, signal, matrix)


def resized(values: Tensor, length: Any) -> Tensor:
    """Cut the last axis to `length`, or pad it with zeros."""
    present = values.shape[-1]
    if isinstance(present, torch.SymInt) or isinstance(length, torch.SymInt):
        # `torch.export` would assume the sign of their difference.
        return _padded(values, length)[..., :length]
    return _padded(values, length - present)


def _padded(values: Tensor, count: Any) -> Tensor:
    return functional.pad(values, (0, count))


def _is_short_and_likely_fixed(target: Target, length: Any) -> bool:
    """Return whether a traced length is short, and probably the same for every input.

    In a trace every size is a tensor, even that of a fixed axis.
    """
    with untraced():
        is_short = isinstance(length, Tensor) and int(length) <= _MAX_FOLDED_LENGTH
    return is_short and target.only_batch_varies


def _stored_matrix(samples: int, length: int, bins: int, dtype: torch.dtype) -> Parts:
    angles = np.outer(np.arange(samples), np.arange(bins)) % length * (2 * np.pi / length)
    matrix = Parts(np.cos(angles), -np.sin(angles))
    return matrix.map(lambda part: torch.tensor(np.where(abs(part) < _NOISE, 0, part), dtype=dtype))


def _computed_matrix(samples: Any, length: Any, bins: Any, dtype: torch.dtype) -> Parts:
    """Compute the matrix of the transform inside the graph.

    Whole turns are removed in integers, so that the angles keep their digits. Zeros are exact. A
    real bin with an imaginary part of -1e-8 would have the phase -pi, not pi.
    """
    turn = as_tensor(length, torch.int64)
    steps = torch.arange(samples)[:, None] * torch.arange(bins) % turn
    angles = steps.to(dtype) * (2 * torch.pi / turn.to(dtype))
    is_real = 2 * steps % turn == 0
    is_imaginary = (4 * steps % turn == 0) & ~is_real
    return Parts(
        angles.cos().masked_fill(is_imaginary, 0.0), (-angles.sin()).masked_fill(is_real, 0.0)
    )


def _with_operator(signal: Parts, length: Any, bins: Any, inverse: bool) -> Parts:
    """Transform with ONNX's DFT.

    In float64, since ONNX Runtime loses digits at lengths that are no power of two.
    """
    # Swapping the parts before and after a transform inverts its direction.
    order = [signal.imag, signal.real] if inverse else [signal.real, signal.imag]
    rows = [_padded(part, length - part.shape[-1]).reshape(-1, length) for part in order]
    pairs = torch.stack(rows, 2)
    spectrum = dft(pairs.double())[:, :bins].to(pairs.dtype)
    # What should be zero is made so, because the sign of a tiny value would decide a phase.
    is_noise = spectrum.abs() <= pairs.abs().sum((1, 2), keepdim=True) * _NOISE
    spectrum = spectrum.masked_fill(is_noise, 0.0)
    parts = [spectrum[..., index].reshape(*signal.real.shape[:-1], bins) for index in (0, 1)]
    return Parts(*(parts[::-1] if inverse else parts))

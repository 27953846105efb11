"""The functions of `torch.fft`, `stft` and `istft`, all built on one transform of the last axis.

A short transform is a product with a matrix, which every opset and runtime has. Its cost grows with
the square of the length, so a long one, or one of unknown length, uses ONNX's DFT where it can.

A length is an int, or a size that the exporter follows: a tensor in a trace, and else a `SymInt`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.primitives import DFT_OPSET, dft
from onnxport.exporting.rewrites.complex_numbers.arithmetic import product
from onnxport.exporting.rewrites.complex_numbers.parts import Parts, as_parts, lowers
from onnxport.exporting.rewrites.operands import as_float, as_tensor, example_int, example_shape
from onnxport.exporting.rewrites.table import ExportInfo

_MAX_STORED_LENGTH = 1024
"""Up to this length the matrix is stored in the file, where it takes at most 8 MB."""
_MAX_FOLDED_LENGTH = 256
"""Up to this length the optimizer will store a matrix that the graph computes."""
_NOISE = 1e-11
"""The rounding error of a float64 transform is below this share of the input's total."""
_lowers = partial(lowers, description="Fourier transforms", takes_real=True)


def _transform(
    export: ExportInfo, signal: Tensor | Parts, length: Any, bins: Any, inverse: bool
) -> Parts:
    """Return the first `bins` terms of the unscaled DFT of the last axis.

    `signal` counts as padded with zeros to `length`.
    """
    first = signal.real if isinstance(signal, Parts) else signal
    if isinstance(length, int) and isinstance(bins, int) and length <= _MAX_STORED_LENGTH:
        # The callers have cut or padded the signal to a number of samples that `length` decides.
        samples = int(example_shape(first)[-1])
        matrix = _stored_matrix(samples, length, bins, first.dtype)
    elif export.opset < DFT_OPSET or _is_short_and_likely_fixed(export, length):
        matrix = _computed_matrix(first.shape[-1], length, bins, first.dtype)
    else:
        return _with_operator(as_parts(signal), length, bins, inverse)
    if inverse:
        matrix = Parts(matrix.real, 0 - matrix.imag)
    return product(torch.matmul, signal, matrix)


def _resized(values: Tensor, length: Any) -> Tensor:
    """Cut the last axis to `length`, or pad it with zeros."""
    present = values.shape[-1]
    if isinstance(present, torch.SymInt) or isinstance(length, torch.SymInt):
        # `torch.export` would assume the sign of their difference.
        return _padded(values, length)[..., :length]
    return _padded(values, length - present)


def _padded(values: Tensor, count: Any) -> Tensor:
    return functional.pad(values, (0, count))


def _is_short_and_likely_fixed(export: ExportInfo, length: Any) -> bool:
    """Return whether a traced length is short, and probably the same for every input.

    In a trace every size is a tensor, even that of a fixed axis.
    """
    is_short = isinstance(length, Tensor) and example_int(length) <= _MAX_FOLDED_LENGTH
    return is_short and export.only_batch_varies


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


@dataclass(frozen=True)
class _Kind:
    """One of the six transforms of `torch.fft`."""

    inverse: bool = False
    halves_output: bool = False
    """The input is real, so half of the result mirrors the other and is left out."""
    takes_half: bool = False
    """The input is such a half, and the result is real."""


_KINDS = {
    "fft": _Kind(),
    "ifft": _Kind(inverse=True),
    "rfft": _Kind(halves_output=True),
    "ihfft": _Kind(inverse=True, halves_output=True),
    "hfft": _Kind(takes_half=True),
    "irfft": _Kind(inverse=True, takes_half=True),
}


def _along(
    kind: _Kind, export: ExportInfo, input: Any, n: Any = None, dim: int = -1, norm: Any = None
) -> Any:
    """Transform one axis."""
    signal = _each(input, lambda part: _swapped(as_float(part), dim))
    if n is None:
        present = _first(signal).shape[-1]
        n = 2 * (present - 1) if kind.takes_half else present
    else:
        signal = _each(signal, partial(_resized, length=n // 2 + 1 if kind.takes_half else n))
    dtype = _first(signal).dtype
    if kind.takes_half:
        # Each bin stands for its mirror image too, except those that are their own.
        bins = torch.arange(n // 2 + 1)
        counts = ((bins > 0) & (2 * bins < n)).to(dtype) + 1
        signal = _each(signal, lambda part: part * counts)
    bins = n // 2 + 1 if kind.halves_output else n
    spectrum = _transform(export, signal, n, bins, kind.inverse)
    result = spectrum.real if kind.takes_half else spectrum
    if norm == "ortho":
        result = _each(result, lambda part: part / as_tensor(n, dtype).sqrt())
    elif (norm == "forward") != kind.inverse:
        result = _each(result, lambda part: part / as_tensor(n, dtype))
    return _each(result, lambda part: _swapped(part, dim))


def _along_several(
    kind: _Kind, export: ExportInfo, input: Any, s: Any = None, dim: Any = None, norm: Any = None
) -> Any:
    sizes = [s] if isinstance(s, int) else s
    dims = [dim] if isinstance(dim, int) else dim
    if dims is None:
        dims = range(-(_first(input).ndim if sizes is None else len(sizes)), 0)
    lengths = [None] * len(dims) if sizes is None else list(sizes)
    lengths = [None if isinstance(n, int) and n == -1 else n for n in lengths]
    # Only the last of the axes is halved, so its turn comes while the values are real.
    steps = [(_Kind(kind.inverse), n, axis) for n, axis in zip(lengths[:-1], dims, strict=False)]
    steps.insert(len(steps) if kind.takes_half else 0, (kind, lengths[-1], dims[-1]))
    for step, n, axis in steps:
        input = _along(step, export, input, n, axis, norm)
    return input


def _along_two(
    kind: _Kind,
    export: ExportInfo,
    input: Any,
    s: Any = None,
    dim: Any = (-2, -1),
    norm: Any = None,
) -> Any:
    return _along_several(kind, export, input, s, dim, norm)


for _name, _kind in _KINDS.items():
    _lowers(f"fft_{_name}")(partial(_along, _kind))
    _lowers(f"fft_{_name}2")(partial(_along_two, _kind))
    _lowers(f"fft_{_name}n")(partial(_along_several, _kind))


@_lowers("fft_fftshift")
def _fftshift(export: ExportInfo, input: Any, dim: Any = None) -> Any:
    return _each(input, partial(_rolled, dim=dim, rounding=1))


@_lowers("fft_ifftshift")
def _ifftshift(export: ExportInfo, input: Any, dim: Any = None) -> Any:
    return _each(input, partial(_rolled, dim=dim, rounding=0))


def _rolled(values: Tensor, dim: int | Sequence[int] | None, rounding: int) -> Tensor:
    """Start each axis at its middle. `roll` would freeze the distance."""
    for axis in range(values.ndim) if dim is None else [dim] if isinstance(dim, int) else dim:
        size = values.shape[axis]
        order = (torch.arange(size) + (size + rounding) // 2) % as_tensor(size, torch.int64)
        values = values.index_select(axis % values.ndim, order)
    return values


@_lowers("fft_fftfreq")
def _fftfreq(
    export: ExportInfo, n: Any, d: Any = 1.0, *, dtype: Any = None, **placement: Any
) -> Any:
    bins = torch.arange(n)
    return _frequencies(torch.where(2 * bins < n, bins, bins - n), n, d, dtype)


@_lowers("fft_rfftfreq")
def _rfftfreq(
    export: ExportInfo, n: Any, d: Any = 1.0, *, dtype: Any = None, **placement: Any
) -> Any:
    return _frequencies(torch.arange(n // 2 + 1), n, d, dtype)


def _frequencies(bins: Tensor, n: Any, spacing: Any, dtype: torch.dtype | None) -> Tensor:
    """Return the frequency of each bin.

    The step is rounded once, as in torch, so that a cutoff falls between the same bins.
    """
    dtype = dtype or torch.get_default_dtype()
    step = 1 / (as_tensor(n, torch.float64) * as_tensor(spacing, torch.float64))
    return bins.to(dtype) * step.to(dtype)


def _each(value: Any, function: Any) -> Any:
    return value.map(function) if isinstance(value, Parts) else function(value)


def _first(value: Any) -> Tensor:
    return value.real if isinstance(value, Parts) else value


def _swapped(values: Tensor, dim: int) -> Tensor:
    return values if dim % values.ndim == values.ndim - 1 else values.transpose(dim, -1)


@lowers("stft", description="stft", takes_real=True)
def _stft(
    export: ExportInfo,
    input: Any,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window or isinstance(window, Parts):
        return NotImplemented
    n_fft = int(n_fft)
    hop = n_fft // 4 if hop_length is None else hop_length

    def frames_of(signal: Tensor) -> Tensor:
        if center:
            signal = functional.pad(signal.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).select(-2, 0)
        starts = torch.arange((signal.shape[-1] - n_fft) // hop + 1) * hop
        frames = signal[..., starts[:, None] + torch.arange(n_fft)]
        return frames * _full_window(window, win_length, n_fft, signal.dtype)

    is_complex = isinstance(input, Parts)
    frames = input.map(frames_of) if is_complex else frames_of(input)
    kind = _KINDS["fft" if is_complex or onesided is False else "rfft"]
    spectrum = _along(kind, export, frames, n_fft, norm="ortho" if normalized else None)
    spectrum = spectrum.map(lambda part: part.transpose(-2, -1))
    if return_complex is False:
        return torch.stack([spectrum.real, spectrum.imag], spectrum.real.ndim)
    return spectrum


@lowers("istft", description="istft")
def _istft(
    export: ExportInfo,
    input: Parts,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if isinstance(window, Parts):
        return NotImplemented
    n_fft = int(n_fft)
    hop = n_fft // 4 if hop_length is None else int(hop_length)
    weights = _full_window(window, win_length, n_fft, input.real.dtype)
    spectrum = input.map(lambda part: part.transpose(-2, -1))
    kind = _KINDS["ifft" if return_complex else "irfft"]
    frames = _along(kind, export, spectrum, n_fft, norm="ortho" if normalized else None)
    count = input.real.shape[-1]
    start, total = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    end = total - start if length is None else total

    def signal_of(values: Tensor) -> Tensor:
        envelope = _overlap_add((weights * weights).expand(count, n_fft), n_fft, hop)
        signal = _overlap_add(values * weights, n_fft, hop)[..., start:end] / envelope[start:end]
        return signal if length is None else _resized(signal, length)

    return frames.map(signal_of) if return_complex else signal_of(frames)


def _full_window(window: Tensor | None, win_length: Any, n_fft: int, dtype: torch.dtype) -> Tensor:
    """Return the window at the length of a frame. A shorter one lies in the middle."""
    length = n_fft if win_length is None else int(win_length)
    window = torch.ones(length, dtype=dtype) if window is None else window
    left = (n_fft - length) // 2
    return window if length == n_fft else functional.pad(window, (left, n_fft - length - left))


def _overlap_add(frames: Tensor, width: int, hop: int) -> Tensor:
    """Add frames of [..., count, width] into one signal, each a `hop` after the one before.

    Each frame is cut into pieces of one hop. Row r gets piece r of every frame, and must then move
    r hops to the right. Reading padded rows with a length that is one hop shorter does just that.
    """
    *batch, count, _ = frames.shape
    rows = -(-width // hop)
    pieces = functional.pad(frames, (0, rows * hop - width, 0, rows))
    pieces = pieces.reshape(*batch, count + rows, rows, hop).transpose(-3, -2)
    length = (count + rows - 1) * hop
    moved = pieces.reshape(*batch, rows * (length + hop))[..., : rows * length]
    return moved.reshape(*batch, rows, length).sum(-2)

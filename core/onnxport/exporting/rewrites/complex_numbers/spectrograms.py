"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxport.exporting.rewrites.complex_numbers.fourier import KINDS, along
from onnxport.exporting.rewrites.complex_numbers.parts import Parts, lowers
from onnxport.exporting.rewrites.complex_numbers.transform import resized
from onnxport.exporting.rewrites.table import Target


@lowers("stft", description="stft", takes_real=True)
def _stft(
    target: Target,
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
    kind = KINDS["fft" if is_complex or onesided is False else "rfft"]
    spectrum = along(kind, target, frames, n_fft, norm="ortho" if normalized else None)
    spectrum = spectrum.map(lambda part: part.transpose(-2, -1))
    if return_complex is False:
        return torch.stack([spectrum.real, spectrum.imag], spectrum.real.ndim)
    return spectrum


@lowers("istft", description="istft")
def _istft(
    target: Target,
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
    kind = KINDS["ifft" if return_complex else "irfft"]
    frames = along(kind, target, spectrum, n_fft, norm="ortho" if normalized else None)
    count = input.real.shape[-1]
    start, total = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    end = total - start if length is None else total

    def signal_of(values: Tensor) -> Tensor:
        envelope = _overlap_add((weights * weights).expand(count, n_fft), n_fft, hop)
        signal = _overlap_add(values * weights, n_fft, hop)[..., start:end] / envelope[start:end]
        return signal if length is None else resized(signal, length)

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

"""The functions of `torch.fft`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.rewrites.complex_numbers.parts import Parts, lowers
from onnxport.exporting.rewrites.complex_numbers.transform import resized, transform
from onnxport.exporting.rewrites.operands import as_float, as_tensor
from onnxport.exporting.rewrites.table import Target

_lowers = partial(lowers, description="Fourier transforms", takes_real=True)


@dataclass(frozen=True)
class Kind:
    """One of the six transforms of `torch.fft`."""

    inverse: bool = False
    halves_output: bool = False
    """The input is real, so half of the result mirrors the other and is left out."""
    takes_half: bool = False
    """The input is such a half, and the result is real."""


KINDS = {
    "fft": Kind(),
    "ifft": Kind(inverse=True),
    "rfft": Kind(halves_output=True),
    "ihfft": Kind(inverse=True, halves_output=True),
    "hfft": Kind(takes_half=True),
    "irfft": Kind(inverse=True, takes_half=True),
}


def along(
    kind: Kind, target: Target, input: Any, n: Any = None, dim: int = -1, norm: Any = None
) -> Any:
    """Transform one axis."""
    signal = _each(input, lambda part: _swapped(as_float(part), dim))
    if n is None:
        present = _first(signal).shape[-1]
        n = 2 * (present - 1) if kind.takes_half else present
    else:
        signal = _each(signal, partial(resized, length=n // 2 + 1 if kind.takes_half else n))
    dtype = _first(signal).dtype
    if kind.takes_half:
        # Each bin stands for its mirror image too, except those that are their own.
        bins = torch.arange(n // 2 + 1)
        counts = ((bins > 0) & (2 * bins < n)).to(dtype) + 1
        signal = _each(signal, lambda part: part * counts)
    bins = n // 2 + 1 if kind.halves_output else n
    spectrum = transform(target, signal, n, bins, kind.inverse)
    result = spectrum.real if kind.takes_half else spectrum
    if norm == "ortho":
        result = _each(result, lambda part: part / as_tensor(n, dtype).sqrt())
    elif (norm == "forward") != kind.inverse:
        result = _each(result, lambda part: part / as_tensor(n, dtype))
    return _each(result, lambda part: _swapped(part, dim))


def _along_several(
    kind: Kind, target: Target, input: Any, s: Any = None, dim: Any = None, norm: Any = None
) -> Any:
    sizes = [s] if isinstance(s, int) else s
    dims = [dim] if isinstance(dim, int) else dim
    if dims is None:
        dims = range(-(_first(input).ndim if sizes is None else len(sizes)), 0)
    lengths = [None] * len(dims) if sizes is None else list(sizes)
    lengths = [None if isinstance(n, int) and n == -1 else n for n in lengths]
    # Only the last of the axes is halved, so its turn comes while the values are real.
    steps = [(Kind(kind.inverse), n, axis) for n, axis in zip(lengths[:-1], dims, strict=False)]
    steps.insert(len(steps) if kind.takes_half else 0, (kind, lengths[-1], dims[-1]))
    for step, n, axis in steps:
        input = along(step, target, input, n, axis, norm)
    return input


def _along_two(
    kind: Kind, target: Target, input: Any, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Any:
    return _along_several(kind, target, input, s, dim, norm)


for _name, _kind in KINDS.items():
    _lowers(f"fft_{_name}")(partial(along, _kind))
    _lowers(f"fft_{_name}2")(partial(_along_two, _kind))
    _lowers(f"fft_{_name}n")(partial(_along_several, _kind))


@_lowers("fft_fftshift")
def _fftshift(target: Target, input: Any, dim: Any = None) -> Any:
    return _each(input, partial(_rolled, dim=dim, rounding=1))


@_lowers("fft_ifftshift")
def _ifftshift(target: Target, input: Any, dim: Any = None) -> Any:
    return _each(input, partial(_rolled, dim=dim, rounding=0))


def _rolled(values: Tensor, dim: int | Sequence[int] | None, rounding: int) -> Tensor:
    """Start each axis at its middle. `roll` would freeze the distance."""
    for axis in range(values.ndim) if dim is None else [dim] if isinstance(dim, int) else dim:
        size = values.shape[axis]
        order = (torch.arange(size) + (size + rounding) // 2) % as_tensor(size, torch.int64)
        values = values.index_select(axis % values.ndim, order)
    return values


@_lowers("fft_fftfreq")
def _fftfreq(target: Target, n: Any, d: Any = 1.0, *, dtype: Any = None, **placement: Any) -> Any:
    bins = torch.arange(n)
    return _frequencies(torch.where(2 * bins < n, bins, bins - n), n, d, dtype)


@_lowers("fft_rfftfreq")
def _rfftfreq(target: Target, n: Any, d: Any = 1.0, *, dtype: Any = None, **placement: Any) -> Any:
    return _frequencies(torch.arange(n // 2 + 1), n, d, dtype)


def _frequencies(bins: Tensor, n: Any, spacing: Any, dtype: torch.dtype | None) -> Tensor:
    """The step is rounded once, as in torch, so that a cutoff falls between the same bins."""
    dtype = dtype or torch.get_default_dtype()
    step = 1 / (as_tensor(n, torch.float64) * as_tensor(spacing, torch.float64))
    return bins.to(dtype) * step.to(dtype)


def _each(value: Any, function: Any) -> Any:
    return value.map(function) if isinstance(value, Parts) else function(value)


def _first(value: Any) -> Tensor:
    return value.real if isinstance(value, Parts) else value


def _swapped(values: Tensor, dim: int) -> Tensor:
    return values if dim % values.ndim == values.ndim - 1 else values.transpose(dim, -1)

"""Runs the model again with each argmax, sort and threshold decided on slightly moved values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from onnxport._torch.dispatch import result_count
from onnxport.building.model.location import call_site
from onnxport.building.prepared import PreparedModel
from onnxport.probing.reruns import (
    NoisyMode,
    operator_name,
    run_in,
    run_in_float64,
    run_with_last_bits_changed,
)
from onnxport.spec import Array, Feed

_ORDERINGS = {"argmax", "argmin", "argsort"}
_SELECTIONS = {"topk": 2, "sort": 1, "max": 1, "min": 1, "kthvalue": 2, "median": 1}
"""Operators that return values and their indices, with the position of the `dim` argument."""
_THRESHOLDS = {
    *("gt", "ge", "lt", "le", "round", "floor", "ceil", "trunc", "sign", "bucketize"),
    *("remainder", "fmod", "floor_divide", "frac"),
}
_QUANTIZING = {
    "fake_quantize_per_tensor_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "fake_quantize_per_channel_affine_cachemask",
    "_fused_moving_avg_obs_fq_helper",
}
_INTEGERS = (torch.int32, torch.int64, torch.uint8)
_TIE_WIDTHS = (1e-6, 1e-6, 5e-6, 5e-6, 3e-5, 3e-5)
"""Values this close, relative to their size, count as tied. Each gives two reruns."""
_NOISE_FACTOR = 10
"""In a noisy model, values tie within this many times their own typical rounding error."""
_WIDEST_TIE = 1e-3
_NOISY_SEEDS = (6, 7, 8)
_VALUES_MEASURED = 4096

Place = tuple[Hashable, int]
"""Where the model decides, and how often the run had been there before."""


def with_other_tie_breaks(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    for seed, width in enumerate(_TIE_WIDTHS):
        # A tie that a nudge leaves as it was is flipped by the opposite nudge.
        for sign in (1, -1):
            mode = _TieBreaking(seed, sign * width)
            results = run_in(mode, model, feed)
            if not mode.has_decided:
                return
            yield from results


def with_ties_as_wide_as_noise(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    """Rerun a model whose own rounding moves what it decides on further than the usual widths.

    A deep detector's box may be at 83.004 or at 82.998, and its mask is pasted accordingly.
    """
    widths = _measure_widths(model, feed)
    for seed in _NOISY_SEEDS if max(widths.values(), default=0) > _TIE_WIDTHS[-1] else ():
        for sign in (1, -1):
            yield from run_in(_NoiseWideTieBreaking(seed, sign, widths), model, feed)


def _measure_widths(model: PreparedModel, feed: Feed) -> dict[Place, float]:
    plain, widths = _OperandLog(), dict[Place, float]()
    run_in(plain, model, feed)
    for run in (run_with_last_bits_changed, run_in_float64) if plain.operands else ():
        with _OperandLog() as other:
            run(model, feed)
        for place in plain.operands.keys() & other.operands.keys():
            noise = _typical_noise(plain.operands[place], other.operands[place])
            widths[place] = max(widths.get(place, 0), min(_NOISE_FACTOR * noise, _WIDEST_TIE))
    return widths


def _typical_noise(values: torch.Tensor, others: torch.Tensor) -> float:
    if values.shape != others.shape:
        return 0.0
    changes = (values - others).abs() / _sizes(values)
    # A larger change is no noise, but a row that an earlier tie has put in another place.
    noise = changes[(changes > 0) & (changes < _WIDEST_TIE)]
    return float(noise.median()) if noise.numel() else 0.0


def _sizes(values: torch.Tensor) -> torch.Tensor:
    """Return what a width is relative to. A value near zero has about the error of the others."""
    size = values.abs().nan_to_num(0, 0, 0)
    return size + (size[size > 0].median() if size.any() else 1.0)


class _Deciding(NoisyMode):
    """Makes each decision on what `_moved` gives. All else is computed as before."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(seed)
        self._visits = Counter[Hashable]()

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, values = operator_name(func), args[0] if args else None
        if not isinstance(values, torch.Tensor) or not values.numel() or func.name().endswith("_"):
            return func(*args, **kwargs)
        if name in _SELECTIONS and result_count(func) == 2:
            indices = func(self._moved(values), *args[1:], **kwargs)[1]
            position = _SELECTIONS[name]
            dim = kwargs.get("dim", args[position] if len(args) > position else -1)
            full = indices if indices.ndim == values.ndim else indices.unsqueeze(dim)
            return values.gather(dim, full).reshape(indices.shape), indices
        if name == "mode" and values.ndim:
            # torch does not say which of the most frequent value's positions it returns.
            modes, dim = func(*args, **kwargs)[0], args[1] if len(args) > 1 else -1
            is_mode = values == (modes if modes.ndim == values.ndim else modes.unsqueeze(dim))
            return modes, self._moved(is_mode.long()).argmax(dim).reshape(modes.shape)
        if name in _ORDERINGS:
            return func(self._moved(values), *args[1:], **kwargs)
        if name == "nms":
            return func(self._moved(values), self._moved(args[1]), *args[2:], **kwargs)
        truncates = name == "_to_copy" and kwargs.get("dtype") in _INTEGERS
        # Weights are the same numbers in the file, and are rounded there as in torch.
        quantizes = name in _QUANTIZING and not isinstance(values, torch.nn.Parameter)
        if (name in _THRESHOLDS or truncates or quantizes) and values.is_floating_point():
            # Zeros and whole numbers are exact in every runtime.
            moved = torch.where(values == values.round(), values, self._moved(values))
            return func(moved, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _place(self) -> Place:
        site = call_site()
        self._visits[site] += 1
        return site, self._visits[site]


class _TieBreaking(_Deciding):
    def __init__(self, seed: int, width: float) -> None:
        super().__init__(seed)
        self.width, self._is_first = width, seed == 0
        self.has_decided = False
        """Whether the model ran any operator that has ties to break."""

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        self.has_decided = True
        if not values.is_floating_point():
            # The first two reruns order equal integers by their position, as runtimes do.
            by_position = torch.linspace(0, 1, values.numel(), dtype=torch.float64)
            steps = (
                by_position.view(values.shape) if self._is_first else self._noise(values.double())
            )
            return values + steps * math.copysign(0.25, self.width)
        width = self.width * torch.finfo(values.dtype).eps / torch.finfo(torch.float32).eps
        return values + self._noise(values) * _sizes(values) * min(max(width, -0.01), 0.01)


class _NoiseWideTieBreaking(_Deciding):
    def __init__(self, seed: int, sign: int, widths: Mapping[Place, float]) -> None:
        super().__init__(seed)
        self._sign, self._widths = sign, widths

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        # Each value goes the whole width, so one of two opposite runs crosses any near threshold.
        width = self._sign * self._widths.get(self._place(), 0)
        return values + self._noise(values).sign() * _sizes(values) * width


class _OperandLog(_Deciding):
    """Keeps a part of the floats on which each decision is made, and moves none."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[Place, torch.Tensor] = {}

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point():
            step = values.numel() // _VALUES_MEASURED + 1
            self.operands[self._place()] = values.flatten()[::step].to(torch.float64, copy=True)
        return values

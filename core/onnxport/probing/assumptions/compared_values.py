"""Notes what a model compares the values of its tensors with, so that probes can meet that."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from onnxport._torch.dispatch import tensors_in
from onnxport.exporting.rewrites.calls import COMPARISONS
from onnxport.probing.assumptions.dataflow import Dataflow
from onnxport.probing.assumptions.following import Site
from onnxport.probing.assumptions.recording import Recording, Threshold

_EQUALITIES = {"eq", "ne", "isin"}
_NON_FINITE_TESTS = {
    *("nan_to_num", "isnan", "isinf", "isposinf", "isneginf", "isfinite", "fmax", "fmin"),
    *("nanmean", "nansum", "nanmedian", "nanquantile"),
}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "threshold", "hardtanh"}
_SELECTIVE = {*COMPARISONS, *_EQUALITIES, *_NON_FINITE_TESTS, *_CLAMPS}
_FAR = 100
"""The probe with extreme values gets this far by itself."""
_MAX_SOUGHT = 64
"""A larger tensor of integers is a table of positions, and no list of special values."""


def is_selective(call: str) -> bool:
    """Return whether a call treats some values otherwise than the rest."""
    return call.strip("_") in _SELECTIVE


def note_comparison(
    recording: Recording, call: str, operands: list[Any], site: Site, flow: Dataflow
) -> None:
    name, tensors = call.strip("_"), tensors_in(operands)
    numbers = [number for number in operands if type(number) in (int, float)]
    finite = list(filter(math.isfinite, numbers))
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        if name in _EQUALITIES:
            recording.compared_integers.update(n for n in finite if type(n) is int)
            recording.compared_integers.update(_constants_among(tensors, flow))
        return
    if site.only_reports:
        return
    recording.selective_calls.add(site.key)
    is_with_itself = name in _EQUALITIES and len(tensors) == 2 and tensors[0] is tensors[1]
    has_infinity = name in COMPARISONS and finite != numbers
    recording.expects_non_finite |= name in _NON_FINITE_TESTS or is_with_itself or has_infinity
    if name in _EQUALITIES:
        recording.compared_floats.update(finite)
    elif name in _CLAMPS:
        recording.far_bounds.update(bound for bound in finite if abs(bound) > _FAR)
    elif name in COMPARISONS and finite and tensors[0].numel():
        found = recording.thresholds.setdefault(finite[0], Threshold(site.location))
        _note_sides(found, finite[0], tensors[0])


def _constants_among(tensors: list[Tensor], flow: Dataflow) -> list[int]:
    origins = zip(tensors, map(flow.origin, tensors), strict=True)
    constants = (t for t, origin in origins if not (origin.from_values or origin.from_sizes))
    return [int(n) for t in constants if t.numel() <= _MAX_SOUGHT for n in t.flatten().tolist()]


def _note_sides(threshold: Threshold, limit: float, values: Tensor) -> None:
    low, high = values.min().item(), values.max().item()
    threshold.calls += 1
    threshold.sides.update((low > limit, high > limit))
    if len(threshold.sides) > 1 or limit in (low, high):
        threshold.middle, threshold.ends = None, ()
    elif threshold.calls == 1 and math.isfinite(high - low):
        threshold.middle, threshold.ends = (
            values.float().mean().item() if low < high else None,
            (low, high),
        )

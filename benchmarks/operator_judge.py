"""Compares a written file with torch on many kinds of values. It shares no code with onnxport."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from operator_cases import OPERATORS, Case, Slot, largest_size
from torch import Tensor

RELATIVE = 1e-4
"""Allowed error, as a fraction of the largest finite element of the output."""
ABSOLUTE = 1e-6
"""Also allowed, as a fraction of the largest input or of 1, whichever is smaller."""
NOISE_FACTOR = 16
"""How many times torch's own rounding error is allowed."""
DOES_NOT_LOAD = "the file does not load"

Draw = Callable[[torch.Size], Tensor]

FLOATS: dict[str, Draw] = {
    "noise": torch.randn,
    "zeros": torch.zeros,
    "ones": torch.ones,
    "constant": lambda shape: torch.full(shape, -2.5),
    "tiny": lambda shape: torch.randn(shape) * 1e-6,
    "tinier": lambda shape: torch.rand(shape) * 1e-12,
    "fractions": torch.rand,
    "large": lambda shape: torch.randn(shape) * 100,
    "huge": lambda shape: torch.randn(shape) * 1e5,
    "negative": lambda shape: -torch.rand(shape) * 5,
    "far negative": lambda shape: -torch.rand(shape) * 100 - 110,
    "ties": lambda shape: torch.randint(-2, 3, shape).float(),
    "halves": lambda shape: torch.randint(-6, 7, shape) / 2,
    "tenths": lambda shape: torch.randint(-30, 31, shape) / 10,
}
INTEGERS: dict[str, Draw] = {
    "noise": lambda shape: torch.randint(1, 10, shape),
    "zeros": torch.zeros,
    "ones": torch.ones,
    "constant": lambda shape: torch.full(shape, -3),
    "negative": lambda shape: torch.randint(-9, 0, shape),
    "ties": lambda shape: torch.randint(-2, 3, shape),
    "large": lambda shape: torch.randint(-1000, 1000, shape),
    "huge": lambda shape: torch.randint(-(10**9), 10**9, shape),
}


def fault(case: Case, path: Path, at_every_size: bool = False) -> str | None:
    """Where the file first differs from torch, or None."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        return f"{DOES_NOT_LOAD}: {str(error)[-160:].strip()}"
    names = [value.name for value in session.get_inputs()]
    torch.manual_seed(1)
    for label, tensors in _trials(case, _claimed_sizes(case, session), at_every_size):
        if (expected := _run(case, tensors)) is None:
            continue
        try:
            actual = session.run(None, {n: t.numpy() for n, t in zip(names, tensors, strict=True)})
        except Exception as error:
            return f"{label}: the file fails: {str(error)[-120:].strip()}"
        if problem := _difference(case, tensors, expected, actual):
            return f"{label}: {problem}"
    return None


def why_not_judged(case: Case) -> str | None:
    if any(t.layout != torch.strided or t.dtype == torch.bfloat16 for t in case(*case.examples())):
        return "NumPy cannot hold its result"
    first, *others = (_run(case, case.examples()) or [] for _ in range(8))
    repeats = all(
        np.array_equal(a, b, equal_nan=True)
        for other in others
        for a, b in zip(first, other, strict=True)
    )
    if not repeats or OPERATORS[case.name].has_nondeterministic_output:
        return "its result is random or uninitialized"
    return None


def _claimed_sizes(case: Case, session: onnxruntime.InferenceSession) -> dict[int, range]:
    """For each axis, the sizes that the file's record claims. Without a record that is all."""
    claims = {size: range(1, largest_size(size) + 1) for size in case.axes}
    record = json.loads(session.get_modelmeta().custom_metadata_map.get("onnxport", "{}"))
    for axis in record.get("axes", ()):
        size = int(axis["name"].removeprefix("size"))
        claims[size] = range(axis["min"], (axis["max"] or largest_size(size)) + 1)
    return claims


def _trials(
    case: Case, claims: dict[int, range], at_every_size: bool
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each kind of values in all inputs, then in each input alone, and then other sizes."""
    examples = case.examples()
    yield "the sample", examples
    choices = [range(len(examples))]
    if len(examples) > 1:
        choices += [range(index, index + 1) for index in range(min(len(examples), 3))]
    for kind in FLOATS:
        for chosen in choices:
            tensors = [
                _draw(slot, kind if index in chosen else "noise", slot.example.shape)
                for index, slot in enumerate(case.slots)
            ]
            yield f"{kind} in inputs {list(chosen)}", tensors
    for size, claimed in claims.items():
        some = (1, 2, size + 1, size + 2, 2 * size + 3, largest_size(size))
        for other in claimed if at_every_size else [n for n in some if n in claimed]:
            shapes = [tensor.shape for tensor in case.examples({size: other})]
            tensors = [
                _draw(s, "noise", shape) for s, shape in zip(case.slots, shapes, strict=True)
            ]
            yield f"size {other} for {size}", tensors


def _draw(slot: Slot, kind: str, shape: torch.Size) -> Tensor:
    dtype = slot.example.dtype
    if dtype == torch.bool:
        return torch.rand(shape) < {"zeros": 0, "ones": 1}.get(kind, 0.5)
    if slot.is_index:
        assert slot.range is not None
        low, high = map(int, slot.range)
        # An index that is the same everywhere is repeated as often as it can be.
        low, high = {"zeros": (low, low), "ones": (high, high)}.get(kind, (low, high))
        return torch.randint(low, high + 1, shape, dtype=dtype)
    kinds = FLOATS if dtype.is_floating_point else INTEGERS
    tensor = kinds.get(kind, kinds["noise"])(shape).to(dtype)
    return tensor.clamp(*slot.range) if slot.range else tensor


def _run(case: Case, tensors: Sequence[Tensor]) -> list[np.ndarray] | None:
    """None if torch refuses these values. A complex tensor has a last axis of 2, as in the file."""
    try:
        outputs = case(*(tensor.clone() for tensor in tensors))
    except Exception:
        return None
    outputs = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in outputs]
    return [tensor.numpy(force=True) for tensor in outputs]


def _difference(
    case: Case, tensors: list[Tensor], expected: list[np.ndarray], actual: list[np.ndarray]
) -> str | None:
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, not {len(expected)}"
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if wanted.shape != got.shape:
            return f"shape {got.shape}, not {wanted.shape}"
        if wanted.dtype.kind != "f" and _orders_ties_freely(case, tensors):
            continue
        allowed = 0.0
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            allowed = RELATIVE * float(largest) + ABSOLUTE * min(_largest(tensors), 1)
        error = _distance(wanted, got)
        wrong = error > allowed
        if wrong.any():
            noise = _rounding_noise(case, tensors, index, wanted)
            wrong &= (error > allowed + NOISE_FACTOR * noise) & np.isfinite(noise)
        if wrong.any():
            return f"output {index} has {got[wrong][0]}, not {wanted[wrong][0]}"
    return None


def _largest(tensors: list[Tensor]) -> float:
    return max(float(tensor.double().nan_to_num(0, 0, 0).abs().max()) for tensor in tensors)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Infinite where only one is NaN. Integers that differ are at least 1 apart."""
    same = (first == second) | ((first != first) & (second != second))
    gap = np.abs(first.astype(np.float64) - second.astype(np.float64))
    gap = np.maximum(gap, 1) if first.dtype.kind != "f" else gap
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def _rounding_noise(case: Case, tensors: list[Tensor], index: int, wanted: np.ndarray) -> Any:
    """How uncertain torch's own result is, element by element, judged by its float64 runs."""

    def in_float64(nudge: float) -> np.ndarray | None:
        generator = torch.Generator().manual_seed(0)
        nudged = [
            tensor.double() * (1 + nudge * torch.randn(tensor.shape, generator=generator).double())
            if not slot.is_index and tensor.dtype != torch.bool
            else tensor
            for slot, tensor in zip(case.slots, tensors, strict=True)
        ]
        outputs = _run(case, nudged)
        return outputs[index] if outputs and outputs[index].shape == wanted.shape else None

    precise, coarse, fine = map(in_float64, (0.0, 2.0**-24, 2.0**-34))
    if precise is None:
        return 0.0
    if wanted.dtype.kind != "f":
        # An integer is uncertain if it overflowed, or if rounding decided it.
        has_floats = any(tensor.is_floating_point() for tensor in tensors)
        uncertain = precise != wanted if has_floats else np.abs(precise.astype(float)) >= 2.0**63
        return np.where(uncertain, np.inf, 0)
    noise = _distance(wanted, precise)
    # One element may be exact by luck, so each may be as far off as the worst, up to one rounding
    # error of the largest input.
    noise = np.maximum(noise, min(noise.max(), _largest(tensors) * 2.0**-24))
    if coarse is None or fine is None:
        return noise
    # A result that moves when the inputs move by one rounding error is as uncertain as that. A
    # jump, as of `floor` at a whole number, does not shrink with the nudge, and excuses nothing.
    moved = _distance(precise, coarse)
    return np.maximum(noise, moved[_distance(precise, fine) < moved / 2].max(initial=0))


def _orders_ties_freely(case: Case, tensors: list[Tensor]) -> bool:
    """torch does not say which index these return among equal values."""
    is_free = case.name in ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode")
    has_ties = tensors[0].unique().numel() < tensors[0].numel()
    return is_free and has_ties and not case.arguments(tensors)[1].get("stable")

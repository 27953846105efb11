"""Turns whatever `make_dummy_inputs` returned into a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxport.building.inputs.plan import Plan
from onnxport.building.inputs.syntax import parse_dtype
from onnxport.building.model.arrays import to_array
from onnxport.errors import InputError
from onnxport.spec import Array, Axis, Input, Inputs


def plan_for(returned: Any) -> Plan:
    described = returned if isinstance(returned, Inputs) else Inputs(_named(returned))
    specs: dict[str, Input] = {}
    examples: list[Array] = []
    value: object
    for name, value in described.inputs.items():
        if isinstance(value, torch.Tensor | np.ndarray):
            examples.append(to_array(value) if isinstance(value, torch.Tensor) else value)
            value = _described_by(name, examples[-1], batch=examples[0].shape[:1])
        assert isinstance(value, Input)
        if value.range and not -np.inf < value.range[0] <= value.range[1] < np.inf:
            raise InputError(f"The range of {name} must be two finite numbers, the lower first.")
        specs[name] = replace(value, dtype=parse_dtype(value.dtype))
    if not specs:
        raise InputError("The model has no inputs.", "Describe at least one.")
    example = tuple(examples) if len(examples) == len(specs) else None
    return Plan(replace(described, inputs=specs), tuple(specs), example)


def _named(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        return returned
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(items) == 1:
        return {"input": items[0]}
    return {f"input_{index}": item for index, item in enumerate(items)}


def _described_by(name: str, example: Array, batch: tuple[int, ...]) -> Input:
    """Infer an `Input` from an example. `batch` holds the first example's first size, if any."""
    shape: list[int | Axis] = list(example.shape)
    if batch and example.shape[:1] == batch:
        shape[0] = Axis("batch", batch[0])
    dtype = example.dtype.name
    if example.dtype.kind == "c" or not example.size:
        return Input(shape, dtype)
    values = example.astype(np.float64)
    if "mask" in name and values.ndim == 2 and _is_right_padded(values):
        return Input(shape, dtype, padding_mask=True)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    # Zeros, ones and `randn` are placeholders: they say nothing about the real range.
    is_noise = "float" in dtype and -6 < low < 0 < high < 6
    return Input(shape, dtype, range=None if low == high or is_noise else (low, high))


def _is_right_padded(values: Array) -> bool:
    steps = np.diff(values, prepend=1, axis=-1)
    return bool(np.isin(values, (0, 1)).all() and (steps <= 0).all() and values[:, 0].all())

"""Turns the tensors and `Input`s of a call into a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxport._support import context
from onnxport.building.inputs.plan import Plan
from onnxport.building.inputs.readings import as_written, readings_of
from onnxport.building.inputs.syntax import parse_dtype
from onnxport.building.model.arguments import Arguments
from onnxport.building.model.arrays import to_array
from onnxport.errors import InputError, brief
from onnxport.spec import Array, Axis, Input, Inputs, Model

BATCH = "batch"


def plan_for(returned: Any) -> Plan:
    """Return the plan for the result of `make_dummy_inputs`, without asking the model."""
    given = returned.inputs if isinstance(returned, Inputs) else returned
    return _described(*as_written(given, []), _settings_of(returned))


def plans_for(returned: Any, model: Model) -> list[Plan]:
    """Return a plan for each call that `returned` may stand for, the likeliest first."""
    is_by_name = isinstance(returned, Inputs)
    readings = readings_of(returned.inputs if is_by_name else returned, model, is_by_name)
    if any(weight.dtype == torch.bfloat16 for weight in model.module.parameters()):
        readings = [
            reading._replace(inputs={n: _widened(n, value) for n, value in reading.inputs.items()})
            for reading in readings
        ]
    # NumPy makes float64 unless it is told otherwise, and few models take that.
    readings += [
        reading._replace(inputs={name: _narrowed(value) for name, value in reading.inputs.items()})
        for reading in readings
        if any(map(_is_numpy_double, reading.inputs.values()))
    ]
    return [_described(*reading, _settings_of(returned)) for reading in readings]


def _widened(name: str, value: Any) -> Any:
    """Turn a bfloat16 input into float32, as the model's weights then are."""
    if not str(value.dtype).endswith("bfloat16"):
        return value
    context.notice(f"The input {name} is float32 in the file: runtimes lack most bfloat16 layers.")
    if isinstance(value, Input):
        return replace(value, dtype="float32")
    return value.float() if isinstance(value, torch.Tensor) else value.astype(np.float32)


def _is_numpy_double(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def _narrowed(value: Any) -> Any:
    return value.astype(np.float32) if _is_numpy_double(value) else value


def _settings_of(returned: Any) -> Inputs:
    return returned if isinstance(returned, Inputs) else Inputs({})


def _described(leaves: Mapping[str, Any], arguments: Arguments, settings: Inputs) -> Plan:
    """Make the plan for one way to call the model.

    The batch axis of a tensor is a first guess here, which `batch_axis` puts to the test.
    """
    specs: dict[str, Input] = {}
    tensors: dict[str, Array] = {}
    guessed = []
    for index, (name, value) in enumerate(leaves.items()):
        if not isinstance(value, Input):
            tensors[name] = _as_array(name, value)
            value = _described_by(name, tensors[name])
            guessed.append(index)
        elif settings.find_batch and not any(isinstance(dim, Axis) for dim in value.shape):
            guessed.append(index)
        if not all(isinstance(dim, int | np.integer | Axis) for dim in value.shape):
            raise InputError(
                f"The shape of {name} must hold whole numbers and onnxport.Axis objects.",
                "Write a dynamic axis as Axis('time', 100).",
            )
        if value.range and not -np.inf < value.range[0] <= value.range[1] < np.inf:
            raise InputError(f"The range of {name} must be two finite numbers, the lower first.")
        specs[name] = replace(value, dtype=parse_dtype(value.dtype))
    if not specs:
        raise InputError(
            "The model has no inputs: the example holds no tensor.",
            "Give a tensor, an array or an onnxport.Input, alone or in tuples, lists and dicts.",
        )
    plan = Plan(replace(settings, inputs=specs), tuple(specs), tensors, {}, arguments, (*guessed,))
    return _with_leading_batch(plan)


def _with_leading_batch(plan: Plan) -> Plan:
    """Take the first axis for the batch, in each input that has the first one's size there."""
    shapes = [shape for index in plan.guessed if (shape := plan.specs[index].shape)]
    if not shapes:
        return plan
    size = shapes[0][0]
    assert not isinstance(size, Axis)
    return plan.map_dims(
        lambda index, position, dim: (
            Axis(BATCH, size) if index in plan.guessed and position == 0 and dim == size else dim
        )
    )


def _as_array(name: str, example: torch.Tensor | Array) -> Array:
    try:
        array = to_array(example) if isinstance(example, torch.Tensor) else example
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The example of {name} is no plain tensor: {brief(error, 160)}",
            "Give a dense tensor with values, or an onnxport.Input.",
        ) from error
    if array.dtype.kind in "OSUMm":
        raise InputError(f"The example of {name} holds text or objects, not numbers.")
    return array


def _described_by(name: str, example: Array) -> Input:
    shape, dtype = list(example.shape), example.dtype.name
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

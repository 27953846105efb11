"""Turns what `make_dummy_inputs` returned into a plan for each call that it may stand for.

A dict may hold the arguments by name, or be the only argument. So may a list. A dict at the end of
a tuple may hold keyword arguments, as it does for `torch.onnx.export`. And `state.0` may be a
tensor's whole name, or its place in a list. The signature of `forward` rules some of these readings
out and orders the rest. Then the first that the model accepts is taken.
"""

from __future__ import annotations

import dataclasses
import itertools
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace, UnionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from onnxport._support import context
from onnxport.building.inputs.plan import BATCH, Plan
from onnxport.building.inputs.syntax import parse_dtype
from onnxport.building.model.arguments import (
    Arguments,
    Unpacker,
    annotations_of,
    can_bind,
    is_input,
    parameter_names,
)
from onnxport.building.model.inference import unwrapped
from onnxport.building.model.program import to_array
from onnxport.errors import InputError, brief
from onnxport.spec import Array, Axis, Input, Inputs, Model


class _Reading(NamedTuple):
    """One way to read an example as a call of `forward`."""

    inputs: dict[str, Any]
    """The tensors, arrays and `Input`s, by their names in the file."""
    arguments: Arguments


def _readings_of(example: Any, model: Model, is_by_name: bool) -> list[_Reading]:
    """Return the calls that an example may stand for, the likeliest first.

    `is_by_name` says that the example is no argument itself.
    """
    module = unwrapped(model.module)
    readings = list(_readings(example, module, is_by_name))
    if len(readings) == 1:
        return readings
    fitting = [found for found in readings if can_bind(module, found.arguments, model.constants)]
    return fitting or readings[:1]


def _as_written(example: Any, parameters: Sequence[str]) -> _Reading:
    """Read a tuple or list as the arguments in order, and a dict as the arguments by name."""
    if _has_names(example):
        return _reading((), example, parameters)
    items = list(example) if isinstance(example, list | tuple) else [example]
    if all(map(is_input, items)):
        return _reading((), dict(zip(_numbered(len(items)), items, strict=True)), parameters)
    return _reading(items, {}, parameters)


def _readings(example: Any, module: nn.Module, is_by_name: bool) -> Iterator[_Reading]:
    parameters = parameter_names(module, by_position=True)
    keywords = set(parameter_names(module, by_position=False))
    likely: list[_Reading] = []
    unlikely: list[_Reading] = []
    if _has_names(example):
        is_likely = _dots_lead_into(example, {*parameters, *keywords})
        (likely if is_likely else unlikely).extend(_with_dots_resolved(example, module))
    for args, kwargs in _with_keywords(example):
        is_likely = kwargs.keys() <= keywords - set(parameters[: len(args)])
        (likely if is_likely else unlikely).append(_reading(args, kwargs, parameters))
    if not is_by_name and (_has_names(example) or isinstance(example, list | tuple)):
        annotation = annotations_of(module.forward).get(parameters[0]) if parameters else None
        is_likely = _is_annotated_as(example, annotation, {*parameters, *keywords})
        (likely if is_likely else unlikely).append(_reading([example], {}, parameters))
    yield from (*likely, _as_written(example, parameters), *unlikely)


def _has_names(example: Any) -> bool:
    return isinstance(example, Mapping) and all(isinstance(key, str) for key in example)


def _with_keywords(example: Any) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
    """Yield each usual way to split the example into positional and keyword arguments."""
    if isinstance(example, Mapping):
        example = [example["args"], example["kwargs"]] if {*example} == {"args", "kwargs"} else None
    if type(example) in (list, tuple) and example and _has_names(example[-1]):
        *args, kwargs = example
        if len(args) == 1 and type(args[0]) is tuple:
            yield args[0], kwargs
        yield args, kwargs
        if len(args) == 1 and type(args[0]) is list:
            yield args[0], kwargs


def _is_annotated_as(example: Any, annotation: Any, parameters: set[str]) -> bool:
    """Return whether the first parameter is annotated as the example's kind of container."""
    if type(example) is tuple or (isinstance(example, Mapping) and parameters & example.keys()):
        return False
    kind = typing.get_origin(annotation) or annotation
    return isinstance(kind, type) and kind is not object and kind in type(example).__mro__


def _with_dots_resolved(example: Mapping[str, Any], module: nn.Module) -> Iterator[_Reading]:
    if not any("." in name for name in example):
        return
    # The inputs are taken out first, so that they keep their names and their order.
    unpacker = Unpacker()
    slots = {name: unpacker.unpack(value, name) for name, value in example.items()}
    for nested in _nestings(slots, annotations_of(module.forward)):
        named = {name: Unpacker().unpack(value, name) for name, value in nested.items()}
        yield _Reading(unpacker.inputs, Arguments((), named, unpacker.constant_names))


def _reading(args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str]) -> _Reading:
    names = [*parameters, *_numbered(len(args))[len(parameters) :]]
    unpacker = Unpacker()
    positional = [unpacker.unpack(value, name) for value, name in zip(args, names, strict=False)]
    named = {name: unpacker.unpack(value, name) for name, value in kwargs.items()}
    return _Reading(unpacker.inputs, Arguments(positional, named, unpacker.constant_names))


def _numbered(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input_{index}" for index in range(count)]


class _Branch(dict[str, Any]):
    """The items behind one part of a name."""

    @property
    def is_numbered(self) -> bool:
        return self.keys() == set(map(str, range(len(self))))


def _dots_lead_into(names: Collection[str], parameters: Collection[str]) -> bool:
    """Return whether each dotted name starts with a parameter, and so likely names its inside.

    Exporters give names like `input.1` to plain tensors, but a list would start at 0.
    """
    parts = [name.split(".") for name in names if "." in name]
    starts = {(first, second) for first, second, *_ in parts}
    return all(
        first in parameters and (not second.isdecimal() or (first, "0") in starts)
        for first, second in starts
    )


def _nestings(
    values: Mapping[str, Any], annotations: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the arguments by name, in each kind of container that the model may want."""
    if (tree := _tree(values)) is None:
        return
    seen = []
    for keyed, numbered in itertools.product((dict, SimpleNamespace), (list, tuple, dict)):
        nested = {
            name: _container(item, annotations.get(name), numbered, keyed)
            for name, item in tree.items()
        }
        if nested not in seen:
            seen.append(nested)
            yield nested


def _tree(values: Mapping[str, Any]) -> _Branch | None:
    """Nest the values by the parts of their names.

    None if one name is the start of another, so that it cannot stand for a container.
    """
    tree = _Branch()
    for name, value in values.items():
        *parents, last = name.split(".")
        branch = tree
        for part in parents:
            branch = branch.setdefault(part, _Branch())
            if not isinstance(branch, _Branch):
                return None
        if last in branch:
            return None
        branch[last] = value
    return tree


def _container(item: Any, annotation: Any, numbered: type, keyed: type) -> Any:
    """Turn a branch into the container that the model takes.

    The annotation says which container it is, or else `numbered` or `keyed` is taken.
    """
    if not isinstance(item, _Branch):
        return item
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        annotation = next(kind for kind in typing.get_args(annotation) if kind is not type(None))
    has_fields = dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")
    fields = annotations_of(annotation) if has_fields else {}
    of_items = next((kind for kind in typing.get_args(annotation)[::-1] if kind is not ...), None)
    items = {
        key: _container(inner, fields.get(key, of_items), numbered, keyed)
        for key, inner in item.items()
    }
    in_order = [items[str(index)] for index in range(len(items))] if item.is_numbered else None
    if has_fields:
        with suppress(Exception):  # The model then rejects the plain container, and says why.
            return annotation(*in_order) if in_order else annotation(**items)
    kind = typing.get_origin(annotation) or annotation
    if kind is dict and typing.get_args(annotation)[:1] == (int,):
        return {int(key) if key.isdecimal() else key: inner for key, inner in items.items()}
    if in_order is None:
        return items if kind is dict else keyed(**items)
    kind = kind if kind in (list, tuple, dict) else numbered
    return items if kind is dict else kind(in_order)


def plan_for(returned: Any) -> Plan:
    """Return the plan for the result of `make_dummy_inputs`, without asking the model."""
    given = returned.inputs if isinstance(returned, Inputs) else returned
    return _described(*_as_written(given, []), _settings_of(returned))


def plans_for(returned: Any, model: Model) -> list[Plan]:
    """Return a plan for each call that `returned` may stand for, the likeliest first."""
    is_by_name = isinstance(returned, Inputs)
    readings = _readings_of(returned.inputs if is_by_name else returned, model, is_by_name)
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
    _require_terms_stand_alone(plan)
    return _with_leading_batch(plan)


def _require_terms_stand_alone(plan: Plan) -> None:
    """Refuse a sum of an axis whose size no input shows."""
    alone = [dim for spec in plan.specs for dim in spec.shape]
    for axis in plan.sums.values():
        if hidden := [term.name for term in axis.terms if term not in alone]:
            raise InputError(
                f"The axis {hidden[0]} is only in the sum {axis.name}.",
                "Give the same Axis to an input, or else make the sum an Axis of its own.",
            )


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

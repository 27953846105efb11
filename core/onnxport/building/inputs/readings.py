"""The calls of `forward` that an example may stand for.

A dict may hold the arguments by name, or be the only argument. So may a list. A dict at the end of
a tuple may hold keyword arguments, as it does for `torch.onnx.export`. And `state.0` may be a
tensor's whole name, or its place in a list. The signature rules some of these out and orders the
rest. Then the first that the model accepts is taken.
"""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from onnxport.building.inputs import dotted_names
from onnxport.building.model.arguments import Arguments, Unpacker, is_input
from onnxport.building.model.binding import annotations_of, can_bind, parameter_names
from onnxport.building.model.inference import unwrapped
from onnxport.spec import Model


class Reading(NamedTuple):
    """One way to read an example as a call of `forward`."""

    inputs: dict[str, Any]
    """The tensors, arrays and `Input`s, by their names in the file."""
    arguments: Arguments


def readings_of(example: Any, model: Model, is_by_name: bool) -> list[Reading]:
    """Return the calls that an example may stand for, the likeliest first.

    `is_by_name` says that the example is no argument itself.
    """
    module = unwrapped(model.module)
    readings = list(_readings(example, module, is_by_name))
    if len(readings) == 1:
        return readings
    fitting = [found for found in readings if can_bind(module, found.arguments, model.constants)]
    return fitting or readings[:1]


def as_written(example: Any, parameters: Sequence[str]) -> Reading:
    """Read a tuple or list as the arguments in order, and a dict as the arguments by name."""
    if _has_names(example):
        return _call((), example, parameters)
    items = list(example) if isinstance(example, list | tuple) else [example]
    if all(map(is_input, items)):
        return _call((), dict(zip(_numbered(len(items)), items, strict=True)), parameters)
    return _call(items, {}, parameters)


def _readings(example: Any, module: nn.Module, is_by_name: bool) -> Iterator[Reading]:
    parameters = parameter_names(module, by_position=True)
    keywords = set(parameter_names(module, by_position=False))
    likely: list[Reading] = []
    unlikely: list[Reading] = []
    if _has_names(example):
        is_likely = dotted_names.lead_into(example, {*parameters, *keywords})
        (likely if is_likely else unlikely).extend(_with_dots_resolved(example, module))
    for args, kwargs in _with_keywords(example):
        is_likely = kwargs.keys() <= keywords - set(parameters[: len(args)])
        (likely if is_likely else unlikely).append(_call(args, kwargs, parameters))
    if not is_by_name and (_has_names(example) or isinstance(example, list | tuple)):
        annotation = annotations_of(module.forward).get(parameters[0]) if parameters else None
        is_likely = _is_annotated_as(example, annotation, {*parameters, *keywords})
        (likely if is_likely else unlikely).append(_call([example], {}, parameters))
    yield from (*likely, as_written(example, parameters), *unlikely)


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


def _with_dots_resolved(example: Mapping[str, Any], module: nn.Module) -> Iterator[Reading]:
    if not any("." in name for name in example):
        return
    # The inputs are taken out first, so that they keep their names and their order.
    unpacker = Unpacker()
    slots = {name: unpacker.unpack(value, name) for name, value in example.items()}
    for nested in dotted_names.nestings(slots, annotations_of(module.forward)):
        named = {name: Unpacker().unpack(value, name) for name, value in nested.items()}
        yield Reading(unpacker.inputs, Arguments((), named, unpacker.constant_names))


def _call(args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str]) -> Reading:
    names = [*parameters, *_numbered(len(args))[len(parameters) :]]
    unpacker = Unpacker()
    positional = [unpacker.unpack(value, name) for value, name in zip(args, names, strict=False)]
    named = {name: unpacker.unpack(value, name) for name, value in kwargs.items()}
    return Reading(unpacker.inputs, Arguments(positional, named, unpacker.constant_names))


def _numbered(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input_{index}" for index in range(count)]

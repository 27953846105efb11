"""Takes the tensors out of a call of `forward`, and builds the same call around other tensors."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import typing
from collections import deque
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from inspect import Parameter
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxport._torch import capture, tracer
from onnxport.spec import Input

Items = list[tuple[Any, Any]]
_NOT_DATA = (nn.Module, type, ModuleType, FunctionType, MethodType, Enum)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def items_of(value: Any) -> Items | None:
    """Return the keys and values of a dict, dataclass, tuple or list, or else None."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return [(field.name, getattr(value, field.name, None)) for field in fields]
    if is_named_tuple(value):
        return list(zip(value._fields, value))  # noqa: B905 (dynamo cannot trace `strict`)
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return None


def attributes_of(value: Any) -> Items:
    """Return what any other object holds, such as a cache.

    Layers, classes and functions hold nothing.
    """
    if isinstance(value, _NOT_DATA):
        return []
    if isinstance(value, deque):
        return list(enumerate(value))
    slots = [
        name
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    own = getattr(value, "__dict__", {})
    return [*((name, getattr(value, name)) for name in slots), *own.items()]


def label_of(key: Any, position: int) -> str:
    """Format a key as part of a name.

    One that would read differently on each run gives its position.
    """
    if isinstance(key, Tensor):
        return str(position)
    text = f"{key}"
    return str(position) if " at 0x" in text or "tensor(" in text else text


@dataclass(frozen=True)
class Slot:
    """The place of one input of the file."""

    index: int


@dataclass(frozen=True)
class Nest:
    """A container. It is made anew for each call, since the model may change it."""

    original: Any
    keys: Sequence[Any]
    items: Sequence[Any]
    """Each is a `Slot`, a `Nest` or a constant."""


@dataclass(frozen=True)
class Arguments:
    """The arguments of a call of `forward`, with the tensors taken out.

    Each argument is a `Slot`, a `Nest` or a constant.
    """

    positional: Sequence[Any] = ()
    named: Mapping[str, Any] = field(default_factory=dict)
    constant_names: Sequence[str] = ()

    @property
    def is_flat(self) -> bool:
        """Whether the arguments are just the inputs of the file."""
        return not self.positional and all(isinstance(item, Slot) for item in self.named.values())

    @property
    def is_one_list(self) -> bool:
        match self.positional:
            case [Nest(original=list())]:
                return not self.named
        return False

    def filled(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        args = [_filled(item, tensors) for item in self.positional]
        return args, {name: _filled(item, tensors) for name, item in self.named.items()}


def is_input(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | Input)


class Unpacker:
    """Takes the inputs out of arguments, and names each after its place, such as `state.0`."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.constant_names: list[str] = []

    def unpack(self, value: Any, name: str, parents: tuple[int, ...] = ()) -> Any:
        """Return a `Slot` for an input, a `Nest` for a container, and any other value as it is."""
        if isinstance(value, Slot):
            return value
        if is_input(value):
            while name in self.inputs:
                name += "_in"
            self.inputs[name] = value
            return Slot(len(self.inputs) - 1)
        if id(value) in parents:
            return value
        has_inputs = _holds_inputs(value, set())
        items = items_of(value)
        if items is None and has_inputs:
            items = attributes_of(value)
        elif items is not None and is_dataclass(value) and not isinstance(value, Mapping):
            # A tensor that `__post_init__` has added would otherwise be frozen into the file.
            fields = dict(items)
            items += [
                (key, item)
                for key, item in attributes_of(value)
                if key not in fields and _holds_inputs(item, set())
            ]
        known_constants = len(self.constant_names)
        if items is not None:
            inner = [
                self.unpack(item, f"{name}.{label_of(key, position)}", (*parents, id(value)))
                for position, (key, item) in enumerate(items)
            ]
            # Rebuilding a config gains nothing, and its class may not allow it.
            if has_inputs or type(value) in (list, tuple, dict):
                value = Nest(value, [key for key, _ in items], inner)
        if not has_inputs and value is not None:
            self.constant_names[known_constants:] = [name]
        return value


def _holds_inputs(value: Any, seen: set[int]) -> bool:
    if is_input(value) or isinstance(value, Slot):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    return any(_holds_inputs(item, seen) for _, item in items_of(value) or attributes_of(value))


def _filled(item: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(item, Slot):
        return tensors[item.index]
    if isinstance(item, Nest):
        return rebuilt(item.original, item.keys, [_filled(inner, tensors) for inner in item.items])
    return item


def rebuilt(original: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    """Return a container like `original` with other values.

    An object is copied, so that its `__init__` runs only once.
    """
    kind = type(original)
    if is_named_tuple(original):
        return kind._make(values)
    if isinstance(original, deque):
        return deque(values, original.maxlen)
    if isinstance(original, list | tuple):
        return kind(values)
    pairs = list(zip(keys, values))  # noqa: B905 (dynamo cannot trace `strict`)
    if isinstance(original, MutableMapping) and kind is not dict:
        return _rebuilt_mapping(original, pairs)
    if isinstance(original, Mapping):
        return dict(pairs)
    copied = copy.copy(original)
    for key, value in pairs:
        object.__setattr__(copied, key, value)  # which a frozen dataclass allows too
    return copied


def _rebuilt_mapping(original: MutableMapping[Any, Any], pairs: Items) -> Any:
    rebuilt = copy.copy(original)
    attributes = getattr(rebuilt, "__dict__", {})
    # A copy shares the dict that holds the items, and writing there would change the example.
    for name, held in list(attributes.items()):
        if isinstance(held, dict):
            attributes[name] = copy.copy(held)
    for key, value in pairs:
        rebuilt[key] = value
        # EasyDict and its like keep each item as an attribute too, which the model may read.
        if key in attributes and vars(original).get(key) is original[key]:
            attributes[key] = value
    return rebuilt


def bind(model: nn.Module, arguments: Arguments, constants: Mapping[str, Any]) -> Arguments:
    """Match the arguments to `forward`: by name where it has that name, and the rest in order."""
    names = list(arguments.named)
    keywords = names if arguments.positional else _keywords(model, names, constants)
    positional, named = list(arguments.positional), dict(constants)
    for keyword, argument in zip(keywords, arguments.named.values(), strict=True):
        if keyword is None:
            positional.append(argument)
        else:
            named[keyword] = argument
    return Arguments(positional, named)


def _keywords(
    model: nn.Module, names: Sequence[str], constants: Mapping[str, Any]
) -> Sequence[str | None]:
    if (keywords := capture.keyword_names(model)) is not None:
        # An exported program must be called exactly as it was when it was captured.
        return [name if name in keywords else None for name in names]
    found = _signature(model).parameters.values()
    kinds = {parameter.kind for parameter in found}
    parameters = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    # With the first input named, a name that `forward` lacks is meant for **kwargs.
    has_extras = Parameter.VAR_KEYWORD in kinds and bool(parameters) and parameters[0] in names
    if has_extras or kinds == {Parameter.VAR_KEYWORD}:
        return names
    if not set(names) & set(parameters):
        return [None] * len(names)
    free = iter([name for name in parameters if name not in names and name not in constants])
    return [name if name in parameters else next(free, name) for name in names]


def can_bind(model: nn.Module, arguments: Arguments, constants: Mapping[str, Any]) -> bool:
    bound = bind(model, arguments, constants)
    try:
        _signature(model).bind(*bound.positional, **bound.named)
    except TypeError:
        return False
    return True


def parameter_names(model: nn.Module, by_position: bool) -> list[str]:
    """Return the parameters that can be given by position, or else those that can by name."""
    only = Parameter.POSITIONAL_ONLY if by_position else Parameter.KEYWORD_ONLY
    found = _signature(model).parameters.values()
    return [p.name for p in found if p.kind in (only, p.POSITIONAL_OR_KEYWORD)]


def annotations_of(function: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except Exception:  # They may name what only a type checker imports.
        return {}


def _signature(model: nn.Module) -> inspect.Signature:
    if not tracer.is_scripted(model):
        return inspect.signature(model.forward)
    names = tracer.scripted_parameter_names(model)
    return inspect.Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    )

"""A call of `forward` with its tensors taken out, which can be filled with others."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np
import torch

from onnxport.building.model.nesting import Items, attributes_of, is_named_tuple, items_of, label_of
from onnxport.spec import Input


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
        return _rebuilt(item.original, item.keys, [_filled(inner, tensors) for inner in item.items])
    return item


def _rebuilt(original: Any, keys: Sequence[Any], values: list[Any]) -> Any:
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
    rebuilt = copy.copy(original)
    for key, value in pairs:
        object.__setattr__(rebuilt, key, value)  # which a frozen dataclass allows too
    return rebuilt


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

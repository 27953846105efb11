"""What the containers hold in which models take and return their tensors."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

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

"""Builds nested arguments from names such as `state.0` and `features.input_ids`."""

from __future__ import annotations

import dataclasses
import itertools
import typing
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace, UnionType
from typing import Any

from onnxport.building.model.binding import annotations_of


class _Branch(dict[str, Any]):
    """The items behind one part of a name."""

    @property
    def is_numbered(self) -> bool:
        return self.keys() == set(map(str, range(len(self))))


def lead_into(names: Collection[str], parameters: Collection[str]) -> bool:
    """Return whether each dotted name starts with a parameter, and so likely names its inside.

    Exporters give names like `input.1` to plain tensors, but a list would start at 0.
    """
    parts = [name.split(".") for name in names if "." in name]
    starts = {(first, second) for first, second, *_ in parts}
    return all(
        first in parameters and (not second.isdecimal() or (first, "0") in starts)
        for first, second in starts
    )


def nestings(values: Mapping[str, Any], annotations: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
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

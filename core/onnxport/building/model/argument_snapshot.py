"""Protects the arguments of `forward` from what a call stores in them."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from onnxport.building.model.arguments import attributes_of
from onnxport.building.model.containers import contents_of, put_back

_ARGUMENT_DEPTH = 6
"""Enough for a cache of caches. Further down, an object may lead to half of the program."""


class ArgumentSnapshot:
    """Undoes what a call of `forward` stores in its arguments.

    An empty cache holds no tensor, so it is a constant, and every call gets the same object. If it
    kept what the first call stored, the model and the file would both reuse that for any input, and
    agree. The object is restored and not copied, because the model may recognize it by its
    identity.
    """

    def __init__(self, arguments: list[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        """Each dict, list, set or deque, with a shallow copy of it."""
        self._objects: list[tuple[Any, dict[str, Any]]] = []
        """Each object with its attributes."""
        self._seen: set[int] = set()
        # A strict capture would trace this code too. It leaves the arguments alone in any case.
        level = [] if torch.compiler.is_dynamo_compiling() else arguments
        for _ in range(_ARGUMENT_DEPTH):
            level = [inner for value in level for inner in self._remember(value)]

    def _remember(self, value: Any) -> list[Any]:
        """Save the state of one value, and return the values that it holds."""
        if isinstance(value, torch.Tensor | str | int | float | None) or id(value) in self._seen:
            return []
        self._seen.add(id(value))
        held = list(value) if isinstance(value, tuple | list | set | deque) else []
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, contents_of(value)))
            held += value.values() if isinstance(value, dict) else []
        if not isinstance(value, deque):
            attributes = dict(attributes_of(value))
            self._objects.append((value, attributes))
            held += attributes.values()
        return held

    def restore(self) -> None:
        for container, contents in self._containers:
            put_back(container, contents)
        for owner, saved in self._objects:
            now = dict(attributes_of(owner))
            for name in now.keys() - saved.keys():
                object.__delattr__(owner, name)
            for name, value in saved.items():
                if name not in now or now[name] is not value:
                    object.__setattr__(owner, name, value)

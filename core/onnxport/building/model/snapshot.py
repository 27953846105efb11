"""Protects a model and its arguments from what running or patching it changes."""

from __future__ import annotations

import copy
import itertools
import operator
from collections import deque
from typing import Any

import torch
from torch import nn

from onnxport.building.model.arguments import attributes_of

_ABSENT = object()
_ARGUMENT_DEPTH = 6
"""Enough for a cache of caches. Further down, an object may lead to half of the program."""


class Snapshot:
    """The state of a model, which can be restored in place.

    A copy would not do, since its hooks and closures would still use the original.
    """

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []
        """Each dict, list or set of the model, with a shallow copy of it."""
        self._data: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each tensor with its `.data`, which `.to()` and `.double()` replace."""
        self._values: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        """Each buffer with its `.data` and a copy of the values, which may change in place."""
        self._seen: set[int] = set()
        for module in model.modules():
            self._remember(vars(module), depth=3)
            # An embedding with this setting shrinks the rows of its table as it reads them.
            if getattr(module, "max_norm", None) is not None:
                self._values += [(p, p.data, p.detach().clone()) for p in module.parameters()]
        for tensor in (*model.parameters(), *model.buffers()):
            self._remember(tensor, depth=0)

    def _remember(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            self._seen.add(id(value))
            self._data.append((value, value.data))
            # Parameters are too large to copy, and inference seldom writes to them.
            if not isinstance(value, nn.Parameter) and value.layout == torch.strided:
                self._values.append((value, value.data, value.detach().clone()))
        elif depth and isinstance(value, dict | list | set | deque):
            self._seen.add(id(value))
            contents = _contents_of(value)
            self._containers.append((value, contents))
            for item in contents.values() if isinstance(contents, dict) else contents:
                self._remember(item, depth - 1)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._data]

    def changed(self) -> list[str]:
        """Return the attributes that no longer hold what they held."""
        written = {id(t) for t, data, values in self._values if not _equal(data, values)}
        written |= {id(held) for held, contents in self._containers if not _same(held, contents)}
        return [
            name
            for container, contents in self._containers
            if isinstance(contents, dict)
            for name, value in container.items()
            if isinstance(name, str) and name not in ("_buffers", "_parameters")
            if name not in contents or contents[name] is not value or id(value) in written
        ]

    def restore(self) -> None:
        for container, contents in self._containers:
            _put_back(container, contents)
        for tensor, data in self._data:
            tensor.data = data
        for _, data, values in self._values:
            if not _equal(data, values):
                data.copy_(values)


def _contents_of(container: Any) -> Any:
    """Return a shallow copy of a dict, list, set or deque, for `_put_back`."""
    return dict(container) if isinstance(container, dict) else list(container)


def _put_back(container: Any, contents: Any) -> None:
    if not _same(container, contents):
        container.clear()
        fill = container.extend if isinstance(container, list | deque) else container.update
        fill(contents)


def _equal(data: torch.Tensor, values: torch.Tensor) -> bool:
    if data.is_meta or torch.equal(data, values):
        return True
    return bool(((data == values) | (data.isnan() & values.isnan())).all())


def _same(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    # This runs for every dict of every module before each probe, so it avoids loops in Python.
    if isinstance(contents, dict):
        held = map(container.get, contents, itertools.repeat(_ABSENT))
        return not contents or all(map(operator.is_, held, contents.values()))
    return all(map(operator.is_, container, contents))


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
            self._containers.append((value, _contents_of(value)))
            held += value.values() if isinstance(value, dict) else []
        if not isinstance(value, deque):
            attributes = dict(attributes_of(value))
            self._objects.append((value, attributes))
            held += attributes.values()
        return held

    def restore(self) -> None:
        for container, contents in self._containers:
            _put_back(container, contents)
        for owner, saved in self._objects:
            now = dict(attributes_of(owner))
            for name in now.keys() - saved.keys():
                object.__delattr__(owner, name)
            for name, value in saved.items():
                if name not in now or now[name] is not value:
                    object.__setattr__(owner, name, value)


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Copy a model for plugins to patch, without copying the memory of its weights."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, torch.Tensor):
                memo.setdefault(id(value), value.detach())
    try:
        return copy.deepcopy(model, dict(memo))
    except (TypeError, RuntimeError):
        # Locks, open files and Python modules cannot be copied, so both models keep them.
        blanks = {id(module): None for module in model.modules()}
        for module in model.modules():
            for value in vars(module).values():
                try:
                    copy.deepcopy(value, memo | blanks)
                except (TypeError, RuntimeError):
                    memo[id(value)] = value
        return copy.deepcopy(model, memo)

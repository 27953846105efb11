"""Finds what running or patching a model changes in it, and undoes that."""

from __future__ import annotations

import copy
import dis
import logging
import operator
import pickle
import random
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from io import IOBase
from queue import Queue
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport._torch.dispatch import address
from onnxport._torch.tracer import is_scripted
from onnxport.building.model import places
from onnxport.building.model.arguments import attributes_of
from onnxport.building.model.containers import contents_of, is_unchanged, put_back
from onnxport.building.model.places import ABSENT, Place, set_variable, value_of
from onnxport.building.model.source_files import is_own_code, is_user_code

_DEPTH = 8
"""How many containers, objects and functions deep a model's state is looked for."""
_MOST_COPIED = 2**20
"""A larger array is data that the model reads."""
_SCALARS = {int, float, bool, str, bytes, type(None), torch.device, torch.dtype}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_WRAPPED_METHODS = (staticmethod, classmethod)
_HOLDERS = (nn.Module, SimpleNamespace, Namespace, Queue, UserDict, UserList)
"""The types of torch and of Python that hold what a model puts into them."""


@dataclass(frozen=True)
class Write:
    """A place in a model that no longer holds what it held."""

    name: str
    value: Any
    """What it holds now."""
    rebind: Callable[[Any], None] | None = None
    """Puts another value there. None for a tensor or a container that was changed in place."""


class Snapshot:
    """All that a model can write and read again later, which can be restored in place.

    That is its attributes and what they hold: containers, helper objects, closures and random
    generators. For the user's own code it is also the class attributes and globals that it names.
    A copy would not do, since its hooks and closures would still use the original.
    """

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        """Each dict, list or set of the model, with its name and a shallow copy of it."""
        self._variables: list[tuple[str, Any, str, Any]] = []
        """Each other attribute, with its name, its owner, what that calls it, and its value."""
        self._data: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        """Each tensor with its `.data`, which `.to()` and `.double()` replace."""
        self._values: list[tuple[str, Any, Any]] = []
        """Each buffer's `.data` and each array, with a copy of the values."""
        self._uncopied: dict[int, list[tuple[str, torch.Tensor]]] = {}
        """Each parameter's `.data` by its address, until something is about to write there."""
        self.written_parameters: set[str] = set()
        self._objects: list[tuple[str, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self.iterators: list[Write] = []
        """Those that the model holds. Nothing shows that one has moved on, or can put it back."""
        self._seen: dict[int, Any] = {id(module): module for module in model.modules()}
        for name, module in model.named_modules():
            self._remember_object(name, module, _DEPTH)
            # An embedding with this setting shrinks the rows of its table as it reads them.
            if getattr(module, "max_norm", None) is not None:
                self._values += [("", p.data, p.detach().clone()) for p in module.parameters()]
                for parameter in module.parameters():
                    self._uncopied.pop(address(parameter), None)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._remember(name, tensor, depth=0)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for _, tensor, _ in self._data]

    def keep_parameter(self, tensor: torch.Tensor) -> None:
        """Copy the parameters in this tensor's memory, so that they are restored from now on."""
        for name, data in self._uncopied.pop(address(tensor), ()):
            self._values.append((name, data, data.clone()))
            self.written_parameters.add(name)

    def changed(self) -> list[str]:
        """Return the names of the places that hold other values than they held."""
        return list(dict.fromkeys(write.name for write in self._writes(by_value=True)))

    def writes(self, also: Callable[[torch.Tensor], bool] = lambda tensor: False) -> list[Write]:
        """Return the places that were written. `also` tells of tensors that seem unchanged."""
        in_place = [Write(name, tensor) for name, tensor, _ in self._data if also(tensor)]
        return [*self._writes(by_value=False), *in_place, *self.iterators]

    def _writes(self, by_value: bool) -> list[Write]:
        found, is_alike = [], partial(_is_alike, by_value)
        for name, container, contents in self._containers:
            if is_unchanged(container, contents):
                continue
            if not isinstance(container, dict):
                found.append(Write(name, container))
                continue
            for key in {**contents, **container}:
                if not is_alike(value := container.get(key, ABSENT), contents.get(key, ABSENT)):
                    rebind = partial(operator.setitem, container, key)
                    found.append(Write(_joined(name, key), value, rebind))
        for name, owner, attribute, saved in self._variables:
            if not is_alike(value := value_of(owner, attribute), saved):
                found.append(Write(name, value, partial(setattr, owner, attribute)))
        found += [
            Write(n, data) for n, data, saved in self._values if n and not _equal(data, saved)
        ]
        replaced = [(n, t, data) for n, t, data in self._data if address(t) != address(data)]
        return found + [Write(n, t) for n, t, data in replaced if not is_alike(t.data, data)]

    def places(self, name: str) -> list[Place]:
        """Return each place that a write of this name may be to. The items of a list share one."""
        found, inside = list[Place](), set[int]()
        for prefix, owner in self._objects:
            own = vars(owner)
            inside |= {id(own), id(own.get("_buffers")), id(own.get("_parameters"))}
            # Scripted code reads its attributes from elsewhere.
            if (key := _key_in(name, prefix)) and "." not in key and not is_scripted(owner):
                found.append(places.attribute(owner, key))
        for prefix, container, _ in self._containers:
            is_own_dict = isinstance(container, dict) and id(container) not in inside
            if is_own_dict and (key := _key_in(name, prefix)):
                found.append(places.entry(container, key))
        variables = (variable for variable in self._variables if variable[0] == name)
        return found + [places.variable(owner, key) for _, owner, key, _ in variables]

    def random_state(self) -> bytes:
        """Return a value that changes when one of the model's own generators is used."""
        return pickle.dumps([_state_of(generator) for generator, _ in self._generators])

    def restore(self) -> None:
        for _, container, contents in self._containers:
            put_back(container, contents)
        for _, owner, attribute, saved in self._variables:
            set_variable(owner, attribute, saved)
        for _, tensor, data in self._data:
            tensor.data = data
        for _, data, values in self._values:
            if not _equal(data, values):
                data[...] = values
        for generator, state in self._generators:
            _set_state(generator, state)

    def _remember(self, name: str, value: Any, depth: int) -> None:
        if type(value) in _SCALARS or id(value) in self._seen:
            return
        if isinstance(value, torch.Tensor):
            self._remember_tensor(name, value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._remember(name, value.__self__, depth)
        elif depth and not isinstance(value, ModuleType):
            self._seen[id(value)] = value
            self._remember_contents(name, value, depth - 1)

    def _remember_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not nn.parameter.is_lazy(tensor):
            self._seen[id(tensor)] = tensor
            self._data.append((name, tensor, tensor.data))
            if tensor.layout != torch.strided:
                return
            # Parameters are too large to copy, and inference seldom writes to them.
            if isinstance(tensor, nn.Parameter):
                self._uncopied.setdefault(address(tensor), []).append((name, tensor.data))
            else:
                self._values.append((name, tensor.data, tensor.detach().clone()))

    def _remember_contents(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, dict | list | set | deque):
            self._containers.append((name, value, contents_of(value)))
        if isinstance(value, dict):
            for key, item in dict.items(value):
                if type(item) not in _SCALARS:
                    self._remember(_joined(name, key), item, depth)
        elif isinstance(value, list | tuple | set | deque):
            for item in value:
                self._remember(name, item, depth)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.dtype.kind in "biuf" and value.size <= _MOST_COPIED:
                self._values.append((name, value, value.copy()))
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append((value, _state_of(value)))
        elif isinstance(value, Iterator) and not isinstance(value, IOBase):
            self.iterators.append(Write(name, value))
        elif isinstance(value, FunctionType):
            self._remember_function(value, depth)
        elif isinstance(value, partial):
            self._remember(name, (value.func, value.args, value.keywords), depth)
        elif isinstance(value, type):
            self._remember_class(value, depth)
        elif is_helper(value):
            self._remember_object(name, value, depth)

    def _remember_object(self, name: str, value: Any, depth: int) -> None:
        own = getattr(value, "__dict__", {})
        self._objects += [(name, value)] if hasattr(value, "__dict__") else []
        self._remember(name, own, depth)
        self._remember(name, type(value), _DEPTH)
        for slot, _ in attributes_of(value):
            if slot not in own:
                self._remember_variable(_joined(name, slot), value, slot, depth)

    def _remember_class(self, kind: type, depth: int) -> None:
        for base in kind.__mro__:
            is_own = is_own_code(_file_of(base))
            for name, member in vars(base).items() if is_own else ():
                function = member.__func__ if isinstance(member, _WRAPPED_METHODS) else member
                if isinstance(function, FunctionType):
                    # What only the constructor names may be the whole training set.
                    self._remember(name, None if name == "__init__" else function, depth)
                    # A call may also make an attribute of its class.
                    for stored in _names_in(function.__code__, "STORE_ATTR"):
                        if stored not in vars(base):
                            self._remember_variable(stored, base, stored, depth)
                elif not name.startswith(("__", "_abc")):
                    self._remember_variable(f"{base.__name__}.{name}", base, name, depth)

    def _remember_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._remember_variable(name, cell, "cell_contents", depth)
        if not is_own_code(code.co_filename):
            return
        self._remember(function.__name__, (function.__defaults__, vars(function)), depth)
        # The attributes of this owner are the globals, which need not be a module's.
        scope = _Namespace()
        scope.__dict__ = function.__globals__
        for name in _names_in(code, "GLOBAL"):
            self._remember_variable(name, scope, name, depth)
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and is_own_code(_file_of(module)):
                for attribute in filter(vars(module).__contains__, _names_in(code, "ATTR")):
                    self._remember_variable(f"{name}.{attribute}", module, attribute, depth)

    def _remember_variable(self, name: str, owner: Any, attribute: str, depth: int) -> None:
        value = value_of(owner, attribute)
        self._variables.append((name, owner, attribute, value))
        self._remember(name, value, depth)


def held_by(value: Any, depth: int = _DEPTH) -> list[Any]:
    """Return the tensors and other items in nested containers and helper objects."""
    if isinstance(value, dict | list | tuple | set | deque):
        items = list(value.values() if isinstance(value, dict) else value)
    elif is_helper(value):
        items = [item for _, item in attributes_of(value)]
    else:
        return [value]
    return [inner for item in items if depth for inner in held_by(item, depth - 1)]


class _Namespace:
    pass


def _joined(name: str, key: Any) -> str:
    is_named = type(key) is str and key not in ("_buffers", "_parameters")
    return ".".join(filter(None, [name, key])) if is_named else name


def _key_in(name: str, prefix: str) -> str:
    """Return what follows the prefix in a name, or "" if it has another."""
    start = f"{prefix}." if prefix else ""
    return name.removeprefix(start) if name.startswith(start) else ""


def _file_of(value: type | ModuleType) -> str:
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    # A notebook has no file, and a script's module may be gone. Built-in modules have a spec.
    is_built_in = getattr(module, "__spec__", None) is not None
    return getattr(module, "__file__", None) or ("<frozen>" if is_built_in else "<model>")


def is_helper(value: Any) -> bool:
    """Return whether a value is an object in which a model may keep things."""
    if isinstance(value, torch.Tensor | logging.Logger | Enum):
        return False
    return isinstance(value, _HOLDERS) or is_user_code(_file_of(type(value)))


@lru_cache(maxsize=1024)
def _names_in(code: CodeType, operation: str) -> list[str]:
    """Return the names that a function and those inside it use as a "GLOBAL" or an "ATTR"."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname.endswith(operation)]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return list(
        dict.fromkeys([*own, *(n for nested in inner for n in _names_in(nested, operation))])
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_alike(by_value: bool, value: Any, saved: Any) -> bool:
    """Return whether a new value is as good as the old, as a list of the same items is."""
    if value is saved or type(value) is not type(saved):
        return value is saved
    if type(value) in (list, tuple):
        return len(value) == len(saved) and all(map(partial(_is_alike, by_value), value, saved))
    if by_value and isinstance(value, torch.Tensor) and value.layout == torch.strided:
        is_same_kind = (value.shape, value.dtype) == (saved.shape, saved.dtype)
        return is_same_kind and value.cpu().allclose(saved.cpu(), rtol=1e-6, atol=0, equal_nan=True)
    return type(value) in _SCALARS and value == saved


def _equal(data: Any, values: Any) -> bool:
    if isinstance(data, np.ndarray):
        return np.array_equal(data, values, equal_nan=True)
    if data.is_meta or torch.equal(data, values):
        return True
    return bool(((data == values) | (data.isnan() & values.isnan())).all())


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

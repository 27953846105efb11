"""Stand-ins for `len`, `int`, `float`, `math` and NumPy, whose results stay in the graph.

Python makes a plain number of whatever a tensor gives these, so no torch hook can follow it. While
the model is steered, they are replaced in the source files that apply them to tensors. Then
`x / math.sqrt(x.size(1))` and `int(np.prod(x.shape[1:]))` follow a free axis.
"""

from __future__ import annotations

import ast
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxport.exporting.steering.symbolic_numbers import (
    SymbolicNumber,
    as_plain,
    as_tensor,
    derived,
    from_numpy,
)

CONVERSIONS = {"__len__": "len", "__int__": "int", "__float__": "float"}
"""The built-in behind each method of a tensor."""


@dataclass(frozen=True)
class StandIn:
    """A replacement for one global name in one source file."""

    name: str
    file: str
    namespace: dict[str, Any] = field(compare=False)
    replacement: Any = field(compare=False)

    @property
    def is_built_in(self) -> bool:
        return self.replacement is _STAND_INS.get(self.name)


def built_in_stand_in(name: str, frame: FrameType) -> StandIn | None:
    """Return a stand-in for a built-in that the frame calls, if one suits the rest of its file."""
    file = frame.f_code.co_filename
    is_free = name in frame.f_code.co_names and name not in frame.f_globals
    is_safe = is_free and _is_only_called(name, "".join(linecache.getlines(file)))
    return StandIn(name, file, frame.f_globals, _STAND_INS[name]) if is_safe else None


def library_stand_ins(frame: FrameType) -> list[StandIn]:
    """Return stand-ins for the names of `math`, NumPy and their functions that the frame uses.

    Their results are no tensors, so no hook would tell that `int` or `float` is applied to one.
    """
    code, namespace = frame.f_code, frame.f_globals
    found = [
        StandIn(name, code.co_filename, namespace, stand_in)
        for name in code.co_names
        if (stand_in := _replacement_for(namespace.get(name)))
    ]
    built_ins = (built_in_stand_in(name, frame) for name in ("int", "float") if found)
    return [*found, *filter(None, built_ins)]


@contextmanager
def installed(stand_ins: Sequence[StandIn]) -> Iterator[None]:
    with ExitStack() as undo:
        for stand_in in stand_ins:
            namespace, name = stand_in.namespace, stand_in.name
            if name in namespace:
                undo.callback(namespace.__setitem__, name, namespace[name])
            else:
                undo.callback(namespace.pop, name)
            namespace[name] = stand_in.replacement
        yield


@lru_cache(maxsize=32)
def _is_only_called(name: str, source: str) -> bool:
    """Return whether each use of the name takes a stand-in, as `dtype=float` does not."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return False
    harmless: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Call):
            is_check = getattr(node.func, "id", "") == "isinstance"
            harmless += ast.walk(node) if is_check else [node.func]
        for annotation in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            harmless += ast.walk(annotation) if annotation else []
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == name}
    return bool(uses) and uses <= set(harmless)


def _len(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dim() == 0:
        return len(value)
    length: Any = value.size(0)
    return length.item() if isinstance(length, Tensor) else length


class _NumberType(type):
    """Makes a class convert like its base, and stand for that base in `isinstance`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        base = cls.__bases__[0]
        tensor = as_tensor(args[0]) if len(args) == 1 and not kwargs else None
        if not isinstance(tensor, Tensor):
            return base(*args, **kwargs)
        if base is int:
            return tensor.to(torch.int64).item()
        return (tensor if tensor.is_floating_point() else tensor.to(torch.float64)).item()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__[0])


_STAND_INS = {
    "len": _len,
    "int": _NumberType("int", (int,), {}),
    "float": _NumberType("float", (float,), {}),
}


def _log(value: Tensor, base: Any = None) -> Tensor:
    if base is None:
        return value.log()
    return value.log() / (base.log() if isinstance(base, Tensor) else _float64(math.log(base)))


def _log_with_exact_powers(base: int, value: Tensor) -> Tensor:
    # A quotient of logarithms can miss a whole number, and `ceil` would then add one.
    quotient = _log(value, base)
    whole = (quotient + 0.5).floor()
    return torch.where(_float64(base) ** whole == value, whole, quotient)


def _float64(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": _log,
    "log2": partial(_log_with_exact_powers, 2),
    "log10": partial(_log_with_exact_powers, 10),
    "ceil": torch.ceil,
    "floor": torch.floor,
    "pow": torch.pow,
    "power": torch.pow,
}


def _as_number(value: Any) -> Any:
    """Turn a size that is a tensor into the symbolic number that the steering gives for it."""
    return value.item() if isinstance(value, Tensor) and value.dim() == 0 else value


def _call(function: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    numbers = list(map(_as_number, args))
    are_numbers = not kwargs and all(isinstance(number, int | float) for number in numbers)
    if not are_numbers or not any(isinstance(number, SymbolicNumber) for number in numbers):
        return function(*args, **kwargs)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(function(*map(as_plain, numbers))).item()
    except (ValueError, OverflowError):
        # The trace analysis tries values that the model never sees, such as NaN.
        result = 0 if name in ("ceil", "floor") else math.nan
    operands = [
        n.to(torch.float64) if isinstance(n, Tensor) else n for n in map(as_tensor, numbers)
    ]
    tensor = _ON_TENSORS[name](*operands)
    tensor = tensor.to(torch.int64) if isinstance(result, int) else tensor
    number = derived(result, tensor, numbers)
    return from_numpy(number) if isinstance(function, np.ufunc) else number


def _prod(values: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(values, list | tuple) and not args and not kwargs:
        numbers = list(map(_as_number, values))
        are_numbers = all(isinstance(number, int | float) for number in numbers)
        if are_numbers and any(isinstance(number, SymbolicNumber) for number in numbers):
            return from_numpy(math.prod(numbers))
    return np.prod(values, *args, **kwargs)


class _Module:
    """Stands for a module, with the stand-ins in the place of its functions."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._module, name)
        return _replacement_for(original) or original


_BY_ID: dict[int, Any] = {
    id(math): _Module(math),
    id(np): _Module(np),
    id(np.prod): _prod,
    **{
        id(function): partial(_call, function, name)
        for module in (math, np)
        for name in _ON_TENSORS
        if (function := getattr(module, name, None))
    },
}


def _replacement_for(value: Any) -> Any:
    """Return what replaces `math`, NumPy or one of their functions, and None for anything else."""
    return _BY_ID.get(id(value))

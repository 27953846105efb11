"""Stand-ins for `len`, `int` and `float`, whose results stay in the graph.

Python makes a plain number of whatever a tensor gives these three, so no torch hook can carry it.
While the model is steered, they are shadowed in the source files that apply them to tensors.
So are `math` and NumPy, under whichever names such a file has imported them.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from onnxport.exporting.steering.carried_numbers import as_tensor
from onnxport.exporting.steering.functions import stand_in_for

CONVERSIONS = {"__len__": "len", "__int__": "int", "__float__": "float"}
"""The built-in behind each method of a tensor."""


@dataclass(frozen=True)
class Shadow:
    name: str
    file: str
    namespace: dict[str, Any] = field(compare=False)
    stand_in: Any = field(compare=False)

    @property
    def is_built_in(self) -> bool:
        return self.stand_in is _STAND_INS.get(self.name)


def shadow_for(name: str, frame: FrameType) -> Shadow | None:
    """None unless the frame calls that built-in, and a stand-in suits the rest of its file."""
    file = frame.f_code.co_filename
    is_free = name in frame.f_code.co_names and name not in frame.f_globals
    is_safe = is_free and _is_only_called(name, "".join(linecache.getlines(file)))
    return Shadow(name, file, frame.f_globals, _STAND_INS[name]) if is_safe else None


def library_shadows_for(frame: FrameType) -> list[Shadow]:
    """For the names of `math`, NumPy and their functions that the frame uses.

    Their results are no tensors, so no hook would tell that `int` or `float` is applied to one.
    """
    code, namespace = frame.f_code, frame.f_globals
    found = [
        Shadow(name, code.co_filename, namespace, stand_in)
        for name in code.co_names
        if (stand_in := stand_in_for(namespace.get(name)))
    ]
    built_ins = (shadow_for(name, frame) for name in ("int", "float") if found)
    return [*found, *filter(None, built_ins)]


@contextmanager
def shadowed(shadows: Sequence[Shadow]) -> Iterator[None]:
    with ExitStack() as undo:
        for shadow in shadows:
            namespace, name = shadow.namespace, shadow.name
            if name in namespace:
                undo.callback(namespace.__setitem__, name, namespace[name])
            else:
                undo.callback(namespace.pop, name)
            namespace[name] = shadow.stand_in
        yield


@lru_cache(maxsize=32)
def _is_only_called(name: str, source: str) -> bool:
    """`isinstance` and annotations take a stand-in too, but `dtype=float` and `is int` do not."""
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

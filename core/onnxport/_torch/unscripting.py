"""Gives a TorchScript module that writes to itself a twin in plain Python.

Nothing can see into scripted code, or trace what is put into its attributes. So the twin holds the
attributes, and is analysed and exported. The outputs that a file is compared with still come from
the scripted module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from onnxport._torch.script_source import Untranslatable, as_function
from onnxport._torch.tracer import is_scripted

_runs_scripts = ContextVar("runs_scripts", default=False)


@contextmanager
def running_scripts() -> Iterator[None]:
    """Inside, each twin hands its calls to the module that it stands for."""
    token = _runs_scripts.set(True)
    try:
        yield
    finally:
        _runs_scripts.reset(token)


def unscripted(module: Any) -> nn.Module:
    """Return the twin of a scripted module whose `forward` writes to it. Any other stays."""
    if not (is_scripted(module) and hasattr(module, "_c") and module._c._has_method("forward")):
        return module
    methods, title = {}, module.original_name
    if _writes(module.forward.inlined_graph):
        for name in module._c._method_names():
            with suppress(Untranslatable):
                methods[name] = _either(module, name, as_function(module._c._get_method(name)))
    return _twin(module, type(title, (nn.Module,), methods)) if "forward" in methods else module


def _writes(block: Any) -> bool:
    for node in block.nodes():
        kind = node.kind()
        is_in_place = kind == "aten::append" or (kind.endswith("_") and not kind.endswith("__"))
        if kind == "prim::SetAttr" or any(map(_writes, node.blocks())):
            return True
        if is_in_place and _is_attribute(next(node.inputs()).node()):
            return True
    return False


def _is_attribute(node: Any) -> bool:
    if node.kind() in ("aten::slice", "aten::select", "aten::view", "prim::data"):
        return _is_attribute(next(node.inputs()).node())
    return node.kind() == "prim::GetAttr"


def _twin(script: Any, kind: type[nn.Module] = nn.Module) -> nn.Module:
    twin = kind()
    for name, (_, is_parameter) in script._concrete_type.get_attributes().items():
        value = script._c.getattr(name)
        if is_parameter and value is not None:
            twin._parameters[name] = nn.Parameter(value.data, value.requires_grad)
        else:
            (twin._buffers if name in script._buffers else vars(twin))[name] = value
    for name, child in script._modules.items():
        twin._modules[name] = _twin(child)
    return twin


def _either(script: Any, name: str, translated: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(translated)
    def method(twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _runs_scripts.get():
            return translated(twin, *args, **kwargs)
        with _holding_what(twin, script):
            return getattr(script, name)(*args, **kwargs)

    return method


@contextmanager
def _holding_what(twin: nn.Module, script: Any) -> Iterator[None]:
    """Give the scripted module its twin's attributes, and afterwards hand back its changes."""
    attributes = list(_attributes(twin, script))
    before = [inner.getattr(name) for _, inner, name in attributes]
    try:
        for own, inner, name in attributes:
            inner.setattr(name, getattr(own, name))
        yield
        for own, inner, name in attributes:
            if not _is_same(value := inner.getattr(name), getattr(own, name)):
                setattr(own, name, value)
    finally:
        for (_, inner, name), value in zip(attributes, before, strict=True):
            inner.setattr(name, value)


def _attributes(twin: Any, script: Any) -> Iterator[tuple[nn.Module, Any, str]]:
    for name, (_, is_parameter) in script._concrete_type.get_attributes().items():
        if not is_parameter:
            yield twin, script._c, name
    for name, child in script._modules.items():
        yield from _attributes(twin._modules[name], child)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and type(one) is type(other):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (
        not isinstance(one, Tensor | dict) and type(one) is type(other) and one == other
    )

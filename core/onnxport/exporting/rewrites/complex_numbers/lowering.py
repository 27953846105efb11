"""Replaces each call on complex tensors with calls on their real and imaginary parts.

The model still gets true complex tensors, so its checks of types and dtypes work as ever. But each
is only a handle: a call that takes it is given the two parts that it was made from. Nothing in the
graph reads the handles, so the exporters drop them.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from onnxport._torch.tracer import untraced
from onnxport.exporting.rewrites.calls import RewriteLog, Spelling, call_name, replaced, spelling_of
from onnxport.exporting.rewrites.complex_numbers import layout
from onnxport.exporting.rewrites.complex_numbers.layout import FACTORIES, call_factory
from onnxport.exporting.rewrites.complex_numbers.parts import TABLE, Parts
from onnxport.exporting.rewrites.table import ExportInfo

for _topic in ("arithmetic", "fourier"):
    importlib.import_module(f"{__package__}.{_topic}")

_OPERATORS = {"add", "sub", "mul", "div", "truediv", "matmul", "neg", "abs", "eq", "ne"}
"""The `op` of the methods `__op__`, `__rop__` and `__iop__`."""
_ASK_THE_HANDLE = {
    *("dtype", "device", "layout", "requires_grad"),
    *("is_complex", "is_floating_point", "is_conj", "is_cuda", "is_contiguous", "is_nested"),
}
"""Their answers are constants of the graph."""


class ComplexLowering:
    def __init__(self, export: ExportInfo, log: RewriteLog) -> None:
        self._export, self._log = export, log
        self._parts = WeakIdKeyDictionary()
        """The parts that each handle stands for."""

    def takes(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        name = call_name(func)
        if name in _ASK_THE_HANDLE:
            return False
        entry = TABLE.get(_spelling_of(name).name)
        return bool(entry and entry.takes_real) or _holds_complex((*args, *kwargs.values()))

    def adopted(self, result: Any) -> Any:
        """Take apart any complex tensors in the result of a call that was not lowered.

        Another call, such as `eigvals`, may make a complex tensor, which is no constant.
        """
        if isinstance(result, Tensor | tuple) and _holds_complex(result):
            return _mapped(self._taken_apart, result)
        return result

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        spelling = _spelling_of(call_name(func))
        entry = TABLE.get(spelling.name)
        description = entry.description if entry else "complex numbers"
        return self._log.attempt(
            description,
            lambda: self._lowered(func, spelling, args, kwargs),
            lambda: self._as_it_stands(func, args, kwargs),
        )

    def _lowered(self, func: Any, spelling: Spelling, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("out") is not None:
            return NotImplemented
        split_args = _mapped(self._split, args)
        split_kwargs = {key: _mapped(self._split, value) for key, value in kwargs.items()}
        if entry := TABLE.get(spelling.name):
            split_args, split_kwargs = spelling.arguments(split_args, split_kwargs)
            result = entry.function(self._export, *split_args, **split_kwargs)
            if spelling.is_in_place and result is not NotImplemented:
                split_args[0].real.copy_(result.real)
                split_args[0].imag.copy_(result.imag)
        elif spelling.name in FACTORIES:
            result = call_factory(func, spelling.name, split_args, split_kwargs)
        else:
            result = layout.on_each_part(func, spelling.name, split_args, split_kwargs)
        if spelling.is_in_place and result is not NotImplemented:
            return args[0]
        return _mapped(self._handle, result)

    def _as_it_stands(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Leave the call to the exporter. dynamo translates some complex operators itself."""
        handles: dict[int, Tensor] = {}

        def up_to_date(value: Any) -> Any:
            # The parts may have been changed in place since the handle was made.
            if not (isinstance(value, Tensor) and value in self._parts):
                return value
            fresh = torch.complex(self._parts[value].real, self._parts[value].imag)
            handles[id(fresh)] = value
            return fresh

        def with_parts(value: Any) -> Any:
            return self._taken_apart(value, handles.get(id(value)))

        fresh_args = _mapped(up_to_date, args)
        fresh_kwargs = {key: _mapped(up_to_date, value) for key, value in kwargs.items()}
        return _mapped(with_parts, func(*fresh_args, **fresh_kwargs))

    def _taken_apart(self, value: Any, handle: Tensor | None = None) -> Any:
        """Take apart a complex tensor that the exporter computes."""
        if not (isinstance(value, Tensor) and value.is_complex()):
            return value
        handle = value if handle is None else handle
        self._parts[handle] = Parts(*torch.view_as_real(value.resolve_conj()).unbind(-1))
        return handle

    def _split(self, value: Any) -> Any:
        if isinstance(value, complex):
            return Parts(value.real, value.imag)
        if not (isinstance(value, Tensor) and value.is_complex()):
            return value
        if value not in self._parts:
            # No call made this tensor, so it is a weight or a constant. The TorchScript exporter
            # cannot take one apart, and gets the parts as constants.
            with untraced():
                pairs = torch.view_as_real(value.resolve_conj()).detach()
                self._parts[value] = Parts(pairs[..., 0].clone(), pairs[..., 1].clone())
        return self._parts[value]

    def _handle(self, value: Any) -> Any:
        if not isinstance(value, Parts):
            return value
        handle = torch.complex(value.real, value.imag)
        self._parts[handle] = value
        return handle


@contextmanager
def parts_assignable() -> Iterator[None]:
    """Make `z.real = x` and `z.imag = x` change the parts, while the block runs."""
    with (
        replaced(Tensor, "real", _AssignablePart("real")),
        replaced(Tensor, "imag", _AssignablePart("imag")),
    ):
        yield


class _AssignablePart:
    """Stands in for the property `real` or `imag`.

    torch hides `z.real = x` from a function mode, so the handle would be changed instead.
    """

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._original = getattr(Tensor, name)

    def __get__(self, tensor: Tensor | None, owner: Any = None) -> Any:
        return self if tensor is None else self._original.__get__(tensor)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        part = self.__get__(tensor)
        part.copy_(torch.zeros_like(part) + value)


def _holds_complex(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.is_complex
    if isinstance(value, list | tuple):
        return any(map(_holds_complex, value))
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)


@cache
def _spelling_of(name: str) -> Spelling:
    operator = name.strip("_") if name.startswith("__") else ""
    if operator in _OPERATORS:
        return Spelling(operator)
    if operator[1:] in _OPERATORS and operator[0] in "ri":
        return Spelling(operator[1:], operator[0] == "i", operator[0] == "r")
    return spelling_of(name)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each item of nested tuples and lists.

    A `torch.Size` is not entered, and stays one. The named results of torch are.
    """
    if type(value) in (list, tuple) or type(value).__module__ == "torch.return_types":
        return type(value)([_mapped(function, item) for item in value])
    return function(value)

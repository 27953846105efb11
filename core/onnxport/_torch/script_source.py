"""Writes a method of a TorchScript module as a Python function, with one line for each node.

Only names that are made here go into the source. Constants, attribute names and operators are
looked up in its namespace, so no text of the archive is run as Python.
"""

from __future__ import annotations

import keyword
import linecache
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32),
    *(torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8),
    *(torch.quint8, torch.qint32, torch.bfloat16),
)
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
_BY_NUMBER = {"dtype": _DTYPES, "layout": (torch.strided,), "memory_format": _FORMATS}
"""The arguments that TorchScript passes as numbers."""
_SYMBOLS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "pow": "**"},
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"},
    **{"add_": "+", "__and__": "and", "__or__": "or"},
}
_ON_ANY = {
    **{"__is__": "{0} is {1}", "__isnot__": "{0} is not {1}", "__not__": "not {0}"},
    **{"unchecked_cast": "{0}", "Uninitialized": "None", "warn": "None", "Print": "None"},
    **{"TupleConstruct": "({all},)", "ListConstruct": "[{all}]", "TupleIndex": "{0}[{1}]"},
    **{"TupleUnpack": "{0}", "ListUnpack": "{0}", "device": "{0}.device", "data": "{0}.data"},
    **{"dtype": "_dtypes.index({0}.dtype)", "NumToTensor": "_torch.as_tensor({0})"},
    **{"Bool": "bool({0})", "Int": "int({0})", "Float": "float({0})"},
    **dict.fromkeys(("ScalarImplicit", "IntImplicit", "FloatImplicit"), "{0}.item()"),
}
_ON_TENSORS = {"len": "{0}.shape[0]", "slice": "{0}[_slices({all})]"}
_ON_OTHERS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()},
    **{"neg": "-{0}", "len": "len({0})", "list": "list({0})", "slice": "{0}[{1}:{2}:{3}]"},
    **{"min": "min({all})", "max": "max({all})", "abs": "abs({0})", "append": "{0}.append({1})"},
    **{"__getitem__": "{0}[{1}]", "__contains__": "{1} in {0}", "pop": "{0}.pop({1})"},
    **{"_set_item": "{0}.__setitem__({1}, {2})", "__derive_index": "{1} + {0} * {2}"},
    **{"__range_length": "len(range({all}))", "format": "{0}"},
}
"""For nodes whose first operand is no tensor. A formatted text only ever words an error."""


class Untranslatable(Exception):
    """The graph has a node that is not known here."""


def as_function(method: Any) -> Callable[..., Any]:
    """Return a scripted method as a function of a module with the same attributes."""
    graph, arguments = method.inlined_graph, method.schema.arguments[1:]
    writer = _Writer()
    names = ["self", *(argument.name for argument in arguments)]
    if any(not name.isidentifier() or keyword.iskeyword(name) or name[0] == "_" for name in names):
        raise Untranslatable
    defaults = (
        f"={writer.held(a.default_value)}" if a.has_default_value() else "" for a in arguments
    )
    lines = [f"def method({', '.join(map(str.__add__, names, ['', *defaults]))}):"]
    body = [*_assigned(graph.inputs(), names), *writer.block(graph)]
    lines += _indented([*body, f"return {_name(next(graph.outputs()))}"])
    source = "\n".join(lines) + "\n"
    file = f"<{zlib.crc32(source.encode())}>/TorchScript"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), writer.namespace)
    return writer.namespace["method"]


class _Writer:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"_torch": torch, "_dtypes": _DTYPES, "_slices": _slices}

    def held(self, value: Any) -> str:
        """Return a name for a value."""
        self.namespace[name := f"_c{len(self.namespace)}"] = value
        return name

    def block(self, block: Any) -> list[str]:
        return [line for node in block.nodes() for line in self._statements(node)]

    def _statements(self, node: Any) -> Iterator[str]:
        kind, inputs = node.kind(), list(map(_name, node.inputs()))
        if kind == "prim::If":
            for head, block in zip((f"if {inputs[0]}:", "else:"), node.blocks(), strict=True):
                results = _assigned(node.outputs(), list(map(_name, block.outputs())))
                yield from (head, *_indented([*self.block(block), *results] or ["pass"]))
        elif kind == "prim::Loop":
            yield from self._loop(node, *inputs)
        elif kind == "prim::RaiseException":
            yield f"raise RuntimeError({inputs[0]})"
        elif kind == "prim::SetAttr":
            yield f"setattr({inputs[0]}, {self.held(node.s('name'))}, {inputs[1]})"
        else:
            targets = ", ".join(map(_name, node.outputs())) or "_"
            targets += "," if kind.endswith("Unpack") else ""
            yield f"{targets} = {self._expression(node, inputs)}"

    def _loop(self, node: Any, most: str, goes_on: str, *start: str) -> Iterator[str]:
        (block,) = node.blocks()
        (turn, *carried), (again, *results) = block.inputs(), map(_name, block.outputs())
        flag = f"{_name(turn)}_goes_on"
        body = self.block(block)
        yield from _assigned(carried, list(start))
        if again != goes_on:
            yield f"{flag} = {goes_on}"
            body = [f"if not {flag}:", "    break", *body, f"{flag} = {again}"]
        body += _assigned(carried, results)
        yield from (f"for {_name(turn)} in range({most}):", *_indented(body or ["pass"]))
        yield from _assigned(node.outputs(), list(map(_name, carried)))

    def _expression(self, node: Any, inputs: list[str]) -> str:
        space, _, name = node.kind().partition("::")
        if name == "Constant":
            is_function = node.output().type().kind() == "FunctionType"
            value = None if is_function else node.output().toIValue()
            return f"list({self.held(value)})" if isinstance(value, list) else self.held(value)
        if name == "GetAttr":
            return f"getattr({inputs[0]}, {self.held(node.s('name'))})"
        is_tensor = [value.type().kind() == "TensorType" for value in node.inputs()]
        makes_tensors = any(v.type().kind() == "TensorType" for v in node.outputs())
        is_on_list = name in ("__getitem__", "pop") or not makes_tensors
        table = _ON_TENSORS if any(is_tensor[:1]) else _ON_OTHERS if is_on_list else {}
        if name == "size":
            return f"{inputs[0]}.size({inputs[1]})" if inputs[1:] else f"list({inputs[0]}.shape)"
        if pattern := _ON_ANY.get(name) or table.get(name):
            return pattern.format(*inputs, all=", ".join(inputs))
        if space != "aten":
            raise Untranslatable
        if not (makes_tensors or any(is_tensor)):
            return f"{self.held(getattr(torch.ops.aten, name))}({', '.join(inputs)})"
        return f"{self.held(_function(name))}({', '.join(self._arguments(node))})"

    def _arguments(self, node: Any) -> Iterator[str]:
        """Pass by name all that has a default, since Python's signatures differ in those."""
        by_name = False
        schema = _C.parse_schema(node.schema())
        for argument, value in zip(schema.arguments, node.inputs(), strict=True):
            text, by_name = _name(value), by_name or argument.has_default_value()
            is_constant = value.node().kind() == "prim::Constant"
            if is_constant and argument.has_default_value():
                given = value.toIValue()
                if not isinstance(given, Tensor) and given == argument.default_value:
                    continue
            if choices := _BY_NUMBER.get(argument.name):
                text = f"(None if {text} is None else {self.held(choices)}[{text}])"
            is_named = by_name or argument.kwarg_only
            yield f"**{{{self.held(argument.name)}: {text}}}" if is_named else text


def _function(name: str) -> Any:
    """Return an operator from torch's Python API, since a tracer follows sizes only there."""
    for owner in (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special, Tensor):
        if callable(function := getattr(owner, name, None)):
            return function
    raise Untranslatable


def _slices(tensor: Tensor, dim: int, start: Any, end: Any, step: Any) -> tuple[slice, ...]:
    return (*[slice(None)] * (dim % tensor.dim()), slice(start, end, step))


def _name(value: Any) -> str:
    return f"_v{value.unique()}"


def _assigned(targets: Any, values: list[str]) -> list[str]:
    return [f"{', '.join(map(_name, targets))} = {', '.join(values)}"] if values else []


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]

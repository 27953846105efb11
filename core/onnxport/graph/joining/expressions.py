"""Graphs as expressions, in which two nodes that compute the same from the same are one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from onnxport.graph.store import graphs


@dataclass(frozen=True)
class Branch:
    """The form of an operation that takes a condition and two values, and computes only one."""

    name: str


Form = onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto | Branch
"""What an operation does. It is a node, a constant, an input of the graph or a choice."""


@dataclass(frozen=True, eq=False)
class Operation:
    number: int
    """Larger than that of each operation that it reads."""
    form: Form
    kind: Hashable
    """Equal for equal forms, whatever their tensors are called."""
    inputs: tuple[Value, ...]
    element_types: tuple[int, ...]
    """For each output, or 0 where it is not known."""
    is_constant: bool
    """It depends on no input of the graph."""


class Value(NamedTuple):
    operation: Operation
    position: int = 0

    @property
    def element_type(self) -> int:
        return self.operation.element_types[self.position]


class Expressions:
    def __init__(self) -> None:
        self._operations: dict[tuple[Hashable, tuple[Value, ...]], Operation] = {}

    def read(self, model: onnx.ModelProto) -> dict[str, Value]:
        """Return the value of each tensor of the model's main graph."""
        inferred = onnx.shape_inference.infer_shapes(model).graph
        described = (*inferred.value_info, *inferred.output)
        types = {value.name: value.type.tensor_type.elem_type for value in described}
        values = {tensor.name: self._constant(tensor) for tensor in model.graph.initializer}
        for value in model.graph.input:
            element_type = value.type.tensor_type.elem_type
            values[value.name] = Value(self._operation(value, value.name, (), (element_type,)))
        for node in model.graph.node:
            if node.op_type == "Identity":
                values[node.output[0]] = values[node.input[0]]
            elif node.op_type == "Constant" and node.attribute[0].name == "value":
                values[node.output[0]] = self._constant(node.attribute[0].t)
            else:
                inputs = tuple(values[name] for name in outer_inputs(node))
                element_types = tuple(types.get(name, 0) for name in node.output)
                operation = self._operation(node, _kind_of(node), inputs, element_types)
                values |= {name: Value(operation, i) for i, name in enumerate(node.output)}
        return values

    def with_inputs(self, operation: Operation, inputs: Iterable[Value]) -> Operation:
        return self._operation(
            operation.form, operation.kind, tuple(inputs), operation.element_types
        )

    def choice(self, branch: Branch, condition: Value, if_true: Value, if_false: Value) -> Value:
        inputs = condition, if_true, if_false
        return Value(self._operation(branch, branch, inputs, (if_true.element_type,)))

    def _constant(self, tensor: onnx.TensorProto) -> Value:
        nameless = onnx.TensorProto()
        nameless.CopyFrom(tensor)
        nameless.ClearField("name")
        kind = "constant", nameless.SerializeToString(deterministic=True)
        return Value(self._operation(tensor, kind, (), (tensor.data_type,)))

    def _operation(
        self, form: Form, kind: Hashable, inputs: tuple[Value, ...], types: tuple[int, ...]
    ) -> Operation:
        is_input = isinstance(form, onnx.ValueInfoProto)
        is_constant = not is_input and all(value.operation.is_constant for value in inputs)
        new = Operation(len(self._operations), form, kind, inputs, types, is_constant)
        return self._operations.setdefault((kind, inputs), new)


def upstream(
    values: Iterable[Value], stops_at: Callable[[Value], bool] = lambda value: False
) -> list[Operation]:
    """List the operations that the values may need, each after those that it reads."""
    found, pending = set[Operation](), list(values)
    while pending:
        value = pending.pop()
        if value.operation not in found and not stops_at(value):
            found.add(value.operation)
            pending += value.operation.inputs
    return sorted(found, key=lambda operation: operation.number)


def outer_inputs(node: onnx.NodeProto) -> list[str]:
    """Name a node's own inputs, and then the tensors that its bodies take from outside."""
    own, inside = [name for name in node.input if name], set(_names_inside(node))
    read: list[str] = []
    for body in _bodies(node):
        read += [name for inner in body.node for name in inner.input]
        read += [value.name for value in body.output]
    return [*own, *dict.fromkeys(name for name in read if name and name not in inside)]


def renamed(
    node: onnx.NodeProto, inputs: Sequence[str], new_name: Callable[[str], str]
) -> onnx.NodeProto:
    """Copy a node, with `inputs` as its `outer_inputs` and a `new_name` for all it defines."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    own = iter(inputs)
    copy.input[:] = [name and next(own) for name in node.input]
    copy.output[:] = [name and new_name(name) for name in node.output]
    copy.name = new_name(node.name or node.op_type)
    names = dict(zip(outer_inputs(node), inputs, strict=True)) | {"": ""}
    names |= {name: new_name(name) for name in _names_inside(node) if name}
    for body in _bodies(copy):
        for value in (*body.input, *body.output, *body.initializer):
            value.name = names[value.name]
        for inner in body.node:
            inner.name = new_name(inner.name or inner.op_type)
            inner.input[:] = [names[name] for name in inner.input]
            inner.output[:] = [names[name] for name in inner.output]
    return copy


def _kind_of(node: onnx.NodeProto) -> bytes:
    """Serialize a node with numbers in place of its names."""
    inputs = [f"input {number}" for number in range(len(outer_inputs(node)))]
    names: list[str] = []

    def numbered(name: str) -> str:
        names.append(name)
        return str(len(names))

    return renamed(node, inputs, numbered).SerializeToString(deterministic=True)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for a in node.attribute if a.HasField("g") for body in graphs(a.g)]


def _names_inside(node: onnx.NodeProto) -> list[str]:
    names = []
    for body in _bodies(node):
        names += [value.name for value in (*body.input, *body.initializer)]
        names += [name for inner in body.node for name in inner.output]
    return names

"""Answers questions about an onnx-ir graph without running it: constants, dataflow and types.

Wherever a value is asked about, None stands for an optional input that a node does not have.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.graph import store
from onnxport.spec import Array

_LARGEST_DENOMINATOR = 1000


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    """Return an optional input of a node, or None if it was left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that a node has, without the optional ones that were left out."""
    return [value for value in node.inputs if value is not None]


def has_more_outputs(node: ir.Node) -> bool:
    """Tell whether a node has an optional output besides its first."""
    return any(value.name for value in node.outputs[1:])


def opset_of(model: ir.Model) -> int:
    return next(v for domain, v in model.opset_imports.items() if domain in ("", "ai.onnx"))


def name_of(part: ir.Value | ir.Node) -> str:
    return part.name or ""


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes as plain values, with a list for each sequence."""
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def producer_of(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Return the node that computes a value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators and not node.domain else None


def readers_of(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read a value, without those that a builder has yet to insert."""
    return [node for node in value.consumers() if node.graph is not None]


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(readers_of(value))


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer or a Constant, without reading its data."""
    if (node := producer_of(value, "Constant")) and "value" in node.attributes:
        # `get_const_tensor` would rename the tensor, so that a mere question changed the file.
        return node.attributes["value"].as_tensor()
    return None if value is None else ir.convenience.get_const_tensor(value)


def is_stored(value: ir.Value | None) -> bool:
    return stored_tensor(value) is not None


def constant(value: ir.Value | None) -> Array | None:
    """Read the numbers of an initializer or a Constant. Do not write to the array.

    Return None for any other value, and for external data whose folder is not known.
    """
    tensor = stored_tensor(value)
    if not isinstance(tensor, ir.ExternalTensor):
        return None if tensor is None else tensor.numpy()
    if not (tensor.base_dir and tensor.location):
        return None
    # The tensor's own `numpy` would keep the whole data file mapped for as long as the model lives.
    proto = ir.serde.serialize_tensor(tensor)
    return np.asarray(onnx.numpy_helper.to_array(proto, str(tensor.base_dir)))


def as_written(rounded: float, python_floats: Collection[float]) -> float:
    """Return the Python float that an exporter rounded to this float32.

    It is one that the model was seen to use, or else the simplest that fits, such as 0.7 or 1 / 3.
    """
    if not np.isfinite(rounded):
        return rounded
    fraction = float(Fraction(rounded).limit_denominator(_LARGEST_DENOMINATOR))
    candidates = (*sorted(python_floats), fraction, float(str(np.float32(rounded))))
    with np.errstate(over="ignore"):
        return next(number for number in candidates if float(np.float32(number)) == rounded)


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs directly inside a node, such as the two branches of an If."""
    bodies: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            bodies.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            bodies += attribute.as_graphs()
    return bodies


def graphs_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield a graph and all those nested in it, each before its own bodies."""
    yield graph
    for node in graph:
        for body in bodies_of(node):
            yield from graphs_in(body)


def nodes_in(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes of a graph in their order, each followed by those of its bodies."""
    for node in graph:
        yield node
        for body in bodies_of(node):
            yield from nodes_in(body)


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and all that its bodies read or return."""
    values = inputs_of(node)
    for body in bodies_of(node):
        values += [value for inner in body for value in values_read(inner)]
        values.extend(body.outputs)
    return values


def ancestors(
    graph: ir.Graph, wanted: Iterable[ir.Value], through: Callable[[ir.Node], bool] | None = None
) -> list[ir.Node]:
    """Return the nodes of a graph that the wanted values are computed by, in the graph's order.

    With `through`, the search ends at the nodes that it does not accept.
    """
    needed, found = set(wanted), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            found.append(node)
            if through is None or through(node):
                needed.update(values_read(node))
    return found[::-1]


def downstream(
    graph: ir.Graph, sources: Iterable[ir.Value], through: Callable[[ir.Node], bool] | None = None
) -> set[ir.Value]:
    """Return the sources and all values that depend on one, in the bodies of the graph too.

    With `through`, only the nodes that it accepts pass the dependence on to their outputs.
    """
    found = set(sources)

    def walk(nodes: ir.Graph) -> None:
        for node in nodes:
            passes = through is None or through(node)
            for body in bodies_of(node):
                # Whatever a Loop reads may come back as a carried value.
                if passes and not found.isdisjoint(values_read(node)):
                    found.update(body.inputs)
                walk(body)
            if passes and not found.isdisjoint(values_read(node)):
                found.update(node.outputs)

    walk(graph)
    return found


def fed_values(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs of a graph and of its bodies, without those that are initializers."""
    return [v for inner in graphs_in(graph) for v in inner.inputs if not v.is_initializer()]


def reads_values(node: ir.Node) -> bool:
    """Tell whether a node's result may depend on the numbers in its input, beyond their shape."""
    return node.op_type not in ("Shape", "Size")


def from_input_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that may depend on the numbers in an input, and not only on its shape."""
    return downstream(graph, fed_values(graph), reads_values)


class Facts:
    """The dtypes and shapes of a model's values, and which values depend on an input.

    Each kind is worked out when it is first asked for, so ask before editing the model, and take
    new facts afterwards. Inferred types are kept here and not on the values, where they would be
    saved with the model and would outlive an edit that makes them wrong.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = opset_of(model)

    def varies(self, value: ir.Value | None) -> bool:
        """Tell whether a value is computed from an input of the graph or of a body."""
        return value in self._varying

    def aliases(self, value: ir.Value) -> list[ir.Value]:
        """Return a value with each other that it may become, by leaving the body it is in."""
        return [value, *(v for outer in self._exits.get(value, ()) for v in self.aliases(outer))]

    def leads_to(
        self, value: ir.Value, operator: str, through: Collection[str], steps: int
    ) -> bool:
        """Tell whether an operator reads a value, directly or behind up to `steps` of `through`.

        The way may enter and leave the body of an If or a Loop.
        """
        for node in (reader for alias in self.aliases(value) for reader in readers_of(alias)):
            if node.op_type == operator:
                return True
            # An Identity only gives a value another name, as at the end of a body.
            left = steps - (node.op_type != "Identity")
            passes = node.op_type in through and left >= 0
            if passes and any(self.leads_to(v, operator, through, left) for v in node.outputs):
                return True
        return False

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        """Return the element type of a tensor, or None if it is unknown or no tensor."""
        if (tensor := stored_tensor(value)) is not None:
            return tensor.dtype
        element = self._types[value].elem_type if value in self._types else 0
        return ir.DataType(element) if element else None

    def shape(self, value: ir.Value | None) -> list[int | None] | None:
        """Return a tensor's sizes, with None for each unknown one, or None for an unknown rank."""
        if (tensor := stored_tensor(value)) is not None:
            return list(tensor.shape.numpy())
        if value not in self._types or not self._types[value].HasField("shape"):
            return None
        dims = self._types[value].shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]

    def rank(self, value: ir.Value | None) -> int | None:
        return None if (shape := self.shape(value)) is None else len(shape)

    @cached_property
    def _varying(self) -> set[ir.Value]:
        return downstream(self.model.graph, fed_values(self.model.graph))

    @cached_property
    def _exits(self) -> dict[ir.Value, list[ir.Value]]:
        """For each output of a body, the outputs of its If or Loop that it becomes."""
        exits: dict[ir.Value, list[ir.Value]] = {}
        for node in nodes_in(self.model.graph):
            for body in bodies_of(node):
                # The body of a Loop returns its condition first.
                for inner, outer in zip(body.outputs[::-1], node.outputs[::-1], strict=False):
                    exits.setdefault(inner, []).append(outer)
        return exits

    @cached_property
    def _types(self) -> dict[ir.Value | None, onnx.TypeProto.Tensor]:
        # onnx-ir's ShapeInferencePass would write onto the values, and reorder the initializers.
        inferred = onnx.shape_inference.infer_shapes(ir.to_proto(self.model), data_prop=True)
        types: dict[ir.Value | None, onnx.TypeProto.Tensor] = {}
        pairs = zip(graphs_in(self.model.graph), store.graphs(inferred.graph), strict=True)
        for graph, proto in pairs:
            infos = (*proto.input, *proto.value_info, *proto.output)
            by_name = {info.name: info.type.tensor_type for info in infos}
            values = (*graph.inputs, *(value for node in graph for value in node.outputs))
            types |= {value: by_name[value.name] for value in values if value.name in by_name}
        return types

"""Finds the regions of a graph that compute in float64, and gives them another type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import INT64, Builder, Expr
from onnxport.graph.portable import integer_floats
from onnxport.graph.queries import (
    Facts,
    bodies_of,
    constant,
    graphs_in,
    inputs_of,
    is_stored,
    name_of,
    nodes_in,
)
from onnxport.graph.rules import Rule, each_node
from onnxport.spec import Array

_FLOAT32, _FLOAT64, _INTEGERS = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


@dataclass(eq=False)
class Region:
    """Nodes that pass float64 tensors to each other."""

    nodes: list[ir.Node] = field(default_factory=list)
    tensors: set[ir.Value] = field(default_factory=set)
    """Those tensors. A stored one may be shared, so it counts only if a body gives it."""

    @property
    def inputs(self) -> set[ir.Value]:
        return {value for node in self.nodes for value in inputs_of(node)} - self.tensors

    @property
    def outputs(self) -> set[ir.Value]:
        return {value for node in self.nodes for value in node.outputs if value.name} - self.tensors

    @property
    def has_integer_form(self) -> bool:
        known = integer_floats.OPERATORS | integer_floats.UNCHANGED
        return all(node.op_type in known and not node.domain for node in self.nodes)


def float64_regions(facts: Facts) -> list[Region]:
    regions: list[Region] = []
    for node in nodes_in(facts.model.graph):
        passed = [value for body in bodies_of(node) for value in (*body.inputs, *body.outputs)]
        wide = {v for v in (*inputs_of(node), *node.outputs, *passed) if facts.dtype(v) == _FLOAT64}
        if wide and node.op_type != "Constant":
            joined = Region([node], {v for v in wide if v in passed or not is_stored(v)})
            for region in [region for region in regions if region.tensors & joined.tensors]:
                regions.remove(region)
                joined.nodes += region.nodes
                joined.tensors |= region.tensors
            regions.append(joined)
    return regions


def retyping_rule(
    as_float32: Sequence[Region], as_integers: Sequence[Region] = (), finite: Sequence[Region] = ()
) -> Rule:
    """Return the rule that makes these regions compute in float32, or exactly with integers.

    The `finite` regions are known never to meet infinity or NaN. The rule goes by names, so it
    also suits a copy of the model in which the regions were found.
    """
    chosen = dict.fromkeys(as_float32, _FLOAT32) | dict.fromkeys(as_integers, _INTEGERS)
    node_types = {_key(node): dtype for region, dtype in chosen.items() for node in region.nodes}
    types = {name_of(value): dtype for region, dtype in chosen.items() for value in region.tensors}
    finite_nodes = {_key(node) for region in finite for node in region.nodes}

    def rewrite(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
        # The types are inferred here, while the graph is still as it was.
        wide = {v for node in nodes for v in inputs_of(node) if facts.dtype(v) == _FLOAT64}
        wide |= {v for node in nodes for v in node.outputs if facts.dtype(v) == _FLOAT64}
        emulated = []
        for node in nodes:
            dtype = node_types[_key(node)]
            if dtype == _INTEGERS and node.op_type not in integer_floats.UNCHANGED:
                emulated.append(node)
            else:
                _retype_in_place(Builder(facts, node), node, dtype)
        for graph in graphs_in(facts.model.graph):
            _declare_types(graph, types)
        each_node(partial(_in_integers, wide, finite_nodes))(facts, emulated)
        return True

    kinds = [kind for kind, some in (("float32", as_float32), ("integers", as_integers)) if some]
    description = f"replaced float64 by {' and '.join(kinds)}"
    return Rule(description, None, rewrite, lambda _, node: _key(node) in node_types)


def _retype_in_place(builder: Builder, node: ir.Node, dtype: ir.DataType) -> None:
    """Give a node its own copy of each float64 constant, and change the types that it names."""
    for position, value in enumerate(node.inputs):
        if builder.facts.dtype(value) == _FLOAT64 and (stored := constant(value)) is not None:
            numbers = _converted(stored, dtype)
            node.replace_input_with(position, builder.constant(numbers, numbers.dtype).value)
    node.prepend(builder.nodes)
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value == _FLOAT64:
            node.attributes[name] = ir.AttrInt64(name, int(dtype))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _FLOAT64:
            tensor = ir.Tensor(_converted(attribute.value.numpy(), dtype))
            node.attributes[name] = ir.AttrTensor(name, tensor)


def _declare_types(graph: ir.Graph, types: Mapping[str, ir.DataType]) -> None:
    """Correct the declared types, and convert the constants that a body returns."""
    for position, value in enumerate(graph.outputs):
        if value.name in types and (stored := constant(value)) is not None:
            tensor = ir.Tensor(_converted(stored, types[name_of(value)]))
            graph.append(node := ir.node("Constant", [], {"value": tensor}))
            result = graph.outputs[position] = node.outputs[0]
            node.name = result.name = f"{value.name}/retyped"
            result.type, result.shape = ir.TensorType(tensor.dtype), value.shape
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.name in types and value.type is not None and not is_stored(value):
            value.type = ir.TensorType(types[name_of(value)])


def _in_integers(
    wide: set[ir.Value], finite_nodes: set[tuple[str, ...]], builder: Builder, node: ir.Node
) -> Expr:
    def read(value: ir.Value) -> Expr:
        if value not in wide:
            return builder.read(value)
        if (stored := constant(value)) is not None:
            return builder.constant(integer_floats.encoded(stored))
        return Expr(builder, value, INT64)

    inputs = list(map(read, inputs_of(node)))
    return integer_floats.write(builder, node, inputs, _key(node) in finite_nodes)


def _converted(numbers: Array, dtype: ir.DataType) -> Array:
    return numbers.astype(np.float32) if dtype == _FLOAT32 else integer_floats.encoded(numbers)


def _key(node: ir.Node) -> tuple[str, ...]:
    """Identify a node by the names of its outputs, since only those are sure to be unique."""
    return tuple(map(name_of, node.outputs))

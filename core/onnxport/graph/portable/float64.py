"""Finds the regions of a graph that compute in float64, and gives them another type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from onnxport.graph import store
from onnxport.graph.dataflow import remove_unused_nodes, remove_unused_weights
from onnxport.graph.facts import GraphFacts
from onnxport.graph.node_writer import NodeWriter
from onnxport.graph.portable import integer_floats
from onnxport.graph.portable.builder import INT64, Builder, Value


@dataclass(eq=False)
class Region:
    """Nodes that pass float64 tensors to each other."""

    nodes: list[NodeProto] = field(default_factory=list)
    tensors: set[str] = field(default_factory=set)
    """Those tensors. A stored one may be shared, so it counts only if a body gives it."""

    @property
    def inputs(self) -> set[str]:
        return {name for node in self.nodes for name in node.input if name} - self.tensors

    @property
    def outputs(self) -> set[str]:
        return {name for node in self.nodes for name in node.output if name} - self.tensors

    @property
    def has_integer_form(self) -> bool:
        known = integer_floats.OPERATORS | integer_floats.UNCHANGED
        return all(node.op_type in known and not node.domain for node in self.nodes)


def float64_regions(model: onnx.ModelProto, facts: GraphFacts) -> list[Region]:
    regions: list[Region] = []
    for node in store.nodes(model):
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        passed = [value.name for body in bodies for value in (*body.input, *body.output)]
        wide = {name for name in (*node.input, *node.output, *passed) if _is_float64(name, facts)}
        if wide and node.op_type != "Constant":
            joined = Region([node], {n for n in wide if n in passed or not facts.is_stored(n)})
            for region in [region for region in regions if region.tensors & joined.tensors]:
                regions.remove(region)
                joined.nodes += region.nodes
                joined.tensors |= region.tensors
            regions.append(joined)
    return regions


def retyped(
    model: onnx.ModelProto,
    facts: GraphFacts,
    as_float32: Sequence[Region],
    as_integers: Sequence[Region] = (),
    finite: Sequence[Region] = (),
) -> onnx.ModelProto:
    """Return a copy in which these regions compute in float32, or exactly with integers.

    The `finite` regions are known never to meet infinity or NaN.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    regions = (*as_float32, *as_integers)
    region_of = {_key(node): region for region in regions for node in region.nodes}
    types = {name: TensorProto.FLOAT for region in as_float32 for name in region.tensors}
    types |= {name: TensorProto.INT64 for region in as_integers for name in region.tensors}
    # The bodies come first, because replacing the nodes of a graph copies the bodies in them.
    for graph in list(store.graphs(copy.graph))[::-1]:
        nodes = onnx.GraphProto().node
        for node in graph.node:
            if (region := region_of.get(_key(node))) is None:
                nodes.append(node)
            elif region in as_float32:
                nodes.extend(_in_float32(node, facts))
            else:
                nodes.extend(_in_integers(node, facts, region in finite))
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.name in types:
                value.type.tensor_type.elem_type = types[value.name]
        for value in graph.output:
            if value.name in types and (stored := facts.constant(value.name)) is not None:
                is_narrow = types[value.name] == TensorProto.FLOAT
                stored = stored.astype(np.float32) if is_narrow else integer_floats.encoded(stored)
                writer = NodeWriter(f"{value.name}/retyped")
                value.name = writer.constant(stored, stored.dtype)
                nodes.extend(writer.nodes)
        del graph.node[:]
        graph.node.extend(nodes)
    remove_unused_nodes(copy.graph)
    for graph in store.graphs(copy.graph):
        remove_unused_weights(graph)
    return copy


def _in_float32(node: NodeProto, facts: GraphFacts) -> list[NodeProto]:
    builder = Builder(node, facts)
    for position, name in enumerate(node.input):
        if _is_float64(name, facts) and facts.is_stored(name):
            node.input[position] = builder.constant(facts.constant(name), np.float32)
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.DOUBLE:
            narrow = numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(narrow))
    return [*builder.nodes, node]


def _in_integers(node: NodeProto, facts: GraphFacts, is_finite: bool) -> list[NodeProto]:
    builder = Builder(node, facts)

    def read(name: str) -> Value:
        if not _is_float64(name, facts):
            return builder.tensor(name)
        if (stored := facts.constant(name)) is not None:
            return builder.numbers(integer_floats.encoded(stored))
        return Value(builder, name, INT64)

    inputs = [read(name) for name in node.input]
    if node.op_type in integer_floats.UNCHANGED:
        node.input[:] = [value.name for value in inputs]
        return [*builder.nodes, node]
    builder.add("Identity", integer_floats.write(builder, node, inputs, is_finite).name)
    return builder.ending_in(node.output[0])


def _is_float64(name: str, facts: GraphFacts) -> bool:
    return facts.element_type(name) == TensorProto.DOUBLE


def _key(node: NodeProto) -> tuple[str, ...]:
    """Only the names of its outputs are sure to be unique."""
    return tuple(node.output)

"""Which nodes of a graph lead to which tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx

from onnxport.graph.store import graphs


def inputs_read(node: onnx.NodeProto) -> list[str]:
    """With those that the bodies of an If or a Loop take from outside."""
    names = list(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for graph in graphs(body):
            names += [name for inner in graph.node for name in inner.input]
            names += [value.name for value in graph.output]
    return [name for name in names if name]


def ancestors(graph: onnx.GraphProto, wanted: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that the wanted tensors are computed by, in the graph's order."""
    needed, found = set(wanted), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            found.append(node)
            needed.update(inputs_read(node))
    return found[::-1]


def with_nodes_replaced(
    model: onnx.ModelProto, replacements: Mapping[str, Sequence[onnx.NodeProto]]
) -> onnx.ModelProto:
    """A copy of the model. `replacements` goes by the first output of the node to replace."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        copy.graph.node.extend(replacements.get(node.output[0], [node]))
    return copy

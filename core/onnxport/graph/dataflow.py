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


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """In its bodies too."""
    for inner in list(graphs(graph))[::-1]:
        needed = {value.name for value in inner.output}
        for position in reversed(range(len(inner.node))):
            if needed.isdisjoint(inner.node[position].output):
                del inner.node[position]
            else:
                needed.update(inputs_read(inner.node[position]))


def remove_unused_weights(graph: onnx.GraphProto) -> None:
    read = {name for node in graph.node for name in inputs_read(node)}
    read |= {value.name for value in graph.output}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in read:
            del graph.initializer[position]


def producers_near(
    graph: onnx.GraphProto, names: Collection[str], through: Collection[str], steps: int
) -> list[onnx.NodeProto]:
    """The nodes that make these tensors, or lead to them by `steps` of the operators `through`."""
    producers = {name: node for node in graph.node for name in node.output}
    found: list[onnx.NodeProto] = []
    for _ in range(steps + 1):
        nodes = [producers[name] for name in names if name in producers]
        found += nodes
        names = {name for node in nodes if node.op_type in through for name in node.input}
    return found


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


def with_only_outputs(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """A copy of the model without its other outputs, and without what only those need."""
    nodes = ancestors(model.graph, names)
    read = {name for node in nodes for name in inputs_read(node)} | set(names)
    graph = onnx.helper.make_graph(
        nodes,
        model.graph.name,
        model.graph.input,
        [value for value in model.graph.output if value.name in names],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    return onnx.helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    )

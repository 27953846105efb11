"""Loads, copies, prunes and saves a model in onnx-ir, with its weights left on disk.

Modules that only read a finished file use `store` instead, which does not import onnx-ir.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import helper

from onnxport.graph import store
from onnxport.graph.queries import bodies_of, graphs_in, nodes_in, values_read


def load(path: Path) -> ir.Model:
    return from_proto(store.load(path, weights=False), path.parent)


def from_proto(proto: onnx.ModelProto, folder: Path | None = None) -> ir.Model:
    """Convert a model whose external data is in `folder`. Without it, that data cannot be read."""
    model = ir.from_proto(_with_sparse_tensors_unread(proto))
    if folder is not None:
        ir.external_data.set_base_dir(model.graph, folder)
    return model


def _with_sparse_tensors_unread(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Declare each sparse tensor as data that cannot be read, since onnx-ir has no such tensors.

    Only a file from elsewhere has any, and such a file is analysed but never rewritten.
    """

    def constants(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
        nodes = (node for node in graph.node if node.op_type == "Constant")
        return [a for node in nodes for a in node.attribute if a.name == "sparse_value"]

    def unread(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values = sparse.values
        tensor = onnx.TensorProto(name=values.name, dims=sparse.dims, data_type=values.data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        return tensor

    if not any(graph.sparse_initializer or constants(graph) for graph in store.graphs(proto.graph)):
        return proto
    changed = onnx.ModelProto()
    changed.CopyFrom(proto)
    for graph in store.graphs(changed.graph):
        graph.initializer.extend(map(unread, graph.sparse_initializer))
        for attribute in constants(graph):
            attribute.CopyFrom(helper.make_attribute("value", unread(attribute.sparse_tensor)))
    return changed


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Convert a model. External data stays external, and inner tensors get no declared type."""
    proto = ir.to_proto(model)
    for graph in store.graphs(proto.graph):
        del graph.value_info[:]
    return proto


def save(model: ir.Model, path: Path) -> Path:
    """Save a model in the folder of its external data. Only new large tensors are written."""
    return store.save(to_proto(model), path)


def copy(model: ir.Model) -> ir.Model:
    """Return a copy that can be edited.

    It shares its tensors and types with the model. So give a value a new `const_value` or `type`,
    and never assign to its `dtype`, which would change the type that both have.
    """
    return model.clone()


def with_only_outputs(model: ir.Model, names: Collection[str]) -> ir.Model:
    """Return a copy without the model's other outputs, and without what only those need."""
    model = copy(model)
    outputs = [value for value in model.graph.outputs if value.name in names]
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    remove_unused(model)
    return model


def part_as_proto(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """Return a model of some nodes of the main graph, with the initializers that they read."""
    read = {value for node in nodes for value in values_read(node)}
    weights = [value for value in model.graph.initializers.values() if value in read]
    view = ir.GraphView([], [], nodes=nodes, initializers=weights, name=model.graph.name)
    graph = ir.serde.serialize_graph(view)  # type: ignore[arg-type]
    del graph.value_info[:]
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    return helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=[helper.make_opsetid(*entry) for entry in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    )


def remove_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that no output needs, in the bodies too.

    onnx-ir's RemoveUnusedNodesPass would also edit the nodes that stay: it drops their unread
    optional outputs and adds an attribute to BatchNormalization. It also leaves in place what only
    the body of a removed If reads.
    """
    _remove_unused_nodes(model.graph)
    for graph in graphs_in(model.graph):
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def _remove_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies_of(node):
                _remove_unused_nodes(body)
        else:
            disconnect(node)
            graph.remove(node)


def disconnect(node: ir.Node) -> None:
    """Make a node and its bodies stop reading their inputs, so that those count as unused."""
    for part in (node, *(inner for body in bodies_of(node) for inner in nodes_in(body))):
        for position in range(len(part.inputs)):
            part.replace_input_with(position, None)

"""Loads, copies, prunes and saves a model in onnx-ir, with its weights left on disk.

Modules that only read a finished file use `store` instead, which does not import onnx-ir.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxport.graph import store
from onnxport.graph.queries import bodies_of, graphs_in, nodes_in


def load(path: Path) -> ir.Model:
    return from_proto(store.load(path, weights=False), path.parent)


def from_proto(proto: onnx.ModelProto, folder: Path | None = None) -> ir.Model:
    """Convert a model whose external data is in `folder`. Without it, that data cannot be read."""
    model = ir.from_proto(proto)
    if folder is not None:
        ir.external_data.set_base_dir(model.graph, folder)
    return model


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

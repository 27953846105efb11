"""Hides large weights from the optimizers, each of which copies a model several times.

A weight that can be neither folded nor fused becomes a graph input while they run.
"""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from onnxport.graph import store


def set_aside(model: onnx.ModelProto, folder: Path) -> dict[str, onnx.TensorProto]:
    """Turn such weights into inputs and return them. Load the rest of the external data."""
    graph, foldable = model.graph, _foldable(model.graph)
    aside = {
        tensor.name: tensor
        for tensor in graph.initializer
        if uses_external_data(tensor) and len(tensor.dims) > 1 and tensor.name not in foldable
    }
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in aside:
            del graph.initializer[index]
    for name, tensor in aside.items():
        graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    for tensor in store.tensors(model):
        store.load_tensor(tensor, folder)
    return aside


def put_back(model: onnx.ModelProto, aside: dict[str, onnx.TensorProto]) -> None:
    """Undo `set_aside`, without the weights that the optimized graph no longer reads."""
    graph = model.graph
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in aside:
            del graph.input[index]
    used = {name for node in store.nodes(model) for name in node.input}
    used |= {value.name for inner in store.graphs(graph) for value in inner.output}
    graph.initializer.extend(tensor for name, tensor in aside.items() if name in used)


def _foldable(graph: onnx.GraphProto) -> set[str]:
    """The inputs of nodes that constant folding or BatchNormalization fusion could replace."""
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    normalized = {node.input[0] for node in graph.node if node.op_type == "BatchNormalization"}
    found: set[str] = set()
    for node in graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
            found.update(node.input)
        elif normalized.intersection(node.output):
            found.update(node.input)
    return found

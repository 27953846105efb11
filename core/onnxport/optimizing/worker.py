"""The optimizer passes, as the child process runs them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from onnxport.graph import store

_NUMBER_ATTRIBUTES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}
_CLEAN_UPS = [
    "extract_constant_to_initializer",
    "eliminate_identity",
    "eliminate_nop_dropout",
    "fuse_bn_into_conv",
    "eliminate_deadend",
    "eliminate_unused_initializer",
]


def onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxsim import simplify

    # Folding a Tile or an Expand can turn a few bytes into a huge constant. And two sums in a row
    # lose fewer digits than the one that they would be fused into.
    skipped = ["fuse_consecutive_reduce"]
    return simplify(model, tensor_size_threshold="8MB", skipped_optimizers=skipped)[0]


def onnxoptimizer(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxoptimizer import optimize

    return optimize(model, _CLEAN_UPS)


def apply(
    function: Callable[[onnx.ModelProto], onnx.ModelProto], source: Path, destination: Path
) -> None:
    """Run one pass on the model at `source`, and save the result beside it."""
    model = store.load(source, weights=False)
    aside = _set_aside(model, source.parent)
    _write_constants_as_tensors(model)
    model = function(model)
    _put_back(model, aside)
    store.save(model, destination)


def _write_constants_as_tensors(model: onnx.ModelProto) -> None:
    """Turn the plain numbers of each Constant into a tensor, which older optimizers need."""
    for node in store.nodes(model):
        if node.op_type != "Constant" or node.domain:
            continue
        for attribute in node.attribute:
            if dtype := _NUMBER_ATTRIBUTES.get(attribute.name):
                array = np.array(onnx.helper.get_attribute_value(attribute), dtype)
                tensor = onnx.numpy_helper.from_array(array)
                attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))


def _set_aside(model: onnx.ModelProto, folder: Path) -> dict[str, onnx.TensorProto]:
    """Turn the large weights that can be neither folded nor fused into inputs, and return them.

    That hides them from the optimizers, each of which copies a model several times. The rest of the
    external data is loaded.
    """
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


def _put_back(model: onnx.ModelProto, aside: dict[str, onnx.TensorProto]) -> None:
    """Undo `_set_aside`, without the weights that the optimized graph no longer reads."""
    graph = model.graph
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in aside:
            del graph.input[index]
    used = {name for node in store.nodes(model) for name in node.input}
    used |= {value.name for inner in store.graphs(graph) for value in inner.output}
    graph.initializer.extend(tensor for name, tensor in aside.items() if name in used)


def _foldable(graph: onnx.GraphProto) -> set[str]:
    """Name the inputs of the nodes that constant folding or BatchNorm fusion could replace."""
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

"""fp16, with float32 inputs and outputs, and float32 wherever fp16 lacks the range."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir
import onnx_ir.passes.common
from onnx import TensorProto, helper, numpy_helper

from onnxport.graph import store
from onnxport.precision.positions import MAX_CONSTANT_ELEMENTS, MOVING_OPS
from onnxport.precision.ranges import Range
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source

LARGEST = 65504 / 4
"""A quarter of fp16's maximum, to leave room for inputs with larger values than the samples."""
_SMALLEST = 1e-6
"""Here fp16 has only four bits left. A smaller epsilon in a division could round to zero."""


def out_of_range(source: Source, ranges: Mapping[str, Range]) -> frozenset[str]:
    """The nodes that read or write a tensor which fp16 cannot hold."""
    model = source.copy()
    magnitudes = {name: seen.largest for name, seen in ranges.items()}
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            values = np.abs(numpy_helper.to_array(tensor))
            magnitudes[tensor.name] = values.max(initial=0, where=np.isfinite(values))
    tiny = {name for name, top in magnitudes.items() if 0 < top < _SMALLEST}
    unfit = tiny | _kept_from_zero(model.graph, tiny)
    unfit |= {name for name, top in magnitudes.items() if top > LARGEST}
    return frozenset(node.name for node in model.graph.node if unfit & {*node.input, *node.output})


def _kept_from_zero(graph: onnx.GraphProto, epsilons: set[str]) -> set[str]:
    """The tensors that carry an epsilon to the division or logarithm that it protects.

    Their usual values fit fp16. But on a row of zeros they hold only the epsilon, which fp16 would
    turn into zero again, and `F.normalize` would give NaN.
    """
    guarded: set[str] = set()
    for node in graph.node:
        takes_epsilon = node.op_type in ("Add", "Clip", "Max") and epsilons & {*node.input}
        passes_it_on = node.op_type in MOVING_OPS | {"Sqrt"} and guarded & {*node.input}
        if takes_epsilon or passes_it_on:
            guarded.update(node.output)
    return guarded


def settings(source: Source, in_float32: frozenset[str]) -> list[Setting]:
    graph = source.model.graph
    always = in_float32 | _transposes_before_matmuls(graph) | _branches_without_weights(graph)
    return [Setting("fp16", lambda kept: _converted(source.copy(), kept | always))]


def _branches_without_weights(graph: onnx.GraphProto) -> set[str]:
    """The ranges of the tensors inside an If are not measured, and fp16 would save little here."""
    return {
        node.name
        for node in graph.node
        if node.op_type == "If"
        and WEIGHTED_OPS.isdisjoint(
            inner.op_type
            for a in node.attribute
            for body in store.graphs(a.g)
            for inner in body.node
        )
    }


def _transposes_before_matmuls(graph: onnx.GraphProto) -> set[str]:
    """In fp16, ONNX Runtime 1.32 fuses these with the MatMul, and then crashes as it loads."""
    weights = {tensor.name for tensor in graph.initializer}
    matmuls = [n for n in graph.node if n.op_type == "MatMul" and weights & set(n.input)]
    factors = {name for node in matmuls for name in node.input}
    return {n.name for n in graph.node if n.op_type == "Transpose" and n.output[0] in factors}


def _converted(model: onnx.ModelProto, kept: frozenset[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    original_nodes = {node.name for node in store.nodes(model)}
    _separate_constants(model.graph, kept)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = convert_float_to_float16(
            model, keep_io_types=True, disable_shape_infer=True, node_block_list=sorted(kept)
        )
    graph = onnx_ir.from_proto(model)
    _widen_what_kept_bodies_read(graph.graph, kept)
    _skip_round_trips(graph.graph, original_nodes)
    onnx_ir.passes.common.RemoveUnusedNodesPass()(graph)
    graph.graph.sort()
    return onnx_ir.to_proto(graph)


def _separate_constants(graph: onnx.GraphProto, kept: frozenset[str]) -> None:
    """Give the float32 nodes their own copy of each small constant that fp16 nodes read too.

    The converter would round it for all its readers.
    """
    in_half = {name for node in graph.node if node.name not in kept for name in node.input}
    shared = {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == TensorProto.FLOAT
        and tensor.name in in_half
        and math.prod(tensor.dims) <= MAX_CONSTANT_ELEMENTS
    }
    copied = set()
    for node in (node for node in graph.node if node.name in kept):
        for index, name in enumerate(node.input):
            if name in shared:
                node.input[index] = f"{name}/float32"
                copied.add(name)
    for name in sorted(copied):
        copy = graph.initializer.add()
        copy.CopyFrom(shared[name])
        copy.name = f"{name}/float32"


def _widen_what_kept_bodies_read(graph: onnx_ir.Graph, kept: frozenset[str]) -> None:
    """The converter leaves the bodies of a float32 If alone, though they read tensors in fp16."""
    widened: dict[onnx_ir.Value, onnx_ir.Value] = {}
    for outer in [node for node in graph if node.name in kept]:
        bodies = [
            a.as_graph() for a in outer.attributes.values() if a.type == onnx_ir.AttributeType.GRAPH
        ]
        for node in [node for body in bodies for node in body.all_nodes()]:
            for index, value in enumerate(node.inputs):
                if (
                    value is None
                    or value.graph is not graph
                    or value.dtype != onnx_ir.DataType.FLOAT16
                ):
                    continue
                if value not in widened:
                    cast = onnx_ir.node("Cast", [value], {"to": TensorProto.FLOAT})
                    cast.outputs[0].name = f"{value.name}/widened"
                    graph.append(cast)
                    widened[value] = cast.outputs[0]
                node.replace_input_with(index, widened[value])


def _skip_round_trips(graph: onnx_ir.Graph, original_nodes: set[str]) -> None:
    """Remove the casts to fp16 and back that the converter puts between two float32 nodes.

    They would overflow on just the values for which those nodes were kept in float32.
    """

    def casts_to(node: onnx_ir.Node | None, dtype: int) -> bool:
        is_added = node is not None and node.op_type == "Cast" and node.name not in original_nodes
        return is_added and node.attributes["to"].value == dtype  # type: ignore[union-attr]

    for node in list(graph):
        down = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if down and casts_to(node, TensorProto.FLOAT) and casts_to(down, TensorProto.FLOAT16):
            node.replace_input_with(0, down.inputs[0])
            node.op_type = "Identity"
            del node.attributes["to"]
            if not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(down.inputs[0])  # type: ignore[arg-type]


def rounding_each_tensor(converted: onnx.ModelProto) -> onnx.ModelProto:
    """Make the CPU provider round every tensor to fp16, as fp16 hardware does.

    Left alone, it computes a chain of fp16 nodes in float32, which hides their rounding errors.
    It must round the input of an operator that it has in fp16, such as Identity, and any graph
    output. So each fp16 tensor passes through an Identity and becomes an output.
    """
    model = onnx.shape_inference.infer_shapes(converted)
    graph = model.graph
    halves = {
        v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = f"{name}/unrounded"
                nodes.append(helper.make_node("Identity", [node.output[index]], [name]))
                graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT16, None))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model

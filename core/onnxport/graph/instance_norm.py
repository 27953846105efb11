"""Spells out instance and group normalization, with their statistics summed in float64.

ONNX Runtime adds up a whole group in float32. On noise the rounding errors cancel. On a scan with
a large even background they all go one way, and the result is off in its fourth digit.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto

from onnxport.graph import store
from onnxport.graph.dataflow import with_nodes_replaced
from onnxport.graph.node_writer import NodeWriter

_AXES_AS_INPUT = 18


def with_exact_statistics(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if the graph has no such node, or does not compute in float32."""
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    if types & {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}:
        return None
    replacements = {
        node.output[0]: _spelled_out(node, store.opset_of(model))
        for node in model.graph.node
        if node.op_type == "InstanceNormalization"
    }
    return with_nodes_replaced(model, replacements) if replacements else None


def _spelled_out(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    writer, (x, scale, bias) = NodeWriter(f"{node.output[0]}/exact"), node.input
    epsilon = next((given.f for given in node.attribute if given.name == "epsilon"), 1e-5)

    def mean(rows: str) -> str:
        wide = writer.cast(rows, np.float64)
        if opset >= _AXES_AS_INPUT:
            return writer.cast(writer.add("ReduceMean", wide, writer.constant([2])), np.float32)
        return writer.cast(writer.add("ReduceMean", wide, axes=[2]), np.float32)

    def column(values: str) -> str:
        return writer.add("Reshape", values, writer.constant([-1, 1]))

    rows = writer.add("Reshape", x, writer.constant([0, 0, -1]))
    centred = writer.add("Sub", rows, mean(rows))
    variance = mean(writer.add("Mul", centred, centred))
    deviation = writer.add(
        "Sqrt", writer.add("Add", variance, writer.constant(epsilon, np.float32))
    )
    scaled = writer.add("Mul", centred, writer.add("Div", column(scale), deviation))
    writer.add("Reshape", writer.add("Add", scaled, column(bias)), writer.add("Shape", x))
    return writer.ending_in(node.output[0])

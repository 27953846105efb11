"""Makes a maximum or a minimum pass NaN on, where the model asks whether it is NaN.

torch's does, so `isfinite(x.max())` is a usual test of a whole tensor. ONNX Runtime's skips NaN.
"""

from __future__ import annotations

import numpy as np
import onnx

from onnxport.graph.dataflow import producers_near, with_nodes_replaced
from onnxport.graph.node_writer import NodeWriter

_KEEP_NAN = {"Add", "Sub", "Mul", "Div", "Abs", "Neg", "Identity", "Reshape", "Squeeze"}
_MAX_STEPS = 4


def with_nan_in_extremes(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if the graph tests no maximum or minimum for NaN."""
    tested = {node.input[0] for node in model.graph.node if node.op_type == "IsNaN"}
    replacements = {
        node.output[0]: _passing_nan_on(node)
        for node in producers_near(model.graph, tested, _KEEP_NAN, _MAX_STEPS)
        if node.op_type in ("ReduceMax", "ReduceMin")
    }
    return with_nodes_replaced(model, replacements) if replacements else None


def _passing_nan_on(reduction: onnx.NodeProto) -> list[onnx.NodeProto]:
    writer = NodeWriter(f"{reduction.output[0]}/exact")
    values, *axes = reduction.input
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in reduction.attribute}
    extreme = writer.add(reduction.op_type, values, *axes, **settings)
    is_nan = writer.cast(writer.add("IsNaN", values), np.float32)
    has_nan = writer.cast(writer.add("ReduceMax", is_nan, *axes, **settings), np.bool_)
    # Zero divided by zero is a NaN of whichever float type the values have.
    zero = writer.add("Sub", extreme, extreme)
    writer.add("Where", has_nan, writer.add("Div", zero, zero), extreme)
    return writer.ending_in(reduction.output[0])

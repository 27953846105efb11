"""Spells out a Sigmoid whose logarithm is taken.

ONNX Runtime's Sigmoid is a polynomial with an absolute error near 1e-7, and is zero from -18 down.
That is harmless for a probability, and ruins `log(sigmoid(x) + eps)`.
"""

from __future__ import annotations

import onnx

from onnxport.graph.dataflow import producers_near, with_nodes_replaced
from onnxport.graph.node_writer import NodeWriter

_KEEP_SMALL_VALUES = {
    *("Add", "Mul", "Div", "Clip", "Max", "Cast", "Identity", "Reshape", "Transpose", "Squeeze"),
    *("Unsqueeze", "Slice", "Gather"),
}
_MAX_STEPS = 4
"""How many such nodes may lie between the two. A longer path runs through the network's body."""


def with_exact_sigmoids(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if the graph takes no logarithm of a Sigmoid."""
    sources = {node.input[0] for node in model.graph.node if node.op_type == "Log"}
    nodes = producers_near(model.graph, sources, _KEEP_SMALL_VALUES, _MAX_STEPS)
    replacements = {n.output[0]: _spelled_out(n) for n in nodes if n.op_type == "Sigmoid"}
    return with_nodes_replaced(model, replacements) if replacements else None


def _spelled_out(sigmoid: onnx.NodeProto) -> list[onnx.NodeProto]:
    """`exp(-softplus(-x))` needs no constant, so it suits every float type."""
    writer, value = NodeWriter(f"{sigmoid.output[0]}/exact"), sigmoid.input[0]
    for operator in ("Neg", "Softplus", "Neg", "Exp"):
        value = writer.add(operator, value)
    return writer.ending_in(sigmoid.output[0])

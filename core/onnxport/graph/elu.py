"""Spells out an ELU that a tiny input reaches as it is.

ONNX Runtime computes `exp(x) - 1` for Elu, Selu and Celu, which drops the digits of a small `x`.
Behind a bias or a norm no tensor is small throughout, so there the plain operator stays.
"""

from __future__ import annotations

import onnx
from onnx import helper

from onnxport.graph.dataflow import with_nodes_replaced
from onnxport.graph.node_writer import NodeWriter

_DEFAULTS = {
    "Elu": {"alpha": 1.0},
    "Celu": {"alpha": 1.0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
}
_SCALE_WITH_FIRST_INPUT = {
    *_DEFAULTS,
    *("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather"),
    *("Split", "Pad", "Neg", "Div", "Relu", "LeakyRelu", "PRelu", "Tanh", "MaxPool", "AveragePool"),
    *("GlobalAveragePool", "ReduceMean", "ReduceSum"),
}
_PRODUCTS = {"Mul", "MatMul", "Gemm", "Conv", "ConvTranspose"}
"""A third input of these is a bias."""
_SUMS = {"Add", "Sub", "Concat"}


def with_exact_elus(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if the graph has no such node."""
    # The dtype of each tensor that is tiny whenever the inputs are.
    tiny = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    replacements = {}
    for node in model.graph.node:
        if source := _tiny_source(node, tiny):
            tiny.update(dict.fromkeys(node.output, tiny[source]))
            if node.op_type in _DEFAULTS:
                replacements[node.output[0]] = _spelled_out(node, tiny[source])
    return with_nodes_replaced(model, replacements) if replacements else None


def _tiny_source(node: onnx.NodeProto, tiny: dict[str, int]) -> str | None:
    """The input that makes the node's outputs tiny, if there is one."""
    inputs = [name for name in node.input if name]
    sources = [name for name in inputs if name in tiny]
    if node.op_type in _PRODUCTS:
        is_tiny = bool(sources) and len(inputs) == 2
    elif node.op_type in _SUMS:
        is_tiny = sources == inputs
    else:
        is_tiny = node.op_type in _SCALE_WITH_FIRST_INPUT and inputs[0] in tiny
    return sources[0] if is_tiny else None


def _spelled_out(node: onnx.NodeProto, element_type: int) -> list[onnx.NodeProto]:
    """`tanh(x / 2) * (exp(x) + 1)` equals `exp(x) - 1`, and nothing in it cancels."""
    settings = _DEFAULTS[node.op_type] | {given.name: given.f for given in node.attribute}
    writer, x = NodeWriter(f"{node.output[0]}/exact"), node.input[0]

    def number(value: float) -> str:
        return writer.constant(value, helper.tensor_dtype_to_np_dtype(element_type))

    exponent = writer.add("Min", x, number(0))
    if node.op_type == "Celu":
        exponent = writer.add("Div", exponent, number(settings["alpha"]))
    tanh = writer.add("Tanh", writer.add("Mul", exponent, number(0.5)))
    expm1 = writer.add("Mul", tanh, writer.add("Add", writer.add("Exp", exponent), number(1)))
    elu = writer.add(
        "Add", writer.add("Relu", x), writer.add("Mul", expm1, number(settings["alpha"]))
    )
    if "gamma" in settings:
        writer.add("Mul", elu, number(settings["gamma"]))
    return writer.ending_in(node.output[0])

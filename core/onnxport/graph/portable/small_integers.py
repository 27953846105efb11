"""Computes in a wider type where ONNX Runtime has no kernel for booleans or small integers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, input_of
from onnxport.graph.rules import Rule, each_node

_BOOL = {ir.DataType.BOOL}
_WORDS = {*_BOOL, ir.DataType.INT16}
_SMALL = {*_WORDS, ir.DataType.INT8, ir.DataType.UINT8}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_POSITIONS = ("ArgMax", "ArgMin", "NonZero")

_LACKING: dict[str, set[ir.DataType]] = {
    **dict.fromkeys(("Abs", "Add", "Mul", "Sign", *_COMPARISONS), _BOOL),
    **dict.fromkeys(("ArgMax", "ArgMin", "Clip", "Max", "Min", "ReduceMax", "ReduceMin"), _WORDS),
    **dict.fromkeys(("TopK", "Where"), _WORDS),
    **dict.fromkeys(("Einsum", "EyeLike", "MatMul", "Neg", "Relu", "Trilu"), _SMALL),
    "NonZero": {ir.DataType.INT8, ir.DataType.INT16},
    "Pad": {ir.DataType.INT16},
}
"""By operator, the dtypes that it does not take."""


def _dtype_of(facts: Facts, node: ir.Node) -> ir.DataType | None:
    """Return the dtype that the node computes in."""
    if node.op_type == "EyeLike" and "dtype" in node.attributes:
        return ir.DataType(attributes_of(node)["dtype"])
    return facts.dtype(input_of(node, int(node.op_type == "Where")))


def _lacks_kernel(facts: Facts, node: ir.Node) -> bool:
    return _dtype_of(facts, node) in _LACKING[node.op_type]


def _in_int32(builder: Builder, node: ir.Node) -> list[Expr]:
    """Cast to int32 and back, which wraps around as the small type does."""
    small, operator = _dtype_of(builder.facts, node), node.op_type
    assert small is not None
    inputs = [builder.optional_input(position) for position in range(len(node.inputs))]
    for position, given in enumerate(inputs):
        is_condition = operator == "Where" and position == 0
        if given and builder.facts.dtype(given.value) in _SMALL and not is_condition:
            inputs[position] = given.to(np.int32)
    settings = attributes_of(node)
    if operator == "EyeLike":
        settings["dtype"] = int(ir.DataType.INT32)
    first, *rest = builder.add_with_outputs(
        operator, inputs, [np.int32, np.int64][: len(node.outputs)], **settings
    )
    keeps_dtype = operator not in (*_COMPARISONS, *_POSITIONS)
    return [first.to(small.numpy()) if keeps_dtype else first, *rest]


WIDENED = Rule(
    "computed in int32 what ONNX Runtime lacks for a smaller type",
    _LACKING,
    each_node(_in_int32),
    _lacks_kernel,
)

"""Writes RMS norms in the one standard form that ONNX Runtime fuses as it loads a file."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxport.fusing.patterns import ShapeOf, scalar, source_of
from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import attributes_of, constant, input_of, inputs_of, producer_of


def as_quotient(shape_of: ShapeOf, builder: Builder, node: ir.Node) -> Expr | None:
    """Write x * (1 / sqrt(mean(x ** 2) + epsilon)) as a division, with a ReduceMean."""
    for source, factor in (inputs_of(node), inputs_of(node)[::-1]):
        inverse = producer_of(factor, "Div", "Reciprocal")
        if inverse is None or (inverse.op_type == "Div" and scalar(inverse.inputs[0]) != 1):
            continue
        total = producer_of(source_of(inverse.inputs[-1], "Sqrt"), "Add")
        if total is None or (epsilon := scalar(total.inputs[1])) is None:
            continue
        square = producer_of(_averaged(total.inputs[0], len(shape_of(source))), "Pow")
        if square and square.inputs[0] is source and scalar(square.inputs[1]) == 2:
            x = Expr(builder, source, np.dtype(np.float32))
            return x / (x.op("Pow", 2).averaged(-1) + epsilon).op("Sqrt")
    return None


def _averaged(mean: ir.Value | None, rank: int) -> ir.Value | None:
    """Return what a value is the mean of over the last axis.

    Where a tensor might be empty, the export has written the mean as a sum over a sum of ones.
    """
    if (quotient := producer_of(mean, "Div")) is None:
        return _reduced(mean, "ReduceMean", rank)
    summed, cast = _reduced(quotient.inputs[0], "ReduceSum", rank), quotient.inputs[1]
    ones = producer_of(_reduced(source_of(cast, "Cast"), "ReduceSum", rank), "ConstantOfShape")
    if ones is None or source_of(ones.inputs[0], "Shape") is not summed:
        return None
    fill = ones.attributes.get_tensor("value")
    return summed if fill is not None and fill.numpy().item() == 1 else None


def _reduced(value: ir.Value | None, operator: str, rank: int) -> ir.Value | None:
    if (node := producer_of(value, operator)) is None or not node.attributes.get_int("keepdims", 1):
        return None
    axes = attributes_of(node).get("axes", constant(input_of(node, 1)))
    return node.inputs[0] if axes is not None and list(axes) in ([-1], [rank - 1]) else None

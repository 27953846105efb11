"""The rules that make a target round sizes and indices as torch does."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, as_written, attributes_of, constant, input_of, producer_of
from onnxport.graph.rules import Rule, each_node
from onnxport.size_analysis.resizes import OLDEST_OPSET, SCALES, SIZES, Resize

_FRACTIONS = 2**11
"""float32 holds every multiple of one in so many exactly, up to a size of 8192."""


def size_rules(python_floats: Collection[float]) -> list[Rule]:
    """Return the rules. `python_floats` are the numbers that the model was seen to give torch."""
    gathers = each_node(partial(_gathers, python_floats))
    return [
        Rule("wrote a nearest Resize as gathers", {"Resize"}, gathers, _is_torchs_nearest),
        Rule("kept the division of a size exact", {"Div"}, each_node(_division), _divides_sizes),
    ]


def _is_torchs_nearest(facts: Facts, node: ir.Node) -> bool:
    settings = attributes_of(node)
    return (
        settings.get("mode") == "nearest"
        and settings.get("nearest_mode") == "floor"
        and settings.get("coordinate_transformation_mode") == "asymmetric"
        and "axes" not in settings
        and facts.opset >= OLDEST_OPSET
    )


def _gathers(python_floats: Collection[float], builder: Builder, node: ir.Node) -> Expr | None:
    if input_of(node, SIZES) is not None and (rank := builder.facts.rank(node.inputs[0])):
        return Resize(node, rank, None).write_exact(builder)
    scales = constant(input_of(node, SCALES))
    if scales is None or (scales[:2] != 1).any() or (scales == 1).all():
        return None
    factors = tuple(as_written(scale, python_floats) for scale in scales.tolist())
    return Resize(node, len(factors), factors).write_exact(builder)


def _divides_sizes(facts: Facts, node: ir.Node) -> bool:
    are_sizes = all(_is_a_whole_number(facts, value) for value in node.inputs)
    is_float32 = facts.dtype(node.inputs[0]) == ir.DataType.FLOAT
    return are_sizes and is_float32 and facts.varies(node.outputs[0])


def _is_a_whole_number(facts: Facts, value: ir.Value | None) -> bool:
    if (number := constant(value)) is not None:
        return bool(number.size == 1 and number.item() > 0 and number.item() % 1 == 0)
    cast = producer_of(value, "Cast")
    is_cast_size = cast is not None and facts.dtype(cast.inputs[0]) == ir.DataType.INT64
    return is_cast_size and facts.shape(value) in ([], [1])


def _division(builder: Builder, node: ir.Node) -> Expr:
    """Write a division that is right even if a runtime multiplies by the reciprocal.

    That can miss the quotient's last bit. But the quotient's leading digits are few enough to be
    multiplied back exactly. The error then falls on the small remainder alone, and is lost when the
    two are added.
    """
    dividend, divisor = builder.input(0), builder.input(1)
    leading = (dividend / divisor * _FRACTIONS).op("Floor") / _FRACTIONS
    return leading + (dividend - leading * divisor) / divisor

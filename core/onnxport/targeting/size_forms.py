"""The forms that make a target round sizes and indices as torch does."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from onnxport.graph.facts import GraphFacts, attributes_of, input_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form
from onnxport.size_analysis.arithmetic import as_written
from onnxport.size_analysis.resizes import OLDEST_OPSET, Resize

_SCALES, _SIZES = 2, 3
_FRACTIONS = 2**11
"""float32 holds every multiple of one in so many exactly, up to a size of 8192."""


def size_forms(python_floats: Collection[float]) -> list[Form]:
    """`python_floats` are the numbers that the model was seen to pass to torch."""
    return [
        Form("wrote a nearest Resize as gathers", {"Resize": partial(_gathers, python_floats)}),
        Form("kept the division of a size exact", {"Div": _true_division}),
    ]


def _gathers(python_floats: Collection[float], builder: Builder, node: NodeProto) -> Value | None:
    facts, settings = builder.facts, attributes_of(node)
    is_torchs = settings.get("mode") == "nearest" and settings.get("nearest_mode") == "floor"
    is_torchs &= settings.get("coordinate_transformation_mode") == "asymmetric"
    scales = facts.constant(input_of(node, _SCALES))
    if not is_torchs or "axes" in settings or facts.opset < OLDEST_OPSET:
        return None
    if input_of(node, _SIZES) and (rank := facts.rank(node.input[0])):
        resize = Resize(node, rank, None)
    elif scales is not None and scales.size and (scales[:2] == 1).all() and (scales != 1).any():
        resize = Resize(
            node, len(scales), tuple(as_written(s, python_floats) for s in scales.tolist())
        )
    else:
        return None
    resize.write_gathers(builder)
    return builder.tensor(builder.nodes[-1].output[0])


def _true_division(builder: Builder, node: NodeProto) -> Value | None:
    """A runtime may multiply by the reciprocal, and so miss the quotient's last bit.

    The quotient's leading digits are few enough to be multiplied back exactly. The error then
    falls on the small remainder alone, and is lost when the two are added.
    """
    facts, (dividend, divisor) = builder.facts, map(builder.tensor, node.input)
    are_sizes = all(_is_a_whole_number(name, facts) for name in node.input)
    if dividend.dtype != np.float32 or not (are_sizes and facts.varies(node.output[0])):
        return None
    leading = (dividend / divisor * _FRACTIONS).op("Floor") / _FRACTIONS
    return leading + (dividend - leading * divisor) / divisor


def _is_a_whole_number(name: str, facts: GraphFacts) -> bool:
    if (constant := facts.constant(name)) is not None:
        return constant.size == 1 and constant.item() > 0 and constant.item() % 1 == 0
    node = facts.producers.get(name)
    is_cast = (
        node and node.op_type == "Cast" and facts.element_type(node.input[0]) == TensorProto.INT64
    )
    return bool(is_cast) and facts.shape(name) in ([], [1])

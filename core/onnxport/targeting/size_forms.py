"""The forms that make a target round sizes and indices as torch does."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from onnx import NodeProto

from onnxport.graph.facts import attributes_of, input_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form
from onnxport.size_analysis.arithmetic import as_written
from onnxport.size_analysis.resizes import OLDEST_OPSET, Resize

_SCALES, _SIZES = 2, 3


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
    """A runtime may multiply by the reciprocal of a constant, but not of what it must compute."""
    facts, (dividend, divisor) = builder.facts, map(builder.tensor, node.input)
    constant = facts.constant(divisor.name)
    if constant is None or constant.dtype.kind != "f" or not (constant > 0).all():
        return None
    if facts.shape(dividend.name) not in ([], [1]) or not facts.varies(dividend.name):
        return None
    return dividend / divisor.op("Max", dividend.op("Abs").op("Neg"))

"""Adding one value for each channel to a whole image, which a runtime may fuse wrongly."""

from __future__ import annotations

from onnx import NodeProto

from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form


def _expanded_first(builder: Builder, node: NodeProto) -> Value | None:
    shapes = [builder.facts.shape(name) or [] for name in node.input]
    is_flat = [set(shape[2:]) == {1} for shape in shapes]
    if len(shapes[0]) != len(shapes[1]) or sum(is_flat) != 1:
        return None
    if not all(map(builder.facts.varies, node.input)):
        return None
    flat, whole = map(builder.tensor, node.input if is_flat[0] else node.input[::-1])
    return whole + flat.op("Expand", whole.shape())


EXPANDED_FIRST = Form("expanded a summand to the image's size", {"Add": _expanded_first})

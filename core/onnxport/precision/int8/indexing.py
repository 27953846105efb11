"""Writes the pick of one position, as in `x[..., 0, 0]`, without a Gather.

OpenVINO moves the scales of an int8 tensor past the nodes that follow it. A Gather that drops an
axis leaves them on the wrong one, so the file then fails there, or silently gives other values.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx

from onnxport.graph.facts import GraphFacts, attributes_of
from onnxport.graph.portable.builder import END, Builder


def without_gather(
    node: onnx.NodeProto, facts: GraphFacts, forbidden: Collection[str]
) -> list[onnx.NodeProto]:
    """A Slice and a Squeeze for a Gather of one fixed position, and any other node as it is."""
    if node.op_type != "Gather" or node.domain or {"Slice", "Squeeze"} & set(forbidden):
        return [node]
    data, index = node.input
    is_activation = facts.varies(data) and facts.element_type(data) == onnx.TensorProto.FLOAT
    if not is_activation or facts.rank(index) != 0 or (start := facts.constant(index)) is None:
        return [node]
    builder, axis = Builder(node, facts), attributes_of(node).get("axis", 0)
    builder.tensor(data).sliced(axis, int(start), int(start) + 1 or END).squeezed(axis)
    return builder.ending_in(node.output[0])

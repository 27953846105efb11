"""The operators of ONNX Runtime that onnxport writes, which ONNX's own tools do not know."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from onnxport.graph import store

DOMAIN = "com.microsoft"
CACHED_ATTENTION = "GroupQueryAttention"
ATTENTION = "MultiHeadAttention"
ROTARY = "RotaryEmbedding"
PRODUCT, LOOKUP = "MatMulNBits", "GatherBlockQuantized"
BIAS_POSITION = 5
"""Which input of MultiHeadAttention is added to its scores."""

Shape = Sequence[int | None]


def is_fused(node: onnx.NodeProto) -> bool:
    """Tell whether this is one of these operators, with the inputs that onnxport gives it."""
    needed = {CACHED_ATTENTION: 7, ATTENTION: 3, ROTARY: 4}.get(node.op_type, 0)
    return node.domain == DOMAIN and 0 < needed == sum(map(bool, node.input[:needed]))


def is_choice_of_kernel(node: onnx.NodeProto) -> bool:
    """Tell whether this is an If whose first side is one fused node, which the other imitates."""
    sides = [attribute.g.node for attribute in node.attribute if attribute.name == "then_branch"]
    return any(len(nodes) == 1 and is_fused(nodes[0]) for nodes in sides)


def output_shapes(node: onnx.NodeProto, inputs: Sequence[Shape], total: int | None) -> list[Shape]:
    """Return the shapes of a fused node's outputs. `total` is the length of its new cache."""
    caches = inputs[3:5] if node.op_type == CACHED_ATTENTION else ()
    return [inputs[0], *((*cache[:2], total, cache[3]) for cache in caches)]


def declare_types(model: onnx.ModelProto) -> None:
    """Declare the fused nodes' outputs as float32, so that ONNX can infer the types behind them."""
    for graph in store.graphs(model.graph):
        returned = {value.name for value in graph.output}
        names = (name for node in filter(is_fused, graph.node) for name in node.output)
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in names
            if name not in returned
        )

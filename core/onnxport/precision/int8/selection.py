"""Chooses the nodes that compute in int8: the layers, and what lies between convolutions.

In float32, each node between two convolutions would need a conversion on both sides. The decoding
behind the last layers needs none, and stays in float32.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxport.graph.queries import Facts, attributes_of, has_more_outputs, inputs_of
from onnxport.precision.decoding import decoding_nodes
from onnxport.precision.int8.calibration import silu_of
from onnxport.precision.int8.equalizing import ChannelFlow
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.source import WEIGHTED_OPS

_ON_ONE_TENSOR = frozenset({"Relu", "Clip", "MaxPool", "Split", "Resize", *WEIGHTED_OPS})
"""Their further inputs are settings or weights."""
_ENDING_A_LAYER = ("Add", "Relu", "Clip", "MaxPool")


def data_of(node: ir.Node) -> list[ir.Value]:
    """Return the activations that a node reads, if it computes in int8."""
    return inputs_of(node)[: 1 if node.op_type in _ON_ONE_TENSOR else None]


def int8_nodes(
    facts: Facts, layers: Mapping[ir.Node, Weighted], flow: ChannelFlow
) -> list[ir.Node]:
    graph = facts.model.graph
    nodes, in_int8, decoding = [], set[ir.Value](), decoding_nodes(graph)
    for node in graph:
        if layer := layers.get(node):
            nodes.append(node)
            in_int8.update(node.outputs if layer.is_convolution else ())
        elif node.domain or in_int8.isdisjoint(data := data_of(node)):
            continue
        elif (product := silu_of(node)) and product.outputs[0] in flow.carried:
            nodes += [node, product]
            in_int8.update(product.outputs)
        elif all(map(facts.varies, data)) and _has_kernel(node, flow):
            ends_a_layer = node.op_type in _ENDING_A_LAYER and in_int8.issuperset(data)
            if ends_a_layer or node not in decoding:
                nodes.append(node)
                in_int8.update(node.outputs)
    return nodes


def _has_kernel(node: ir.Node, flow: ChannelFlow) -> bool:
    if node.op_type not in ("Split", "Resize"):
        return node.op_type in (*_ENDING_A_LAYER, "Concat") and not has_more_outputs(node)
    settings = attributes_of(node)
    crops = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    # If the channels' scales must be undone first, its input is in float32 already.
    return (
        node in flow.reading_carried and settings.get("mode", "nearest") == "nearest" and not crops
    )

"""Finds where a graph's layers end, and the decoding of their results begins.

There a detector turns bins into distances, adds its anchors, and joins pixels with probabilities.
That takes little time and has no weights to speak of, but it needs every digit.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxport.graph.queries import (
    ancestors,
    bodies_of,
    input_of,
    inputs_of,
    nodes_in,
    producer_of,
    reads_values,
    stored_tensor,
)
from onnxport.precision.source import WEIGHTED_OPS

_REARRANGING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


def is_expectation(node: ir.Node) -> bool:
    """Tell whether a node with weights only sums bins by their probabilities, as for a box."""
    value, bins = inputs_of(node)[0], stored_tensor(input_of(node, 1))
    while source := producer_of(value, *_REARRANGING):
        value = inputs_of(source)[0]
    is_one_vector = bins is not None and bins.size in bins.shape.numpy()
    return is_one_vector and producer_of(value, "Softmax") is not None


def decoding_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that are no layers, and whose values reach none."""
    results = (value for node in graph if _has_a_layer(node) for value in node.outputs)
    return set(graph).difference(ancestors(graph, results, reads_values))


def _has_a_layer(node: ir.Node) -> bool:
    inside = (inner for body in bodies_of(node) for inner in nodes_in(body))
    return any(n.op_type in WEIGHTED_OPS and not is_expectation(n) for n in (node, *inside))

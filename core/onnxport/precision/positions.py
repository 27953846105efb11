"""Finds the nodes that compute positions and indices, which fp16 must leave in float32.

fp16 counts exactly only up to 2048, and near 8000 its steps are 4 wide. That is a small error for
an activation, and a fatal one for an angle, a pixel or an index. Such values are found from both
ends: forward from where a size or an integer becomes a float, or where an input or a table holds
such large numbers, and backward from the operators that need every digit of their input.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import bodies_of, graphs_in, name_of
from onnxport.precision.source import FLOAT32, WEIGHTED_OPS
from onnxport.spec import Array

MOVING_OPS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze", "Where"}
)
"""These only move or pick values."""
_BOUNDING = frozenset(
    {"Sin", "Cos", "Tanh", "Sigmoid", "Softmax", "LayerNormalization", "InstanceNormalization"}
    | {"GroupNormalization", "RMSNormalization", "GridSample", "RoiAlign", "Resize"}
)
"""What these return is no position, whatever they read."""
_EXACT_INPUTS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Floor", "Ceil", "Round"), (0,)),
    "Mod": (0, 1),
    "Range": (0, 1, 2),
    "GridSample": (1,),
    "AffineGrid": (0,),
    "RoiAlign": (1,),
    "Resize": (1, 2),
}
"""The inputs of each operator in which a small relative error changes the result altogether."""
_WIDE_INTEGERS = frozenset(
    {ir.DataType.INT16, ir.DataType.INT32, ir.DataType.INT64}
    | {ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64}
)
_INTEGERS = _WIDE_INTEGERS | {ir.DataType.INT8, ir.DataType.UINT8}
_EXACT_UP_TO = 2048
_BOUNDED = 32
"""Once it is mixed with activations, a value below this is one of them. fp16 rounds it by 0.01."""
_MAX_COORDINATES = 4
"""A matrix this thin is an outer product or a geometric transform, and no layer."""
MAX_CONSTANT_ELEMENTS = 2**14
"""A larger table is an embedding, and what is read from it is an activation."""


@dataclass
class Range:
    """The lowest and the highest finite value that a tensor has held. It spans 0."""

    low: float = 0.0
    high: float = 0.0

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    def add(self, values: Array) -> None:
        if not np.isfinite(values.min(initial=0) + values.max(initial=0)):
            values = values[np.isfinite(values)]
        self.low = min(self.low, float(values.min(initial=0)))
        self.high = max(self.high, float(values.max(initial=0)))


def position_nodes(graph: ir.Graph, ranges: Mapping[ir.Value, Range]) -> frozenset[str]:
    """Name the nodes that make or read a position or an index."""
    readers, constants = _follow_positions(graph, ranges)
    needed = [value for node in readers for value in _floats(node.inputs) if value in constants]
    for node in _bodies_first(graph):
        if inputs := _exact_inputs(node):
            readers.append(node)
            needed += inputs
    return frozenset(map(name_of, (*readers, *_producers_after_layers(graph, needed))))


def is_small_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size <= MAX_CONSTANT_ELEMENTS


def _follow_positions(
    graph: ir.Graph, ranges: Mapping[ir.Value, Range]
) -> tuple[list[ir.Node], set[ir.Value]]:
    """Return the nodes that positions flow through, and the values that come from constants."""
    constants = {
        v for g in graphs_in(graph) for v in g.initializers.values() if is_small_constant(v)
    }
    large = {value for value, seen in ranges.items() if seen.high > _EXACT_UP_TO}
    positions = large.intersection(graph.inputs)
    masks: set[ir.Value] = set()
    nodes = []
    for node in _bodies_first(graph):
        inputs, outputs = set(_sources(node)), _floats(node.outputs)
        is_constant = inputs <= constants and not _is_layer(node)
        if _starts_a_position(node, masks) or (is_constant and large.intersection(outputs)):
            nodes.append(node)
            positions.update(outputs)
        elif node.op_type == "Cast" and not inputs:
            masks.update(outputs)
        elif inputs & positions and not _is_layer(node):
            nodes.append(node)
            is_pure = inputs <= positions | constants | masks
            positions.update(
                value
                for value in outputs
                if node.op_type not in _BOUNDING
                and (is_pure or value not in ranges or ranges[value].largest > _BOUNDED)
            )
        elif is_constant:
            constants.update(outputs)
        elif inputs <= masks | constants and node.op_type in MOVING_OPS:
            masks.update(outputs)
    return nodes, constants


def _exact_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of which a node needs every digit."""
    if node.op_type == "Cast" and node.outputs[0].dtype in _INTEGERS:
        return _floats(node.inputs)
    positions = _EXACT_INPUTS.get(node.op_type, ())
    values = _floats(value for position, value in enumerate(node.inputs) if position in positions)
    # The constant scales of a Resize stay in float32 anyway.
    return [value for value in values if node.op_type != "Resize" or not value.is_initializer()]


def _producers_after_layers(graph: ir.Graph, values: list[ir.Value]) -> list[ir.Node]:
    """Return the nodes that these values come from, back to the nearest layers."""
    needed, nodes = set(values), []
    for node in reversed(list(_bodies_first(graph))):
        if needed.intersection(node.outputs) and not _is_layer(node):
            nodes.append(node)
            needed.update(_sources(node))
    return nodes


def _starts_a_position(node: ir.Node, masks: set[ir.Value]) -> bool:
    if not _floats(node.outputs):
        return False
    if node.op_type == "Cast":
        return node.inputs[0] is not None and node.inputs[0].dtype in _WIDE_INTEGERS
    is_count = node.op_type in ("CumSum", "ReduceSum") and node.inputs[0] in masks
    return is_count or node.op_type == "Range"


def _is_layer(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type in WEIGHTED_OPS
    stored = [value.const_value for value in node.inputs[:2] if value is not None]
    shapes = [tensor.shape.numpy() for tensor in stored if tensor is not None]
    return any(min(shape[-2:]) > _MAX_COORDINATES for shape in shapes)


def _bodies_first(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield every node, with each If or Loop behind the nodes of its bodies."""
    for node in graph:
        for body in bodies_of(node):
            yield from _bodies_first(body)
        yield node


def _sources(node: ir.Node) -> list[ir.Value]:
    """Return the floats that a node's outputs come from: its inputs, and what its bodies give."""
    return _floats((*node.inputs, *(value for body in bodies_of(node) for value in body.outputs)))


def _floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.type == FLOAT32]

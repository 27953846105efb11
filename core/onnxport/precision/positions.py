"""Finds the nodes that compute positions and indices, which fp16 must leave in float32.

fp16 counts exactly only up to 2048, and near 8000 its steps are 4 wide. That is a small error for
an activation, and a fatal one for an angle, a pixel or an index. Such values are found from both
ends: forward from where a size or an integer becomes a float, or where an input or a table holds
such large numbers, and backward from the operators that need every digit of their input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import onnx
from onnx import NodeProto, TensorProto

from onnxport.precision.ranges import Range
from onnxport.precision.source import WEIGHTED_OPS

MOVING_OPS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze", "Where"}
)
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
    {TensorProto.INT16, TensorProto.INT32, TensorProto.INT64}
    | {TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64}
)
_INTEGERS = _WIDE_INTEGERS | {TensorProto.INT8, TensorProto.UINT8}
_EXACT_UP_TO = 2048
_BOUNDED = 32
"""Once it is mixed with activations, a value below this is one of them. fp16 rounds it by 0.01."""
_MAX_COORDINATES = 4
"""A matrix this thin is an outer product or a geometric transform, and no layer."""
MAX_CONSTANT_ELEMENTS = 2**14
"""A larger table is an embedding, and what is read from it is an activation."""


def position_nodes(graph: onnx.GraphProto, ranges: Mapping[str, Range]) -> frozenset[str]:
    flow = _Flow(graph)
    readers, constants = flow.from_sizes_and_integers(ranges)
    needed = [name for node in readers for name in node.input if name in constants]
    for node in graph.node:
        if inputs := flow.exact_inputs(node):
            readers.append(node)
            needed += inputs
    return frozenset(node.name for node in (*readers, *flow.producers_of(needed)))


class _Flow:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {
            value.name: value.type.tensor_type.elem_type
            for value in (*graph.input, *graph.value_info, *graph.output)
        } | {name: tensor.data_type for name, tensor in self._weights.items()}

    def from_sizes_and_integers(
        self, ranges: Mapping[str, Range]
    ) -> tuple[list[NodeProto], set[str]]:
        """The nodes that make or read a position, and the tensors that come from constants only."""
        constants = {
            name
            for name, tensor in self._weights.items()
            if math.prod(tensor.dims) <= MAX_CONSTANT_ELEMENTS
        }
        large = {name for name, seen in ranges.items() if seen.high > _EXACT_UP_TO}
        positions = large & {value.name for value in self._graph.input}
        masks: set[str] = set()
        nodes = []
        for node in self._graph.node:
            inputs, outputs = set(self._floats(node.input)), self._floats(node.output)
            is_constant = inputs <= constants and not self._is_layer(node)
            if self._starts_a_position(node, masks) or (is_constant and large & {*outputs}):
                nodes.append(node)
                positions.update(outputs)
            elif node.op_type == "Cast" and not inputs:
                masks.update(outputs)
            elif inputs & positions and not self._is_layer(node):
                nodes.append(node)
                is_pure = inputs <= positions | constants | masks
                positions.update(
                    name
                    for name in outputs
                    if node.op_type not in _BOUNDING
                    and (is_pure or name not in ranges or ranges[name].largest > _BOUNDED)
                )
            elif is_constant:
                constants.update(outputs)
            elif inputs <= masks | constants and node.op_type in MOVING_OPS:
                masks.update(outputs)
        return nodes, constants

    def exact_inputs(self, node: NodeProto) -> list[str]:
        if node.op_type == "Cast" and self._types.get(node.output[0]) in _INTEGERS:
            return self._floats(node.input)
        indices = _EXACT_INPUTS.get(node.op_type, ())
        names = self._floats([name for i, name in enumerate(node.input) if i in indices])
        # The converter already leaves the constant scales of a Resize in float32.
        return [name for name in names if node.op_type != "Resize" or name not in self._weights]

    def producers_of(self, names: list[str]) -> list[NodeProto]:
        """The nodes that these tensors come from, back to the nearest layers."""
        needed, nodes = set(names), []
        for node in reversed(self._graph.node):
            if needed.intersection(node.output) and not self._is_layer(node):
                nodes.append(node)
                needed.update(self._floats(node.input))
        return nodes

    def _starts_a_position(self, node: NodeProto, masks: set[str]) -> bool:
        if not self._floats(node.output):
            return False
        if node.op_type == "Cast":
            return self._types.get(node.input[0]) in _WIDE_INTEGERS
        is_count = node.op_type in ("CumSum", "ReduceSum") and node.input[0] in masks
        return is_count or node.op_type == "Range"

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in ("MatMul", "Gemm"):
            return node.op_type in WEIGHTED_OPS
        matrices = [self._weights[name] for name in node.input[:2] if name in self._weights]
        return any(min(matrix.dims[-2:]) > _MAX_COORDINATES for matrix in matrices)

    def _floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._types.get(name) == TensorProto.FLOAT]

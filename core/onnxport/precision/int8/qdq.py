"""Writes QuantizeLinear and DequantizeLinear around the nodes that are to compute in int8.

Runtimes recognize a node between such pairs, and run it with an int8 kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, constant, inputs_of, name_of
from onnxport.graph.rules import Rule, each_node
from onnxport.precision.int8.calibration import ACTIVATIONS, only_reader
from onnxport.precision.int8.selection import data_of
from onnxport.precision.int8.sharing import PICKING, shared_ranges
from onnxport.precision.source import add_initializer, interpose, named_node
from onnxport.spec import Array

_FLOAT_RESULTS = ("Gemm", "MatMul")
"""Runtimes let these take int8 and give float32."""
_SMALLEST_RANGE = 1e-12


@dataclass(frozen=True)
class Int8Weights:
    """The rounded weights of one layer."""

    integers: ir.TensorProtocol
    steps: Array
    zeros: Array
    axis: int
    """The weight's axis that has an entry in `steps` and `zeros` for each index."""
    bias: Array
    """In float32, with what the rounding takes from the mean of each output."""
    is_padded: bool = False
    """Whether `integers` has a further input channel, of zeros."""
    is_only_stored: bool = False
    """Whether the layer computes in float32, on weights that are converted as the file loads."""


def qdq_rule(
    chosen: Collection[str],
    ranges: Mapping[str, tuple[float, float]],
    weights: Mapping[str, Int8Weights],
    symmetric: bool,
) -> Rule:
    """Return the rule that makes the named nodes compute in int8."""

    def rewrite(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
        writer = _Writer(facts.model.graph, shared_ranges(nodes, ranges), weights, symmetric)
        for node in nodes:
            follower = only_reader(node.outputs[0])
            if follower and follower.op_type in ACTIVATIONS and follower.name in chosen:
                writer.quantize(node, name_of(follower.outputs[0]))
            else:
                writer.quantize(node, None)
        return True

    return Rule("computed in int8", None, rewrite, lambda _, node: node.name in chosen)


@dataclass
class _Writer:
    graph: ir.Graph
    ranges: dict[str, tuple[float, float]]
    weights: Mapping[str, Int8Weights]
    symmetric: bool
    _rounded: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For each tensor that has been through a pair, the result."""

    def quantize(self, node: ir.Node, activated: str | None) -> None:
        """Put pairs around a node. `activated` is the output of a ReLU that alone reads it."""
        weights, read = self.weights.get(name_of(node)), name_of(inputs_of(node)[0])
        if weights and weights.is_only_stored:
            return self._read_as_floats(node, weights)
        for position, value in enumerate(inputs_of(node)[:1] if weights else data_of(node)):
            if value not in self._rounded:
                pair = self._pair(value)
                node.prepend(pair)
                self._rounded[value] = pair[-1].outputs[0]
            node.replace_input_with(position, self._rounded[value])
        if weights:
            self._read_int8_weights(node, weights, self._step_and_zero(read)[0])
        if node.op_type in _FLOAT_RESULTS:
            return
        for output in filter(name_of, node.outputs):
            # Unsigned integers start at 0, so the conversion after a ReLU is the ReLU.
            if self.symmetric or not activated:
                name = name_of(output)
                if activated and node.op_type not in PICKING:
                    self.ranges[name] = self.ranges[activated]
                output = interpose(output, f"{name}/exact", self._pair)
                self._measure_integers(output)
            self._rounded[output] = output

    def _measure_integers(self, rounded: ir.Value) -> None:
        """Take a tensor's shape from its integers, so that no runtime converts it only for that."""
        for reader in rounded.consumers():
            if reader.op_type == "Shape" and (pair := rounded.producer()):
                reader.replace_input_with(0, pair.inputs[0])

    def _pair(self, value: ir.Value) -> list[ir.Node]:
        name = name_of(value)
        step, zero = self._step_and_zero(name)
        scaling = [self._store(f"{name}/step", step), self._store(f"{name}/zero", zero)]
        down = named_node("QuantizeLinear", [value, *scaling], f"{name}/int8")
        return [down, named_node("DequantizeLinear", [*down.outputs, *scaling], f"{name}/rounded")]

    def _read_int8_weights(self, node: ir.Node, weights: Int8Weights, input_step: Array) -> None:
        dequantized = partial(self._dequantized, node)
        weight = dequantized(
            "weight", weights.axis, int8=weights.integers, step=weights.steps, zero=weights.zeros
        )
        node.replace_input_with(1, weight)
        if weights.is_padded:
            self._add_a_channel(node)
        if node.op_type == "MatMul":
            return
        if self.symmetric:
            # This is for TensorRT, which dequantizes no int32.
            bias = self._store(f"{node.name}/bias", weights.bias)
        else:
            steps = weights.steps * input_step
            whole = np.rint(weights.bias.astype(np.float64) / steps).clip(-(2**31), 2**31 - 1)
            bias = dequantized("bias", 0, int32=whole.astype(np.int32), step=steps)
        node.resize_inputs(3)
        node.replace_input_with(2, bias)

    def _read_as_floats(self, node: ir.Node, weights: Int8Weights) -> None:
        # Runtimes fold these two into a constant, and would run a DequantizeLinear on each call.
        name = f"{node.name}/weight"
        integers = self._store(f"{name}/int8", weights.integers)
        steps = self._store(f"{name}/step", np.expand_dims(weights.steps, 1 - weights.axis))
        cast = named_node("Cast", [integers], f"{name}/whole", to=int(ir.DataType.FLOAT))
        product = named_node("Mul", [*cast.outputs, steps], name)
        node.prepend([cast, product])
        node.replace_input_with(1, product.outputs[0])
        if node.op_type == "Gemm":
            node.resize_inputs(3)
            node.replace_input_with(2, self._store(f"{node.name}/bias", weights.bias))

    def _add_a_channel(self, node: ir.Node) -> None:
        pair = inputs_of(node)[0].producer()
        assert pair is not None
        (integers, *scaling), name = inputs_of(pair), f"{node.name}/padded"
        pads = self._store(f"{name}/pads", np.array([0, 0, 0, 0, 0, 1, 0, 0], np.int64))
        pad = named_node("Pad", [integers, pads], f"{name}/int8")
        padded = named_node("DequantizeLinear", [*pad.outputs, *scaling], name)
        node.prepend([pad, padded])
        node.replace_input_with(0, padded.outputs[0])

    def _dequantized(
        self, reader: ir.Node, role: str, axis: int, **stored: ir.TensorProtocol | Array
    ) -> ir.Value:
        """Store the inputs of a DequantizeLinear, put it before `reader`, and return its result."""
        name = f"{reader.name}/{role}"
        inputs = [self._store(f"{name}/{part}", tensor) for part, tensor in stored.items()]
        node = named_node("DequantizeLinear", inputs, name, axis=axis)
        reader.prepend(node)
        return node.outputs[0]

    def _store(self, name: str, tensor: ir.TensorProtocol | Array) -> ir.Value:
        return add_initializer(self.graph, name, tensor)

    def _step_and_zero(self, tensor: str) -> tuple[Array, Array]:
        low, high = self.ranges[tensor]
        if self.symmetric:
            step = max(-low, high, _SMALLEST_RANGE) / 127
            return np.array(step, np.float32), np.array(0, np.int8)
        step = max(high - low, _SMALLEST_RANGE) / 255
        return np.array(step, np.float32), np.array(round(-low / step), np.uint8)


def _picks_one_position(facts: Facts, gather: ir.Node) -> bool:
    data, index = gather.inputs
    is_activation = facts.varies(data) and facts.dtype(data) == ir.DataType.FLOAT
    is_fixed = facts.rank(index) == 0 and constant(index) is not None
    return is_activation and is_fixed and gather.graph is facts.model.graph


def _as_slice(builder: Builder, gather: ir.Node) -> Expr:
    start, axis = int(np.asarray(constant(gather.inputs[1]))), attributes_of(gather).get("axis", 0)
    return builder.input(0).sliced(axis, start, start + 1 or END).squeezed(axis)


WITHOUT_GATHER = Rule(
    "wrote the pick of one position as a slice",
    {"Gather"},
    each_node(_as_slice),
    _picks_one_position,
)
"""Writes `x[..., 0, 0]` with Slice and Squeeze.

OpenVINO moves the scales of an int8 tensor past the nodes that follow it. A Gather that drops an
axis leaves them on the wrong one, so the file then fails there, or silently gives other values.
"""

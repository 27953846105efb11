"""Writes a graph with QuantizeLinear and DequantizeLinear around the chosen nodes.

Runtimes recognize a node between such pairs, and run it with an int8 kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxport.graph.dataflow import inputs_read
from onnxport.precision.int8.stored_weights import StoredWeights
from onnxport.spec import Array

FLOAT_RESULTS = ("Gemm", "MatMul")
"""Runtimes let these take int8 and give float32."""
_ACTIVATIONS = ("Relu", "Clip")
_SAME_STEPS = ("MaxPool",)
"""These only pick among their inputs, so with equal steps on both sides they need no conversion."""
_SMALLEST_RANGE = 1e-12


@dataclass
class QdqWriter:
    ranges: Mapping[str, tuple[float, float]]
    weights: StoredWeights
    symmetric: bool
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)
    _rounded: dict[str, str] = field(default_factory=dict)
    """For each tensor that has been through a pair, the name of the result."""
    _ends: dict[str, tuple[float, float]] = field(default_factory=dict)

    def write(
        self, nodes: Collection[onnx.NodeProto], chosen: Collection[str], outputs: Collection[str]
    ) -> None:
        """The nodes named in `chosen` compute in int8. `outputs` are those of the graph."""
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in nodes:
            for name in inputs_read(node):
                readers.setdefault(name, []).append(node)
        for original in nodes:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if node.name not in chosen:
                self._add(node, self.weights.in_float(node))
                continue
            output, followers = node.output[0], readers.get(node.output[0], [])
            is_fused = output not in outputs and _only_activation(followers, chosen)
            self._add_in_int8(node, followers[0].output[0] if is_fused else None)

    def _add_in_int8(self, node: onnx.NodeProto, activated: str | None) -> None:
        """`activated` is the output of a ReLU that alone reads this node."""
        source, output = node.input[0], node.output[0]
        count = 1 if node.op_type in _ACTIVATIONS or node.name in self.weights else len(node.input)
        node.input[:count] = [self._as_rounded(name) for name in node.input[:count]]
        step = self._step_and_zero(source)[0] if node.name in self.weights else None
        before = [] if step is None else self.weights.in_int8(node, step, self.symmetric)
        self._add(node, before)
        if node.op_type in FLOAT_RESULTS:
            return
        if activated and not self.symmetric:
            # The range of unsigned integers starts at 0, so the conversion is the ReLU.
            self._rounded[output] = output
            return
        picks = node.op_type in _SAME_STEPS
        self._ends[output] = self._range(source if picks else activated or output)
        node.output[0] = f"{output}/exact"
        self._add_pair(node.output[0], output, output)

    def _add(self, node: onnx.NodeProto, before: list[onnx.NodeProto | onnx.TensorProto]) -> None:
        self.nodes += [part for part in (*before, node) if isinstance(part, onnx.NodeProto)]
        self.constants += [part for part in before if isinstance(part, onnx.TensorProto)]

    def _as_rounded(self, name: str) -> str:
        if name not in self._rounded:
            self._add_pair(name, name, f"{name}/rounded")
        return self._rounded[name]

    def _add_pair(self, source: str, tensor: str, result: str) -> None:
        names, integers = [f"{tensor}/step", f"{tensor}/zero"], f"{tensor}/int8"
        self.constants += map(numpy_helper.from_array, self._step_and_zero(tensor), names)
        self.nodes += [
            helper.make_node("QuantizeLinear", [source, *names], [integers], f"{tensor}/Q"),
            helper.make_node("DequantizeLinear", [integers, *names], [result], f"{tensor}/DQ"),
        ]
        self._rounded[tensor] = result

    def _range(self, tensor: str) -> tuple[float, float]:
        return self._ends.get(tensor) or self.ranges[tensor]

    def _step_and_zero(self, tensor: str) -> tuple[Array, Array]:
        low, high = self._range(tensor)
        if self.symmetric:
            step = max(-low, high, _SMALLEST_RANGE) / 127
            return np.array(step, np.float32), np.array(0, np.int8)
        step = max(high - low, _SMALLEST_RANGE) / 255
        return np.array(step, np.float32), np.array(round(-low / step), np.uint8)


def _only_activation(readers: list[onnx.NodeProto], chosen: Collection[str]) -> bool:
    return len(readers) == 1 and readers[0].op_type in _ACTIVATIONS and readers[0].name in chosen

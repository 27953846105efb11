"""Rewrites the graph so that it computes on scaled channels, and gives the same results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxport.graph.facts import GraphFacts, input_of
from onnxport.precision.int8.bounds import Bounds
from onnxport.precision.int8.channel_flow import ChannelFlow, Channels
from onnxport.precision.int8.weighted import Weighted
from onnxport.spec import Array


@dataclass(frozen=True)
class ScaledLayer:
    """Its weights take the inputs' scales out, and put those of the outputs in."""

    layer: Weighted
    input_scales: Array
    output_scales: Array

    def matrices(self, facts: GraphFacts) -> Array:
        rows = self.output_scales.reshape(self.layer.groups, -1, 1)
        return self.layer.matrices(facts) * self.layer.per_column(self.input_scales) / rows

    def bias(self, facts: GraphFacts) -> Array:
        stored = facts.constant(self.layer.bias)
        return np.zeros_like(self.output_scales) if stored is None else stored / self.output_scales


@dataclass
class Equalized:
    """A scaled tensor has a name of its own. The layers' nodes still name their old weights."""

    scales: Array
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    factors: list[onnx.TensorProto] = field(default_factory=list)
    """The constants of the multiplications that were added."""
    layers: dict[str, ScaledLayer] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    in_float: dict[str, list[onnx.NodeProto]] = field(default_factory=dict)
    """What takes the place of a capped ReLU that stays in float32."""

    @classmethod
    def of(
        cls,
        graph: onnx.GraphProto,
        layers: Mapping[str, Weighted],
        flow: ChannelFlow,
        scales: Array,
        bounds: Bounds,
    ) -> Equalized:
        result = cls(scales)
        for (name, _), ends in bounds.items():
            result.ranges[name] = float(ends.min()), float(ends.max())
        for name, channels in flow.scaled_tensors():
            ends = bounds[name, channels.axis] / scales[channels.ids]
            result.ranges[result._name(name, channels)] = float(ends.min()), float(ends.max())
        for node in graph.node:
            result._add(node, layers.get(node.name), flow)
        return result

    def _add(self, original: onnx.NodeProto, layer: Weighted | None, flow: ChannelFlow) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        output = node.output[0]
        made = flow.carried.get(output)
        if layer:
            plain, read = node.input[0], flow.read_by(layer)
            node.input[0] = self._name(plain, read)
            if (plain, read.axis) in flow.entering:
                self._multiply(plain, 1 / self.scales[read.ids], read.axis, node.input[0])
            rows = self.scales[made.ids] if made else np.ones(layer.outputs, np.float32)
            self.layers[node.name] = ScaledLayer(layer, self.scales[read.ids], rows)
        elif node.name in flow.passing:
            node.input[:] = [self._name(name, flow.carried.get(name)) for name in original.input]
        self.nodes.append(node)
        if made:
            node.output[0] = self._name(output, made)
            if node.op_type == "Clip" and input_of(node, 2) and node.output[0] != output:
                self._cap_each_channel(node, made)
            if output in flow.read_plainly:
                self._multiply(node.output[0], self.scales[made.ids], made.axis, output)

    def _name(self, plain: str, channels: Channels | None) -> str:
        if channels is None or (self.scales[channels.ids] == 1).all():
            return plain
        return f"{plain}/scaled{channels.axis}"

    def _cap_each_channel(self, clip: onnx.NodeProto, channels: Channels) -> None:
        """In int8 the plain cap will do, since the range ends there. In float32 it is scaled."""
        factors = self._stored(f"{clip.name}/factors", 1 / self.scales[channels.ids], channels.axis)
        caps, rectified = f"{clip.name}/caps", f"{clip.name}/rectified"
        self.in_float[clip.name] = [
            helper.make_node("Mul", [clip.input[2], factors], [caps], caps),
            helper.make_node("Relu", clip.input[:1], [rectified], rectified),
            helper.make_node("Min", [rectified, caps], clip.output, clip.name),
        ]

    def _multiply(self, source: str, factors: Array, axis: int, result: str) -> None:
        name = f"{result}/factors"
        if source != result and all(tensor.name != name for tensor in self.factors):
            inputs = [source, self._stored(name, factors, axis)]
            self.nodes.append(helper.make_node("Mul", inputs, [result], f"{result}/Mul"))

    def _stored(self, name: str, factors: Array, axis: int) -> str:
        later_axes = -axis - 1
        self.factors.append(numpy_helper.from_array(factors.reshape(-1, *[1] * later_axes), name))
        return name

"""Which channels of which tensors must share a scale, if the graph is to compute the same.

A convolution can give each output channel any scale, and take any on each input channel. ReLU and
pooling pass a positive scale through. A sum needs the same scale on both sides, so all the tensors
of a residual stream share theirs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxport.graph.dataflow import inputs_read
from onnxport.graph.facts import GraphFacts, attributes_of, input_of
from onnxport.precision.int8.weighted import Weighted
from onnxport.spec import Array

_ELEMENTWISE = {"Relu", "LeakyRelu", "Identity"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}


@dataclass(frozen=True)
class Channels:
    axis: int
    """Counted from the end."""
    ids: Array
    """For each channel, the number of its scale."""


@dataclass
class ChannelFlow:
    carried: dict[str, Channels] = field(default_factory=dict)
    """The tensors that are computed in scaled form."""
    entering: dict[tuple[str, int], Channels] = field(default_factory=dict)
    """By name and axis, those that a multiplication must scale before a layer reads them."""
    passing: set[str] = field(default_factory=set)
    """The nodes without weights that take scaled inputs."""
    read_plainly: set[str] = field(default_factory=set)
    """The tensors that something needs without a scale."""
    count: int = 0
    _parents: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls, graph: onnx.GraphProto, layers: Mapping[str, Weighted], facts: GraphFacts
    ) -> ChannelFlow:
        flow = cls(read_plainly={value.name for value in graph.output})
        for node in graph.node:
            if layer := layers.get(node.name):
                flow._add_layer(layer)
            elif passed := flow._passed_through(node, facts):
                flow.carried[node.output[0]] = passed
                flow.passing.add(node.name)
            else:
                flow.read_plainly.update(inputs_read(node))
        for _, channels in flow.scaled_tensors():
            channels.ids[:] = list(map(flow._root, channels.ids.tolist()))
        return flow

    def scaled_tensors(self) -> list[tuple[str, Channels]]:
        entering = [(name, channels) for (name, _), channels in self.entering.items()]
        return [*self.carried.items(), *entering]

    def at_borders(self) -> list[Channels]:
        """Those whose scales take a multiplication."""
        leaving = [channels for name, channels in self.carried.items() if name in self.read_plainly]
        return [*leaving, *self.entering.values()]

    def read_by(self, layer: Weighted) -> Channels:
        name = layer.node.input[0]
        return self.entering.get((name, layer.channel_axis)) or self.carried[name]

    def _add_layer(self, layer: Weighted) -> None:
        name, axis = layer.node.input[0], layer.channel_axis
        is_carried = name in self.carried and self.carried[name].axis == axis
        if not is_carried and (name, axis) not in self.entering:
            self.entering[name, axis] = self._new(axis, layer.channels)
            self.read_plainly.add(name)
        # A matrix product gives float32, so its output gains nothing from a scale.
        if layer.is_convolution:
            self.carried[layer.node.output[0]] = self._new(axis, layer.outputs)

    def _passed_through(self, node: onnx.NodeProto, facts: GraphFacts) -> Channels | None:
        if node.domain or not node.input or any(node.output[1:]):
            return None
        if not (first := self.carried.get(node.input[0])):
            return None
        kind, shape = node.op_type, facts.shape(node.input[0]) or []
        if kind in _ELEMENTWISE or _is_capped_relu(node, facts):
            return first
        if kind in _POOLS or (kind == "Resize" and _keeps_channels(node, first, facts)):
            return first if first.axis < -1 else None
        if kind == "Flatten" and attributes_of(node).get("axis", 1) == 1:
            return Channels(-1, first.ids) if set(shape[2:]) == {1} else None
        parts = [self.carried[name] for name in node.input if name in self.carried]
        if len(parts) < len(node.input) or any(part.axis != first.axis for part in parts):
            return None
        if kind == "Concat" and attributes_of(node)["axis"] in (1, first.axis):
            return Channels(first.axis, np.concatenate([part.ids for part in parts]))
        if kind == "Add" and len(parts[0].ids) == len(parts[1].ids):
            for one, other in zip(parts[0].ids.tolist(), parts[1].ids.tolist(), strict=True):
                if (root := self._root(other)) != self._root(one):
                    self._parents[root] = self._root(one)
            return first
        return None

    def _new(self, axis: int, count: int) -> Channels:
        self.count += count
        return Channels(axis, np.arange(self.count - count, self.count))

    def _root(self, number: int) -> int:
        while number in self._parents:
            number = self._parents[number]
        return number


def _is_capped_relu(node: onnx.NodeProto, facts: GraphFacts) -> bool:
    """A channel that reaches the cap keeps its scale, and none is scaled past the largest value."""
    low = facts.constant(input_of(node, 1)) if node.op_type == "Clip" else None
    return low is not None and not low.any() and not any(map(facts.varies, node.input[1:]))


def _keeps_channels(resize: onnx.NodeProto, channels: Channels, facts: GraphFacts) -> bool:
    shape = facts.shape(resize.output[0]) or []
    return len(shape) == 1 - channels.axis and shape[1] == len(channels.ids)

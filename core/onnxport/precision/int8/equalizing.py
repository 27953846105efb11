"""Scales the channels of a graph to like sizes, so that it still gives the same results.

int8 has one step for a whole tensor, so a channel with small values gets few steps. A convolution
can give each output channel any scale, and take any on each input channel. ReLU and pooling pass a
positive scale through. A sum needs the same scale on both sides, so all the tensors of a residual
stream share theirs. `ChannelFlow` finds which channels must share a scale.

Dividing each channel by its largest value would give all of them the whole range. But any larger
value in real use would then be cut off, and the weights that undo the scale would grow uneven. So
`channel_scales` lets only the channel that matters most to the next layer fill the range, and gives
the others more room the less they matter. `equalize` then writes the scales into the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import (
    Facts,
    attributes_of,
    constant,
    input_of,
    inputs_of,
    name_of,
    producer_of,
    reads_values,
    values_read,
)
from onnxport.precision.int8.calibration import Bounds, goes_only_to_relu, only_reader
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.source import Source, add_initializer, interpose, named_node
from onnxport.spec import Array

_ELEMENTWISE = {"Relu", "LeakyRelu", "Identity"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_ROOM = 0.15
"""A channel fills the share of the range that is its importance to this power."""
_LEAST_IMPORTANCE = 0.03
"""A channel that is nearly silent on the samples may not be on other inputs."""
_WORTH_A_MULTIPLICATION = 0.6
"""At a mean scale above this, the gain does not pay for a further node."""
_NARROWINGS = (1, 0.8, 0.6, 0.45, 0.3)
"""The shares of its range that are tried for each side of a branch."""
_TINY = 1e-20


@dataclass(frozen=True, eq=False)
class Channels:
    axis: int
    """Counted from the end."""
    ids: Array
    """For each channel, the number of its scale."""


@dataclass
class ChannelFlow:
    """Which channels of which tensors must share a scale, if the graph is to compute the same."""

    carried: dict[ir.Value, Channels] = field(default_factory=dict)
    """The tensors that are computed in scaled form."""
    entering: dict[tuple[ir.Value, int], Channels] = field(default_factory=dict)
    """By tensor and axis, those that a multiplication must scale before a layer reads them."""
    read_by: dict[ir.Node, Channels] = field(default_factory=dict)
    """The input channels of each layer."""
    reading_carried: set[ir.Node] = field(default_factory=set)
    """The nodes that take a carried tensor in its scaled form."""
    read_plainly: set[ir.Value] = field(default_factory=set)
    """The tensors that something needs without a scale."""
    unscaled: list[Channels] = field(default_factory=list)
    """Those on both sides of a SiLU in int8, which passes no scale and has no float to undo one."""
    count: int = 0
    """The number of scales."""
    _parents: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls, facts: Facts, layers: Mapping[ir.Node, Weighted], silus: Collection[ir.Node]
    ) -> ChannelFlow:
        """`silus` has the Sigmoid of each SiLU that may compute in int8."""
        graph = facts.model.graph
        flow = cls(read_plainly=set(graph.outputs))
        for node in graph:
            if layer := layers.get(node):
                flow._add_layer(layer)
            elif node in silus and (read := flow.carried.get(inputs_of(node)[0])):
                (product,) = node.outputs[0].consumers()
                flow.carried[product.outputs[0]] = read
                flow.unscaled.append(read)
            elif not reads_values(node):
                flow.reading_carried.add(node)
            elif parts := flow._split(node, facts):
                flow.carried.update(zip(node.outputs, parts, strict=True))
                flow.reading_carried.add(node)
            elif passed := flow._passed_through(node, facts):
                flow.carried[node.outputs[0]] = passed
                flow.reading_carried.add(node)
            else:
                flow.read_plainly.update(values_read(node))
        for _, channels in flow.scaled_tensors():
            channels.ids[:] = list(map(flow._root, channels.ids.tolist()))
        return flow

    def scaled_tensors(self) -> list[tuple[ir.Value, Channels]]:
        entering = [(value, channels) for (value, _), channels in self.entering.items()]
        return [*self.carried.items(), *entering]

    def at_borders(self) -> list[Channels]:
        """Return the channels whose scales take a multiplication."""
        leaving = [made for value, made in self.carried.items() if value in self.read_plainly]
        return [*leaving, *self.entering.values()]

    def _add_layer(self, layer: Weighted) -> None:
        value, axis = layer.input, layer.channel_axis
        if value in self.carried and self.carried[value].axis == axis:
            self.read_by[layer.node] = self.carried[value]
            self.reading_carried.add(layer.node)
        else:
            if (value, axis) not in self.entering:
                self.entering[value, axis] = self._new(axis, layer.channels)
            self.read_by[layer.node] = self.entering[value, axis]
            self.read_plainly.add(value)
        # A matrix product gives float32, so its output gains nothing from a scale.
        if layer.is_convolution:
            self.carried[layer.node.outputs[0]] = self._new(axis, layer.outputs)

    def _split(self, node: ir.Node, facts: Facts) -> list[Channels]:
        """Return the channels of each result, if this node splits those of a scaled tensor."""
        if node.op_type != "Split" or not (whole := self.carried.get(inputs_of(node)[0])):
            return []
        if attributes_of(node).get("axis") not in (1, whole.axis) or whole.axis == -1:
            return []
        sizes = [(facts.shape(part) or [0, 0])[1] or 0 for part in node.outputs]
        parts = np.split(whole.ids.copy(), np.cumsum(sizes)[:-1])
        return [Channels(whole.axis, ids) for ids in parts] if all(sizes) else []

    def _passed_through(self, node: ir.Node, facts: Facts) -> Channels | None:
        """Return the channels of a node's result, if it can compute on scaled inputs."""
        inputs = inputs_of(node)
        if node.domain or not inputs or any(map(name_of, node.outputs[1:])):
            return None
        if not (first := self.carried.get(inputs[0])):
            return None
        kind, shape = node.op_type, facts.shape(inputs[0]) or []
        if kind in _ELEMENTWISE or _is_capped_relu(node, facts):
            return first
        if kind in _POOLS or (kind == "Resize" and _keeps_channels(node, first, facts)):
            return first if first.axis < -1 else None
        if kind == "Flatten" and attributes_of(node).get("axis", 1) == 1:
            return Channels(-1, first.ids) if set(shape[2:]) == {1} else None
        parts = [self.carried[value] for value in inputs if value in self.carried]
        if len(parts) < len(inputs) or any(part.axis != first.axis for part in parts):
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


def _is_capped_relu(node: ir.Node, facts: Facts) -> bool:
    """Tell whether this is a Clip from 0 to a constant, such as ReLU6.

    A channel that reaches the cap keeps its scale, and none is scaled past the largest value.
    """
    low = constant(input_of(node, 1)) if node.op_type == "Clip" else None
    return low is not None and not low.any() and not any(map(facts.varies, node.inputs[1:]))


def _keeps_channels(resize: ir.Node, channels: Channels, facts: Facts) -> bool:
    shape = facts.shape(resize.outputs[0]) or []
    return len(shape) == 1 - channels.axis and shape[1] == len(channels.ids)


def channel_scales(flow: ChannelFlow, layers: Collection[Weighted], bounds: Bounds) -> Array:
    """Choose a scale for each id of the flow. No tensor's largest value grows."""
    shares, gains = np.zeros(flow.count), np.zeros(flow.count)
    for value, channels in flow.scaled_tensors():
        if value in flow.carried and producer_of(value, "Split"):
            continue  # A part has the steps of the whole, however small its own values are.
        largest = np.abs(bounds[value, channels.axis]).max(0)
        np.maximum.at(shares, channels.ids, largest / max(largest.max(), _TINY))
    for layer in layers:
        ids = flow.read_by[layer.node].ids
        np.maximum.at(gains, ids, _gains(layer, shares[ids]))
    gains[gains == 0] = 1
    importance = np.maximum(shares * gains, _LEAST_IMPORTANCE)
    scales = np.minimum(importance ** (1 - _ROOM) / gains, 1)
    for channels in flow.unscaled:
        scales[channels.ids] = 1
    for channels in flow.at_borders():
        if scales[channels.ids].mean() > _WORTH_A_MULTIPLICATION:
            scales[channels.ids] = 1
    _narrow_branches(flow, bounds, scales, gains)
    return scales.astype(np.float32)


def _narrow_branches(flow: ChannelFlow, bounds: Bounds, scales: Array, gains: Array) -> None:
    """Raise the scales of a branch's loudest channels, where that lowers the error of its stream.

    A branch must take the scales of the stream that it is added to. It writes strongly to a few
    channels, and these would set the step for all.
    """
    fixed = [*flow.unscaled, *flow.at_borders()]
    fixed += [channels for value, channels in flow.carried.items() if producer_of(value, "Clip")]
    is_fixed = np.zeros(flow.count, bool)
    for channels in fixed:
        is_fixed[channels.ids] = True
    for value, own in flow.carried.items():
        reader = only_reader(value)
        is_branch = producer_of(value, "Conv") and reader and reader.op_type == "Add"
        if not is_branch or is_fixed[own.ids].any():
            continue
        stream = [
            bounds[other, channels.axis]
            for other, channels in flow.carried.items()
            if np.array_equal(channels.ids, own.ids) and not goes_only_to_relu(other)
        ]
        before = scales[own.ids]
        sizes = np.abs(bounds[value, own.axis]) / before
        shares = sizes / np.maximum(sizes.max(1, keepdims=True), _TINY)
        tried = [
            before * np.maximum(shares / np.array(limits)[:, None], 1).max(0)
            for limits in itertools.product(_NARROWINGS, repeat=2)
        ]
        errors = [
            sum(np.ptp(ends / each) ** 2 for ends in stream)
            * np.square(gains[own.ids] * each).sum()
            for each in tried
        ]
        # Scaling all channels alike changes nothing, so the first of near equals is taken.
        scales[own.ids] = tried[int(np.argmax(np.array(errors) <= 1.01 * min(errors)))]


def _gains(layer: Weighted, shares: Array) -> Array:
    """Return how much each input channel moves the outputs. Times its share, that is at most 1."""
    squares = np.square(layer.matrices(), dtype=np.float64)
    # Each output counts alike, whatever its own scale.
    squares /= (squares * layer.per_column(shares**2)).sum(2, keepdims=True) + _TINY
    gains = np.sqrt(squares.mean(1).reshape(layer.channels, -1).sum(1))
    most = (gains * shares).max()
    return gains / most if most else np.zeros_like(gains)


@dataclass(frozen=True)
class Equalized:
    """What is known of a graph that `equalize` has edited."""

    ranges: dict[str, tuple[float, float]]
    """The lowest and the highest value of each measured tensor, by its name."""
    cap_factors: dict[str, Array]
    """For each capped ReLU on scaled channels, by its name, what its cap must be multiplied by."""

    def cap_each_channel(self, builder: Builder, clip: ir.Node) -> Expr | None:
        """Scale the cap of a ReLU that stays in float32. In int8 the range ends at the cap."""
        if (factors := self.cap_factors.get(name_of(clip))) is None:
            return None
        graph = builder.facts.model.graph
        stored = add_initializer(graph, f"{clip.name}/factors", factors)
        caps = builder.add("Mul", [clip.inputs[2], stored], np.float32)
        return builder.add("Relu", clip.inputs[:1], np.float32).op("Min", caps)


def equalize(
    source: Source,
    layers: Collection[Weighted],
    flow: ChannelFlow,
    scales: Array,
    bounds: Bounds,
) -> Equalized:
    """Make the graph of these layers compute on scaled channels, in place.

    A scaled tensor gets a name of its own. The new weights are kept with those of `source`.
    """
    ranges = {name_of(value): _span(ends) for (value, _), ends in bounds.items()}
    scaled_names, cap_factors = {}, {}
    for value, channels in flow.scaled_tensors():
        name = name_of(value)
        if (scales[channels.ids] != 1).any():
            scaled_names[value, channels] = name = f"{name}/scaled{channels.axis}"
        ranges[name] = _span(bounds[value, channels.axis] / scales[channels.ids])

    for layer in layers:
        made = flow.carried.get(layer.node.outputs[0])
        rows = scales[made.ids] if made else np.ones(layer.outputs, np.float32)
        _scale_weights(source, layer, scales[flow.read_by[layer.node].ids], rows)
    for (value, channels), name in scaled_names.items():
        factors = scales[channels.ids].reshape(-1, *[1] * (-channels.axis - 1))
        if flow.carried.get(value) is not channels:
            readers = [layer for layer in layers if flow.read_by[layer.node] is channels]
            _scale_for_layers(readers, name, 1 / factors)
            continue
        _mark_as_scaled(value, name, factors, flow)
        producer = value.producer()
        if producer is not None and producer.op_type == "Clip" and input_of(producer, 2):
            cap_factors[name_of(producer)] = 1 / factors
    return Equalized(ranges, cap_factors)


def _span(ends: Array) -> tuple[float, float]:
    return float(ends.min()), float(ends.max())


def _scale_weights(source: Source, layer: Weighted, inputs: Array, outputs: Array) -> None:
    """Make a layer's weights take the scales of its inputs out, and put those of its outputs in."""
    if (inputs == 1).all() and (outputs == 1).all():
        return
    node, graph = layer.node, layer.node.graph
    assert graph is not None
    matrices = layer.matrices() * layer.per_column(inputs) / outputs.reshape(layer.groups, -1, 1)
    weight = source.keep(layer.as_weight(matrices))
    node.replace_input_with(1, add_initializer(graph, f"{node.name}/weight/scaled", weight))
    if layer.bias is not None:
        bias = layer.biases() / outputs
        node.replace_input_with(2, add_initializer(graph, f"{node.name}/bias/scaled", bias))


def _mark_as_scaled(value: ir.Value, name: str, factors: Array, flow: ChannelFlow) -> None:
    """Rename a tensor that is computed in scaled form, and undo its scale for those who need it."""
    if value not in flow.read_plainly:
        value.name = name
        return
    scaled_uses = [use for use in value.uses() if use.node in flow.reading_carried]
    interpose(value, name, lambda plain: [_multiplication(plain, factors, name_of(plain))])
    for reader, position in scaled_uses:
        reader.replace_input_with(position, value)


def _scale_for_layers(layers: list[Weighted], name: str, factors: Array) -> None:
    """Scale the plain tensor that these layers read."""
    scaling = _multiplication(layers[0].input, factors, name)
    layers[0].node.prepend(scaling)
    for layer in layers:
        layer.node.replace_input_with(0, scaling.outputs[0])


def _multiplication(value: ir.Value, factors: Array, result: str) -> ir.Node:
    assert isinstance(value.graph, ir.Graph)
    stored = add_initializer(value.graph, f"{result}/factors", factors)
    node = named_node("Mul", [value, stored], f"{result}/Mul")
    node.outputs[0].name = result
    return node

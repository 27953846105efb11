"""Static int8: calibrates and equalizes a graph once, and then writes a graph for each trial."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport._support import context
from onnxport.errors import listing
from onnxport.graph import editing
from onnxport.graph.queries import Facts, input_of, name_of, nodes_in, values_read
from onnxport.graph.rules import Rule, apply_rules, each_node
from onnxport.precision.decoding import decoding_nodes, is_expectation
from onnxport.precision.float_layers import Block, split_into_layers
from onnxport.precision.int8.calibration import View, calibrate, expected_bounds, silu_of
from onnxport.precision.int8.equalizing import ChannelFlow, channel_scales, equalize
from onnxport.precision.int8.qdq import WITHOUT_GATHER, Int8Weights, qdq_rule
from onnxport.precision.int8.room import add_spare_room
from onnxport.precision.int8.selection import data_of, int8_nodes
from onnxport.precision.int8.weighted import SIGNED, Weighted, WeightKind, kinds_to_try
from onnxport.precision.rounding import rounded
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Feed

_LARGEST_BIAS = 2**28
"""In steps. The int32 of a sum must also hold the products."""
_SMALLEST_STEP = 1e-20
_MOST_BLOCKS = 20
"""Ranking takes a conversion and several runs for each."""
_SLIGHT = 0.01
_PRODUCTS_PER_WEIGHT = 8
"""Reading a weight from memory takes as long as this many multiplications."""
_PRODUCTS_PER_CONVERSION = 60
"""So many take as long as converting and transposing one element."""


class StaticInt8:
    """A calibrated and equalized copy of the float32 graph."""

    def __init__(
        self,
        source: Source,
        feeds: Sequence[Feed],
        runtime: Runtime,
        symmetric: bool,
        forbidden: Collection[str] = (),
        for_cpu: bool = False,
        with_silu: bool = False,
    ) -> None:
        """`for_cpu` suits the graph to the int8 kernels of ONNX Runtime's CPU provider.

        `with_silu` computes SiLU in int8. That is faster, but its channels cannot be equalized.
        """
        self._pads_channels = for_cpu and "Pad" not in forbidden
        self._source, self._symmetric, self._model = source, symmetric, source.copy()
        if {"Slice", "Squeeze"}.isdisjoint(forbidden):
            apply_rules(self._model, [WITHOUT_GATHER])
        facts, graph = Facts(self._model), self._model.graph
        weighted = {node: layer for node in graph if (layer := Weighted.of(node, facts))}
        layers = {node: layer for node, layer in weighted.items() if not is_expectation(node)}
        silus = set(filter(silu_of, graph)) - decoding_nodes(graph) if with_silu else set()
        flow = ChannelFlow.of(facts, layers, silus)
        nodes = int8_nodes(facts, layers, flow)
        self.has_silu = not silus.isdisjoint(nodes)
        self.nodes = frozenset(map(name_of, nodes))
        """The names of those that compute in int8, unless a trial keeps them in float32."""
        self.blocks: list[Block] = []
        if not nodes:
            return
        seen = calibrate(source, _views(flow, nodes), layers.values(), feeds, runtime, nodes)
        _tell_unfit_layers(facts, weighted)
        self.blocks = _blocks(graph, nodes, layers, seen.elements)
        self._only_stored = _slight_products(layers, seen.elements) if for_cpu else []

        bounds = expected_bounds(seen, nodes)
        scales = channel_scales(flow, layers.values(), bounds)
        self._equalized = equalize(source, layers.values(), flow, scales, bounds)
        add_spare_room(self._equalized.ranges, layers, nodes, seen)
        editing.remove_unused(self._model)
        self._layers, self._moments = layers, seen.moments
        self._input_scales = {node: scales[flow.read_by[node].ids] for node in layers}
        self._weights: dict[WeightKind, dict[str, Int8Weights]] = {}

    def settings(self) -> list[Setting]:
        kinds = kinds_to_try(self._symmetric)
        return [Setting(kind.label, partial(self._convert, kind)) for kind in kinds]

    def _convert(self, kind: WeightKind, kept: frozenset[str]) -> ir.Model:
        if kind not in self._weights:
            context.progress("Rounding the weights")
            layers = self._layers.items()
            self._weights[kind] = {name_of(n): self._rounded(layer, kind) for n, layer in layers}
        model, chosen = editing.copy(self._model), self.nodes - kept
        caps = Rule(
            "scaled the cap of a ReLU",
            {"Clip"},
            each_node(self._equalized.cap_each_channel),
            lambda _, node: node.name not in chosen,
        )
        pairs = qdq_rule(chosen, self._equalized.ranges, self._weights[kind], self._symmetric)
        apply_rules(model, [caps, pairs])
        return model

    def _rounded(self, layer: Weighted, kind: WeightKind) -> Int8Weights:
        if is_only_stored := layer in self._only_stored:
            kind = SIGNED
        matrices, bias = layer.matrices(), layer.biases()
        low, high = self._equalized.ranges[name_of(layer.input)]
        steps = np.abs(matrices).max(2).ravel() / kind.largest
        fitting = np.abs(bias) / (_LARGEST_BIAS * max(high - low, 1e-12) / 255)
        steps = np.maximum(steps, fitting).clip(min=_SMALLEST_STEP).astype(np.float32)
        scales = layer.per_column(self._input_scales[layer.node])
        moments, has_bias = self._moments[layer.node], layer.node.op_type != "MatMul"
        found = rounded(matrices, steps, kind.largest, moments, scales, has_bias)
        weight = layer.as_weight((found.integers.astype(np.int16) + kind.zero).astype(kind.dtype))
        is_padded = self._pads_channels and not kind.zero and _lacks_a_fourth_channel(layer)
        if is_padded:
            weight = np.pad(weight, [(0, 0), (0, 1), (0, 0), (0, 0)])
        return Int8Weights(
            self._source.keep(weight),
            steps,
            np.full(steps.shape, kind.zero, kind.dtype),
            layer.output_axis,
            bias + found.mean_error,
            is_padded,
            is_only_stored,
        )


def _lacks_a_fourth_channel(layer: Weighted) -> bool:
    """Tell whether a channel of zeros would let this layer on RGB run in the fast kernel.

    That takes its inputs in fours, and its outputs in sixteens. With a larger window, the general
    kernel is as fast.
    """
    is_plain = layer.node.op_type == "Conv" and layer.groups == 1 and len(layer.shape) == 4
    return is_plain and layer.channels == 3 and layer.outputs % 16 == 0 and layer.taps <= 9


def _slight_products(
    layers: Mapping[ir.Node, Weighted], elements: Mapping[ir.Value, int]
) -> list[Weighted]:
    """Return the matrix products, if they take next to no time beside the convolutions.

    Such is a classifier's last layer. Most of its pooled inputs are smaller than one step, and no
    later average hides their rounding.
    """
    times = {layer: _products(layer, elements) for layer in layers.values()}
    products = [layer for layer in times if not layer.is_convolution]
    return products if sum(map(times.__getitem__, products)) < _SLIGHT * sum(times.values()) else []


def _views(flow: ChannelFlow, nodes: Sequence[ir.Node]) -> list[View]:
    """Return what to measure: scaled tensors by channel, and the nodes' other tensors whole."""
    by_channel = [(value, channels.axis) for value, channels in flow.scaled_tensors()]
    scaled = {value for value, _ in by_channel}
    values = [value for node in nodes for value in (*data_of(node), node.outputs[0])]
    whole = [(value, None) for value in values if value not in scaled]
    return list(dict.fromkeys([*by_channel, *whole]))


def _tell_unfit_layers(facts: Facts, layers: Collection[ir.Node]) -> None:
    unfit = [
        name_of(node)
        for node in nodes_in(facts.model.graph)
        if node.op_type in WEIGHTED_OPS and node not in layers
        if not facts.varies(input_of(node, 1))
    ]
    if unfit:
        context.notice(
            f"Static int8 leaves these layers in float32, and does not count them: "
            f"{listing(unfit, 3)}. They are recurrent, inside a branch or of an unusual form."
        )


def _blocks(
    graph: ir.Graph,
    nodes: Sequence[ir.Node],
    weighted: Mapping[ir.Node, Weighted],
    elements: Mapping[ir.Value, int],
) -> list[Block]:
    """Group the layers into blocks, and count what each would cost in float32.

    A block starts where few tensors are alive, as between two residual blocks.
    """
    layers, order = split_into_layers(nodes, at_most=len(nodes)), list(graph)
    positions = {node.name: number for number, node in enumerate(order)}
    products = {node.name: _products(layer, elements) for node, layer in weighted.items()}
    alive = [_alive_before(order, positions[layer.name], elements) for layer in layers]
    counts = [math.inf, *map(len, alive[1:]), math.inf]
    starts = [0, *(n for n in range(1, len(layers)) if _is_in_a_valley(counts, n))]
    starts = starts[:: math.ceil(len(starts) / _MOST_BLOCKS)]
    blocks = []
    for start, end in itertools.pairwise([*starts, len(layers)]):
        cost = sum(products.get(name, 0) for layer in layers[start:end] for name in layer.nodes)
        # The graph's input is float32, so a float block at the start needs no conversion.
        border = _PRODUCTS_PER_CONVERSION * sum(alive[start]) if start else 0
        blocks.append(Block(tuple(layers[start:end]), max(cost, 1), border))
    return blocks


def _is_in_a_valley(counts: Sequence[float], position: int) -> bool:
    """Tell whether the nearest other count is higher on both sides."""
    own, sides = counts[position], (reversed(counts[:position]), counts[position:])
    return all(next(count for count in side if count != own) > own for side in sides)


def _alive_before(
    nodes: Sequence[ir.Node], position: int, elements: Mapping[ir.Value, int]
) -> list[int]:
    """Return the size of each measured tensor that is made before a node and read from there on."""
    made = {value for node in nodes[:position] for value in node.outputs}
    read = {value for node in nodes[position:] for value in values_read(node)}
    return [elements[value] for value in made & read & elements.keys()]


def _products(layer: Weighted, elements: Mapping[ir.Value, int]) -> int:
    """Return the time that a layer takes, counted in multiplications."""
    if layer.node.op_type == "Conv":
        places = elements[layer.node.outputs[0]] // layer.outputs
    else:
        places = elements[layer.input] // layer.channels
    return math.prod(layer.shape) * (places + _PRODUCTS_PER_WEIGHT)

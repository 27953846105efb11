"""Static int8: calibrate, equalize, round the weights, and write a graph for each trial."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import onnx

from onnxport.graph.dataflow import remove_unused_nodes, remove_unused_weights
from onnxport.graph.facts import GraphFacts
from onnxport.precision.int8.bounds import expected_bounds
from onnxport.precision.int8.calibration import View, calibrate
from onnxport.precision.int8.channel_flow import ChannelFlow
from onnxport.precision.int8.channel_scales import channel_scales
from onnxport.precision.int8.equalizing import Equalized
from onnxport.precision.int8.indexing import without_gather
from onnxport.precision.int8.qdq import QdqWriter
from onnxport.precision.int8.stored_weights import StoredWeights
from onnxport.precision.int8.weight_kinds import WeightKind, kinds_to_try
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.source import Setting, Source
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Feed

_BETWEEN = ("Add", "Relu", "Clip", "MaxPool", "Concat")
"""Operators between convolutions. In float32 each would need a conversion on both sides."""


class StaticInt8:
    def __init__(
        self,
        source: Source,
        feeds: Sequence[Feed],
        runtime: Runtime,
        symmetric: bool,
        forbidden: Collection[str] = (),
    ) -> None:
        self._source, self._feeds, self._runtime = source, feeds, runtime
        self._symmetric, self._forbidden = symmetric, forbidden
        self.facts = facts = GraphFacts(source.model, source.folder)
        graph = source.model.graph
        self.layers = {n.name: layer for n in graph.node if (layer := Weighted.of(n, facts))}
        self.nodes = _quantizable(graph, self.layers, facts)
        """Those that compute in int8, unless a trial keeps them in float32."""
        if not self.nodes:
            return
        flow = ChannelFlow.of(graph, self.layers, facts)
        self.seen = calibrate(source, self._views(flow), self.layers.values(), feeds, runtime)
        bounds = expected_bounds(self.seen, self.nodes, facts)
        scales = channel_scales(flow, self.layers.values(), bounds, facts)
        self._equalized = Equalized.of(graph, self.layers, flow, scales, bounds)
        self._weights: dict[WeightKind, StoredWeights] = {}

    def settings(self) -> list[Setting]:
        kinds = kinds_to_try(self._symmetric)
        return [Setting(kind.label, partial(self._convert, kind)) for kind in kinds]

    def _views(self, flow: ChannelFlow) -> list[View]:
        by_channel = {name: (name, channels.axis) for name, channels in flow.scaled_tensors()}
        names = [name for node in self.nodes for name in (*node.input, node.output[0])]
        whole = [(n, None) for n in names if self.facts.varies(n) and n not in by_channel]
        return list(dict.fromkeys([*((n, c.axis) for n, c in flow.scaled_tensors()), *whole]))

    def _convert(self, kind: WeightKind, kept: frozenset[str]) -> onnx.ModelProto:
        source, equalized = self._source, self._equalized
        if kind not in self._weights:
            self._weights[kind] = StoredWeights(source, self.facts, equalized, self.seen, kind)
        writer = QdqWriter(equalized.ranges, self._weights[kind], self._symmetric)
        model = source.copy(weights=False)
        chosen = {node.name for node in self.nodes} - kept
        unchosen = {name: new for name, new in equalized.in_float.items() if name not in chosen}
        nodes = [new for node in equalized.nodes for new in unchosen.get(node.name, [node])]
        writer.write(nodes, chosen, {value.name for value in model.graph.output})
        del model.graph.node[:]
        for node in writer.nodes:
            model.graph.node.extend(without_gather(node, self.facts, self._forbidden))
        model.graph.initializer.extend([*equalized.factors, *writer.constants])
        model.graph.ClearField("value_info")
        remove_unused_nodes(model.graph)
        remove_unused_weights(model.graph)
        return model


def _quantizable(
    graph: onnx.GraphProto, layers: Mapping[str, Weighted], facts: GraphFacts
) -> list[onnx.NodeProto]:
    """The layers, and the operators that lie between convolutions or end the last one."""
    nodes, in_int8 = [], set[str]()
    for node in graph.node:
        if layer := layers.get(node.name):
            nodes.append(node)
            in_int8.update(node.output if layer.is_convolution else ())
        elif node.op_type in _BETWEEN and not node.domain and not any(node.output[1:]):
            data = node.input[:1] if node.op_type == "Clip" else node.input
            if all(map(facts.varies, data)) and not in_int8.isdisjoint(data):
                nodes.append(node)
                in_int8.add(node.output[0])
    return nodes

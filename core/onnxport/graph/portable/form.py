"""One way to write a kind of node with other operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxport.graph import store
from onnxport.graph.dataflow import remove_unused_nodes
from onnxport.graph.facts import GraphFacts
from onnxport.graph.portable.builder import Builder, Value

Outputs = Value | list[Value | None] | None
"""What takes the place of each output that is used. None if the form does not apply to the node."""


@dataclass(frozen=True)
class Form:
    description: str
    """For the summary, in the past tense."""
    writers: Mapping[str, Callable[[Builder, onnx.NodeProto], Outputs]]
    """By the operator that each replaces."""

    def is_for(self, node: onnx.NodeProto) -> bool:
        """Whether it replaces this kind of node, or one in its bodies."""
        graphs = store.graphs(onnx.GraphProto(node=[node]))
        return any(inner.op_type in self.writers for graph in graphs for inner in graph.node)

    def applied_to(self, model: onnx.ModelProto, folder: Path) -> onnx.ModelProto | None:
        """A copy with each such node replaced, or None if it has none. `folder` has its data."""
        if self.writers.keys().isdisjoint(node.op_type for node in store.nodes(model)):
            return None
        facts, copy = GraphFacts(model, folder), onnx.ModelProto()
        copy.CopyFrom(model)
        # The bodies come first, because replacing the nodes of a graph copies the bodies in them.
        changes = [self._rewrite(graph, facts) for graph in list(store.graphs(copy.graph))[::-1]]
        remove_unused_nodes(copy.graph)
        return copy if any(changes) else None

    def _rewrite(self, graph: onnx.GraphProto, facts: GraphFacts) -> bool:
        replacements = [self._replacement(node, facts) for node in graph.node]
        if not any(replacements):
            return False
        pairs = zip(replacements, graph.node, strict=True)
        nodes = onnx.GraphProto(node=[part for new, old in pairs for part in new or [old]]).node
        del graph.node[:]
        graph.node.extend(nodes)
        return True

    def _replacement(self, node: onnx.NodeProto, facts: GraphFacts) -> list[onnx.NodeProto]:
        if node.domain or node.op_type not in self.writers:
            return []
        builder = Builder(node, facts)
        if (outputs := self.writers[node.op_type](builder, node)) is None:
            return []
        values = outputs if isinstance(outputs, list) else [outputs]
        for value, name in zip(values, node.output, strict=False):
            if value is not None and name:
                builder.add("Identity", value.name)
                builder.ending_in(name)
        return builder.nodes

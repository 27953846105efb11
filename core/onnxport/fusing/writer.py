"""Adds fused attention to a graph, with its heads side by side and its rotary embeddings fused."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxport.fusing import patterns
from onnxport.fusing.patterns import HEADS_FIRST, Rotation, ShapeOf
from onnxport.graph import editing, fused
from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, readers_of

T = TypeVar("T")


class Writer:
    """Collects new nodes for the whole graph, so that all layers can share some."""

    def __init__(self, facts: Facts, shape_of: ShapeOf) -> None:
        self.facts, self.shape_of = facts, shape_of
        self.builder = self.builder_named("fused")
        self.successors: dict[ir.Value, Expr] = {}
        """What `finish` puts in the place of each old value."""
        self._shared: dict[Hashable, Any] = {}

    def builder_named(self, prefix: str) -> Builder:
        return Builder(self.facts, self.facts.model.graph[0], prefix)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def read(self, value: ir.Value) -> Expr:
        """Return a float32 value of the graph."""
        return Expr(self.builder, value, np.dtype(np.float32))

    def flat(self, value: ir.Value) -> Expr:
        """Return [batch, heads, tokens, features] as [batch, tokens, heads * features]."""
        if rotation := patterns.rotation_at(value, self.shape_of):
            return self._rotated(rotation)
        if source := patterns.transposed_from(value, HEADS_FIRST):
            return self.merged_heads(source)
        return self.read(value).transposed(*HEADS_FIRST).reshaped(0, 0, -1)

    def merged_heads(self, value: ir.Value) -> Expr:
        """Return [batch, tokens, heads, features] with its last two axes as one."""
        rows, tokens, heads, width = self.shape_of(value)
        source = patterns.source_of(value, "Reshape")
        if source is not None and self.shape_of(source) == (rows, tokens, heads * width):
            return self.read(source)
        return self.read(value).reshaped(0, 0, heads * width)

    def whole_bias(self, bias: ir.Value, queries: Expr, keys: Expr) -> Expr:
        """Expand a bias over the tokens, since the operators broadcast only rows and heads."""
        return self.once(
            ("whole", bias),
            lambda: self.read(bias).op("Expand", self.builder.joined([1, 1, queries, keys])),
        )

    def replace_result(self, old: ir.Value, flat: Expr) -> None:
        """Put [batch, tokens, heads * features] in the place of a result with its heads apart."""
        rows, heads, tokens, width = self.shape_of(old)
        apart = flat.reshaped(0, 0, heads, width)
        self.successors[old] = apart.transposed(*HEADS_FIRST)
        for turned in (node.outputs[0] for node in readers_of(old)):
            if patterns.transposed_from(turned, HEADS_FIRST):
                self.successors[turned] = apart
                for merged in (n.outputs[0] for n in readers_of(turned) if n.op_type == "Reshape"):
                    if self.shape_of(merged) == (rows, tokens, heads * width):
                        self.successors[merged] = flat

    def finish(self) -> bool:
        """Put the new nodes into the graph, and tell whether there were any."""
        model, graph = self.facts.model, self.facts.model.graph
        if not self.successors:
            return False
        graph.extend(self.builder.nodes)
        for old, new in ((old, new.value) for old, new in self.successors.items()):
            new.type, new.shape = old.type, old.shape
            name, old.name = old.name, f"{old.name}/unfused"
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name = name
        model.opset_imports[fused.DOMAIN] = 1
        graph.sort()
        editing.remove_unused(model)
        return True

    def _rotated(self, rotation: Rotation) -> Expr:
        """Rotate by tables with a row for each token of the call, however those were computed."""
        source, (_, heads, _, width) = self.flat(rotation.source), self.shape_of(rotation.source)

        def tables() -> list[Expr]:
            cos, sin = (self.read(t).sliced(3, 0, width // 2) for t in (rotation.cos, rotation.sin))
            one_for_each = cos.shape().op("Gather", self.builder.constant([0, 2]))
            places = self.builder.counting(one_for_each.op("ReduceProd")).reshaped(one_for_each)
            rows = places.op("Expand", source.shape().sliced(0, 0, 2))
            return [rows, cos.reshaped(-1, width // 2), sin.reshaped(-1, width // 2)]

        inputs = [source, *self.once((rotation.cos, rotation.sin), tables)]
        settings = {"num_heads": heads, "rotary_embedding_dim": width}
        return self.builder.add_runtime_operator(fused.ROTARY, inputs, **settings)[0]

"""Writes attention and rotary embeddings as single nodes of ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxport._runner import cache as runner_cache
from onnxport.fusing import patterns
from onnxport.fusing.patterns import HEADS_FIRST, Attention, Cache, Rotation, ShapeOf
from onnxport.graph import editing, fused
from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import (
    Facts,
    downstream,
    inputs_of,
    producer_of,
    readers_of,
    reads_values,
)

T = TypeVar("T")


def fuse_attention(shape_of: ShapeOf, facts: Facts, softmaxes: Sequence[ir.Node]) -> bool:
    """Write each attention as MultiHeadAttention, whatever its keys and values come from."""
    found = list(filter(None, (patterns.attention_at(node, shape_of) for node in softmaxes)))
    writer = _Writer(facts, shape_of)
    for attention in found:
        writer.attention(attention)
    return writer.finish()


def fuse_cached_attention(
    shape_of: ShapeOf, masks: Collection[str], facts: Facts, softmaxes: Sequence[ir.Node]
) -> bool:
    """Write a decoder's attention as GroupQueryAttention, which can write its cache in place.

    The inputs and outputs stay what they were. But a `past` may now be longer than its mask, and
    be the very buffer of its `present`. `masks` names the inputs that hold only 0 and 1.
    """
    graph, layers = facts.model.graph, []
    # The operator is causal. The probes show whether the model is, unless its tokens decide that.
    from_tokens = downstream(graph, (v for v in graph.inputs if v.name not in masks), reads_values)
    for attention in filter(None, (patterns.attention_at(n, shape_of) for n in softmaxes)):
        keys = patterns.transposed_from(attention.keys, [0, 1, 3, 2])
        of_keys = patterns.cache_behind(keys, shape_of) if keys else None
        of_values = patterns.cache_behind(attention.values, shape_of)
        if of_keys and of_values and attention.bias and attention.bias not in from_tokens:
            layers.append((attention, of_keys, of_values))
    pasts = [cache.past for _, *caches in layers for cache in caches]
    if not pasts or (mask := _mask_of(pasts, graph)) is None:
        return False
    writer = _Writer(facts, shape_of)
    for attention, *caches in layers:
        writer.cached_attention(attention, caches, mask)
    writer.finish()
    presents = (value for value in graph.outputs if producer_of(value, "If"))
    if not any(map(readers_of, presents)):
        facts.model.metadata_props[runner_cache.METADATA_KEY] = runner_cache.IN_PLACE
    return True


def _mask_of(pasts: Sequence[ir.Value], graph: ir.Graph) -> ir.Value | None:
    """Return the one other input that has the cache's length, if nothing else reads the cache."""
    readers = ([node.op_type for node in readers_of(past)] for past in pasts)
    is_plain = all(len(own) - own.count("Shape") == 1 for own in readers)
    lengths = {past.shape[2] for past in pasts if past.shape}
    if not is_plain or len(set(pasts)) < len(pasts) or len(lengths) != 1:
        return None
    (length,) = lengths
    others = [v for v in graph.inputs if v not in pasts and v.shape and length in v.shape.dims]
    if isinstance(length, int) or len(others) != 1 or list(others[0].shape or ())[1:] != [length]:
        return None
    return others[0]


@dataclass(frozen=True)
class _Lengths:
    """What all layers need to know about one call."""

    rows: Expr
    past: Expr
    new: Expr
    total: Expr
    for_the_operator: list[Expr]
    is_refused: Expr
    """GroupQueryAttention refuses several new tokens in several rows behind a cache."""


@dataclass
class _Writer:
    """Adds the new nodes at the graph's end, so that all layers can share some, and then sorts."""

    facts: Facts
    shape_of: ShapeOf
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _successors: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._builder = Builder(self.facts, self.facts.model.graph[0], "fused")

    def attention(self, found: Attention) -> None:
        query, values = self._flat(found.query), self._flat(found.values)
        if keys := patterns.transposed_from(found.keys, [0, 2, 3, 1]):
            flat_keys = self._merged_heads(keys)
        elif keys := patterns.transposed_from(found.keys, [0, 1, 3, 2]):
            flat_keys = self._flat(keys)
        else:
            flat_keys = self._float(found.keys).transposed(0, 3, 1, 2).reshaped(0, 0, -1)
        sizes = query.size(1), values.size(1)
        bias = None if found.bias is None else self._whole_bias(found.bias, *sizes)
        inputs = [query, flat_keys, values, None, None, bias]
        heads = self.shape_of(found.query)[1]
        (result,) = _fused(
            self._builder, fused.ATTENTION, inputs, num_heads=heads, scale=found.scale
        )
        self._replace_result(found.result, result)

    def cached_attention(self, found: Attention, caches: Sequence[Cache], mask: ir.Value) -> None:
        assert found.bias is not None
        new = [self._flat(value) for value in (found.query, *(cache.new for cache in caches))]
        pasts = [self._float(cache.past) for cache in caches]
        lengths = self._once("lengths", lambda: self._lengths(new[0], mask))
        bias = self._whole_bias(found.bias, lengths.new, lengths.total)
        for cache in caches:
            self._read_shape_from(cache.past, lengths.past, lengths.rows)
            self._read_shape_from(cache.present, lengths.total, lengths.rows)
        heads = {
            "num_heads": self.shape_of(found.query)[1],
            "kv_num_heads": self.shape_of(caches[0].past)[1],
        }

        def attend(builder: Builder, new: list[Expr], pasts: list[Expr], bias: Expr) -> list[Expr]:
            inputs = [*new, *pasts, *lengths.for_the_operator, None, None, None, bias]
            return _fused(builder, fused.CACHED_ATTENTION, inputs, 3, scale=found.scale, **heads)

        usual, rare = (self._branch(found.result, side) for side in ("usual", "rare"))
        branches = {
            "then_branch": _body(rare, _as_first_prompt(rare, attend, lengths, new, pasts, bias)),
            "else_branch": _body(usual, attend(usual, new, pasts, bias)),
        }
        result, *presents = self._builder.add_with_outputs(
            "If", [lengths.is_refused], [np.float32] * 3, **branches
        )
        self._replace_result(found.result, result)
        for cache, present in zip(caches, presents, strict=True):
            self._successors[cache.present] = present.value

    def finish(self) -> bool:
        model, graph = self.facts.model, self.facts.model.graph
        if not self._successors:
            return False
        graph.extend(self._builder.nodes)
        for old, new in self._successors.items():
            new.type, new.shape = old.type, old.shape
            name, old.name = old.name, f"{old.name}/unfused"
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name = name
        model.opset_imports[fused.DOMAIN] = 1
        graph.sort()
        editing.remove_unused(model)
        return True

    def _read_shape_from(self, cache: ir.Value, length: Expr, rows: Expr) -> None:
        """Answer each Shape of a cache without it, since its own buffer may be longer."""
        _, heads, _, width = self.shape_of(cache)
        for node in (node for node in readers_of(cache) if node.op_type == "Shape"):
            shape = self._builder.joined([rows, heads, length, width])
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
            self._successors[node.outputs[0]] = shape.sliced(0, start, end).value

    def _branch(self, result: ir.Value, side: str) -> Builder:
        return Builder(self.facts, self.facts.model.graph[0], f"fused/{result.name}/{side}")

    def _lengths(self, query: Expr, mask: ir.Value) -> _Lengths:
        sizes, known = query.shape(), self._builder.read(mask).shape()
        rows, past, new = known.sliced(0, 0, 1), known.sliced(0, 1, 2), sizes.sliced(0, 1, 2)
        total = past + new
        told = [(total - 1).op("Expand", rows).to(np.int32), total.squeezed(0).to(np.int32)]
        return _Lengths(rows, past, new, total, told, (rows - 1) * (new - 1) * past > 0)

    def _flat(self, value: ir.Value) -> Expr:
        """Return [batch, heads, tokens, features] as [batch, tokens, heads * features]."""
        if rotation := patterns.rotation_at(value, self.shape_of):
            return self._rotated(rotation)
        if source := patterns.transposed_from(value, HEADS_FIRST):
            return self._merged_heads(source)
        return self._float(value).transposed(*HEADS_FIRST).op("Reshape", self._numbers(0, 0, -1))

    def _merged_heads(self, value: ir.Value) -> Expr:
        rows, tokens, heads, width = self.shape_of(value)
        node = producer_of(value, "Reshape")
        if node and self.shape_of(inputs_of(node)[0]) == (rows, tokens, heads * width):
            return self._float(inputs_of(node)[0])
        return self._float(value).op("Reshape", self._numbers(0, 0, heads * width))

    def _rotated(self, rotation: Rotation) -> Expr:
        """The tables hold a row for each token of this call, so they may be computed in any way."""
        source, (_, heads, _, width) = self._flat(rotation.source), self.shape_of(rotation.source)

        def tables() -> list[Expr]:
            cos, sin = (
                self._float(t).sliced(3, 0, width // 2) for t in (rotation.cos, rotation.sin)
            )
            one_for_each = cos.shape().op("Gather", self._numbers(0, 2))
            places = self._builder.counting(one_for_each.op("ReduceProd")).reshaped(one_for_each)
            rows = places.op("Expand", source.shape().sliced(0, 0, 2))
            return [rows, cos.reshaped(-1, width // 2), sin.reshaped(-1, width // 2)]

        inputs = [source, *self._once((rotation.cos, rotation.sin), tables)]
        return _fused(
            self._builder, fused.ROTARY, inputs, num_heads=heads, rotary_embedding_dim=width
        )[0]

    def _whole_bias(self, bias: ir.Value, queries: Expr, keys: Expr) -> Expr:
        """The operators broadcast a bias only over rows and heads."""
        return self._once(
            ("whole", bias),
            lambda: self._float(bias).op("Expand", self._builder.joined([1, 1, queries, keys])),
        )

    def _replace_result(self, old: ir.Value, flat: Expr) -> None:
        """Put [batch, tokens, heads * features] in the place of a result with its heads apart."""
        rows, heads, tokens, width = self.shape_of(old)
        apart = flat.reshaped(0, 0, heads, width)
        self._successors[old] = apart.transposed(*HEADS_FIRST).value
        for turned in (node.outputs[0] for node in readers_of(old)):
            if patterns.transposed_from(turned, HEADS_FIRST):
                self._successors[turned] = apart.value
                for merged in (n.outputs[0] for n in readers_of(turned) if n.op_type == "Reshape"):
                    if self.shape_of(merged) == (rows, tokens, heads * width):
                        self._successors[merged] = flat.value

    def _numbers(self, *numbers: int) -> Expr:
        return self._once(numbers, lambda: self._builder.constant(numbers))

    def _float(self, value: ir.Value) -> Expr:
        return Expr(self._builder, value, np.dtype(np.float32))

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def _as_first_prompt(
    builder: Builder,
    attend: Callable[[Builder, list[Expr], list[Expr], Expr], list[Expr]],
    lengths: _Lengths,
    new: list[Expr],
    pasts: list[Expr],
    bias: Expr,
) -> list[Expr]:
    """Attend as if the cached tokens were new too, with blank queries whose results are dropped."""

    def inside(outer: Expr) -> Expr:
        return replace(outer, builder=builder)

    def padded(outer: Expr, *pads: Expr | int) -> Expr:
        return inside(outer).op("Pad", builder.joined(pads))

    known, whole, roomy = inside(lengths.past), [], []
    for past, tokens in zip(map(inside, pasts), new[1:], strict=True):
        earlier = past.sliced(2, 0, known).transposed(*HEADS_FIRST).reshaped(0, 0, -1)
        whole.append(earlier.op("Concat", tokens, axis=1))
        lack = (inside(lengths.total) - past.shape().sliced(0, 2, 3)).at_least(0)
        roomy.append(padded(past, *[0] * 6, lack, 0))
    query = padded(new[0], 0, known, 0, 0, 0, 0)
    result, *presents = attend(builder, [query, *whole], roomy, padded(bias, 0, 0, known, *[0] * 5))
    return [result.sliced(1, known, END), *presents]


def _fused(
    builder: Builder,
    operator: str,
    inputs: Sequence[Expr | None],
    outputs: int = 1,
    **attributes: Any,
) -> list[Expr]:
    made = builder.add_with_outputs(operator, inputs, [np.float32] * outputs, **attributes)
    builder.nodes[-1].domain = fused.DOMAIN
    return made


def _body(builder: Builder, outputs: Sequence[Expr]) -> ir.Graph:
    values = [output.value for output in outputs]
    for value in values:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    return ir.Graph([], values, nodes=builder.nodes, name=builder.nodes[0].name)

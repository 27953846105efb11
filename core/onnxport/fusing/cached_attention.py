"""Writes a decoder's attention as GroupQueryAttention, which can write its cache in place.

The inputs and outputs stay what they were. But a `past` may now be longer than its mask, and be the
very buffer of its `present`.

The operator never looks at later tokens, and refuses several new tokens in several rows behind a
cache. So it stands in an If, whose other side computes those calls in plain operators. A padded
prompt is one of them: its padding may see no token at all, and then sees all alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxport._runner import cache as runner_cache
from onnxport.fusing import patterns
from onnxport.fusing.patterns import HEADS_FIRST, Attention, Cache, ShapeOf
from onnxport.fusing.writer import Writer
from onnxport.graph import fused
from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import Facts, producer_of, readers_of

_WIDTH_MULTIPLE = 8
"""The operator takes no other heads."""
_UNSEEN = 1e30
"""A key whose bias is so far below another's gets no weight, whatever its score."""


@dataclass(frozen=True)
class _Lengths:
    """The sizes of one call, which all layers share."""

    rows: Expr
    past: Expr
    new: Expr
    total: Expr
    for_the_operator: list[Expr]


@dataclass(frozen=True)
class _Layer:
    """What both sides of a layer's If read."""

    query: Expr
    new: list[Expr]
    """The keys and the values, as [batch, tokens, heads * features]."""
    pasts: list[Expr]
    bias: Expr
    scale: float
    heads: int
    cached_heads: int
    width: int


def fuse_cached_attention(shape_of: ShapeOf, facts: Facts, softmaxes: Sequence[ir.Node]) -> bool:
    graph, layers = facts.model.graph, []
    for attention in filter(None, (patterns.attention_at(n, shape_of) for n in softmaxes)):
        keys = patterns.transposed_from(attention.keys, [0, 1, 3, 2])
        of_keys = patterns.cache_behind(keys, shape_of) if keys else None
        of_values = patterns.cache_behind(attention.values, shape_of)
        has_usual_heads = shape_of(attention.query)[3] % _WIDTH_MULTIPLE == 0
        if of_keys and of_values and attention.bias is not None and has_usual_heads:
            layers.append((attention, [of_keys, of_values]))
    pasts = [cache.past for _, caches in layers for cache in caches]
    if not pasts or (mask := _mask_of(pasts, graph)) is None:
        return False
    writer = Writer(facts, shape_of)
    for attention, caches in layers:
        _write_layer(writer, attention, caches, mask)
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


def _lengths(mask: Expr, query: Expr) -> _Lengths:
    known, new = mask.shape(), query.shape().sliced(0, 1, 2)
    rows, past = known.sliced(0, 0, 1), known.sliced(0, 1, 2)
    total = past + new
    told = [(total - 1).op("Expand", rows).to(np.int32), total.squeezed(0).to(np.int32)]
    return _Lengths(rows, past, new, total, told)


def _write_layer(writer: Writer, found: Attention, caches: Sequence[Cache], mask: ir.Value) -> None:
    assert found.bias is not None
    query, (_, cached_heads, _, width) = writer.flat(found.query), writer.shape_of(caches[0].past)
    lengths = writer.once("lengths", lambda: _lengths(writer.builder.read(mask), query))
    for cache in caches:
        # The buffers may be longer than what they hold.
        for value, length in ((cache.past, lengths.past), (cache.present, lengths.total)):
            _answer_shapes(writer, value, [lengths.rows, cached_heads, length, width])
    layer = _Layer(
        query,
        [writer.flat(cache.new) for cache in caches],
        [writer.read(cache.past) for cache in caches],
        writer.whole_bias(found.bias, lengths.new, lengths.total),
        found.scale,
        writer.shape_of(found.query)[1],
        cached_heads,
        width,
    )
    suits = writer.once(("suits", found.bias), lambda: _suits_the_operator(layer.bias, lengths))
    usual, other = (
        writer.builder_named(f"fused/{found.result.name}/{n}") for n in ("then", "else")
    )
    result, *presents = writer.builder.add_with_outputs(
        "If",
        [suits],
        [np.float32] * 3,
        then_branch=_body(usual, _fused(usual, layer, lengths)),
        else_branch=_body(other, _plain(other, layer, lengths)),
    )
    writer.replace_result(found.result, result)
    writer.successors |= zip((cache.present for cache in caches), presents, strict=True)


def _answer_shapes(writer: Writer, value: ir.Value, sizes: Sequence[Expr | int]) -> None:
    for node in (node for node in readers_of(value) if node.op_type == "Shape"):
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
        writer.successors[node.outputs[0]] = writer.builder.joined(sizes).sliced(0, start, end)


def _suits_the_operator(bias: Expr, lengths: _Lengths) -> Expr:
    """Tell whether the operator takes this call, and the bias hides all later tokens anyway."""
    counting = bias.builder.counting
    is_later = counting(lengths.total) > (counting(lengths.new) + lengths.past).unsqueezed(1)
    is_hidden = bias.where(is_later, -np.inf).highest(3) < bias.highest(3) - _UNSEEN
    objections = (1 - is_hidden.to(np.int64)).op("ReduceSum", keepdims=0)
    return (lengths.rows - 1) * (lengths.new - 1) * lengths.past + objections < 1


def _fused(builder: Builder, layer: _Layer, lengths: _Lengths) -> list[Expr]:
    given = [layer.query, *layer.new, *layer.pasts, *lengths.for_the_operator]
    return builder.add_runtime_operator(
        fused.CACHED_ATTENTION,
        [*given, None, None, None, layer.bias],
        outputs=3,
        num_heads=layer.heads,
        kv_num_heads=layer.cached_heads,
        scale=layer.scale,
    )


def _plain(builder: Builder, layer: _Layer, lengths: _Lengths) -> list[Expr]:
    """Return what the operator would for any call: the result, and the two caches."""
    whole, presents, width = [], [], layer.width

    def apart(flat: Expr, heads: int) -> Expr:
        return replace(flat, builder=builder).reshaped(0, 0, heads, width).transposed(*HEADS_FIRST)

    for outer, new in zip(layer.pasts, layer.new, strict=True):
        past = replace(outer, builder=builder)
        joined = past.sliced(2, 0, lengths.past).op(
            "Concat", apart(new, layer.cached_heads), axis=2
        )
        room = (past.shape().sliced(0, 2, 3) - lengths.total).at_least(0)
        presents.append(joined.op("Pad", builder.joined([*[0] * 6, room, 0])))
        whole.append(joined)
    # The queries of all heads that share a key stand in one column.
    grouped = apart(layer.query, layer.heads).reshaped(0, layer.cached_heads, -1, width)
    scores = (grouped @ whole[0].transposed(0, 1, 3, 2)).reshaped(0, layer.heads, -1, 0)
    weights = (scores * layer.scale + layer.bias).op("Softmax", axis=-1)
    result = weights.reshaped(0, layer.cached_heads, -1, 0) @ whole[1]
    flat = result.reshaped(0, layer.heads, -1, width).transposed(*HEADS_FIRST).reshaped(0, 0, -1)
    return [flat, *presents]


def _body(builder: Builder, outputs: Sequence[Expr]) -> ir.Graph:
    values = [output.value for output in outputs]
    for value in values:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    return ir.Graph([], values, nodes=builder.nodes, name=builder.nodes[0].name)

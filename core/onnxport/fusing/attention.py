"""Writes any attention as MultiHeadAttention, whatever its keys and values come from."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxport.fusing import patterns
from onnxport.fusing.patterns import ShapeOf
from onnxport.fusing.writer import Writer
from onnxport.graph import fused
from onnxport.graph.builder import Expr
from onnxport.graph.queries import Facts


def fuse_attention(shape_of: ShapeOf, facts: Facts, softmaxes: Sequence[ir.Node]) -> bool:
    writer = Writer(facts, shape_of)
    for found in filter(None, [patterns.attention_at(node, shape_of) for node in softmaxes]):
        query, values = writer.flat(found.query), writer.flat(found.values)
        sizes = query.size(1), values.size(1)
        bias = None if found.bias is None else writer.whole_bias(found.bias, *sizes)
        inputs = [query, _flat_keys(writer, found.keys), values, None, None, bias]
        settings = {"num_heads": shape_of(found.query)[1], "scale": found.scale}
        (result,) = writer.builder.add_runtime_operator(fused.ATTENTION, inputs, 1, **settings)
        writer.replace_result(found.result, result)
    return writer.finish()


def _flat_keys(writer: Writer, keys: ir.Value) -> Expr:
    """Return [batch, heads, features, tokens] as [batch, tokens, heads * features]."""
    if source := patterns.transposed_from(keys, [0, 2, 3, 1]):
        return writer.merged_heads(source)
    if source := patterns.transposed_from(keys, [0, 1, 3, 2]):
        return writer.flat(source)
    return writer.read(keys).transposed(0, 3, 1, 2).reshaped(0, 0, -1)

"""Finds attention and rotary embeddings in a graph.

Arithmetic must match exactly. Reshapes are only held to the shapes that they give on one example:
they treat all values alike, so the probes show a wrong guess about one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxport.graph.queries import (
    attributes_of,
    constant,
    inputs_of,
    producer_of,
    readers_of,
    reads_values,
    stored_tensor,
)

Shape = tuple[int, ...]
ShapeOf = Callable[[ir.Value], Shape]
"""Gives a value's shape on the example, which is empty if it is unknown."""
HEADS_FIRST = [0, 2, 1, 3]
"""From [batch, tokens, heads, features] to [batch, heads, tokens, features], and back."""


@dataclass(frozen=True)
class Attention:
    """softmax(query @ keys * scale + bias) @ values."""

    query: ir.Value
    keys: ir.Value
    """As [batch, heads, features, tokens]."""
    values: ir.Value
    scale: float
    bias: ir.Value | None
    result: ir.Value


@dataclass(frozen=True)
class Cache:
    """Keys or values: `present` is `past` with `new` behind it."""

    past: ir.Value
    new: ir.Value
    present: ir.Value


@dataclass(frozen=True)
class Rotation:
    """source * cos + (its second half negated, then its first) * sin."""

    source: ir.Value
    cos: ir.Value
    sin: ir.Value


def attention_at(softmax: ir.Node, shape_of: ShapeOf) -> Attention | None:
    (scores,), (weights,) = inputs_of(softmax), softmax.outputs
    readers = [node for node in readers_of(weights) if reads_values(node)]
    is_on_last_axis = softmax.attributes.get_int("axis", -1) in (-1, 3)
    if not is_on_last_axis or [node.op_type for node in readers] != ["MatMul"]:
        return None
    first, values = inputs_of(readers[0])
    for scaled, bias in [(scores, None), *_operands(scores, "Add")]:
        product, scale = _unscaled(scaled)
        if node := producer_of(product, "MatMul"):
            (query, of_query), (keys, of_keys) = map(_unscaled, inputs_of(node))
            q, k, v = map(shape_of, (query, keys, values))
            fits = len(q) == len(k) == len(v) == 4 and q[:2] == k[:2] == v[:2] and q[3] == v[3]
            if fits and first is weights and shape_of(scores) == shape_of(product):
                scale *= of_query * of_keys
                return Attention(query, keys, values, scale, bias, readers[0].outputs[0])
    return None


def cache_behind(value: ir.Value, shape_of: ShapeOf) -> Cache | None:
    """Return the cache that a value is, or whose heads it repeats each in its place."""
    if expand := producer_of(source_of(value, "Reshape"), "Expand"):
        single = source_of(inputs_of(expand)[0], "Unsqueeze")
        if single is None or len(shape := shape_of(single)) != 4:
            return None
        if shape_of(inputs_of(expand)[0]) != (*shape[:2], 1, *shape[2:]):
            return None
        value = single
    node = producer_of(value, "Concat")
    if node is None or len(node.inputs) != 2 or node.attributes.get_int("axis") not in (2, -2):
        return None
    past, new = inputs_of(node)
    return Cache(past, new, value) if past.is_graph_input() and value.is_graph_output() else None


def rotation_at(value: ir.Value, shape_of: ShapeOf) -> Rotation | None:
    for straight, crossed in _operands(value, "Add"):
        for source, cos in _operands(straight, "Mul"):
            for swapped, sin in _operands(crossed, "Mul"):
                if len(shape := shape_of(source)) != 4:
                    continue
                tables = {(rows, 1, *shape[2:]) for rows in (1, shape[0])}
                are_tables = all(shape_of(t) in tables and _has_equal_halves(t) for t in (cos, sin))
                if are_tables and _is_swapped(swapped, source, shape[3]):
                    return Rotation(source, cos, sin)
    return None


def transposed_from(value: ir.Value, order: list[int]) -> ir.Value | None:
    """Return what a value is the transpose of, if in this order."""
    node = producer_of(value, "Transpose")
    return node.inputs[0] if node and attributes_of(node).get("perm") == order else None


def scalar(value: ir.Value | None) -> float | None:
    """Return the number that a value is, if it is a constant of one element."""
    tensor = stored_tensor(value)
    numbers = constant(value) if tensor is not None and tensor.size == 1 else None
    return None if numbers is None else float(numbers.item())


def source_of(value: ir.Value | None, operator: str) -> ir.Value | None:
    """Return the first input of the node that computes a value, if that is of this operator."""
    return node.inputs[0] if (node := producer_of(value, operator)) else None


def _operands(value: ir.Value, operator: str) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield the two operands of a sum or a product in both orders."""
    if node := producer_of(value, operator):
        left, right = inputs_of(node)
        yield from ((left, right), (right, left))


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Split the constant factors off a value."""
    factors = [(source, scalar(other)) for source, other in _operands(value, "Mul")]
    if (node := producer_of(value, "Div")) and (divisor := scalar(node.inputs[1])):
        factors = [(inputs_of(node)[0], 1 / divisor)]
    for source, factor in factors:
        if factor and math.isfinite(factor):
            source, inner = _unscaled(source)
            return source, factor * inner
    return value, 1.0


def _is_swapped(swapped: ir.Value, source: ir.Value, width: int) -> bool:
    node = producer_of(swapped, "Concat")
    if node is None or len(node.inputs) != 2 or node.attributes.get_int("axis") not in (-1, 3):
        return False
    halves = source_of(node.inputs[0], "Neg"), node.inputs[1]
    wanted = range(width // 2, width), range(width // 2)
    return [_features_of(half, source, width) for half in halves] == list(wanted)


def _features_of(part: ir.Value | None, source: ir.Value, width: int) -> range | None:
    """Return which features of `source` a Slice takes."""
    node = producer_of(part, "Slice")
    if node is None or node.inputs[0] is not source or len(node.inputs) < 4:
        return None
    start, end, axis, step = (*map(scalar, node.inputs[1:]), 1.0)[:4]
    if start is None or end is None or axis not in (-1, 3) or step != 1:
        return None
    return range(width)[int(start) : int(end)]


def _has_equal_halves(table: ir.Value) -> bool:
    """Tell whether a table of sines or cosines is one half twice, as the fused operator assumes."""
    table, _ = _unscaled(table)
    if node := producer_of(table, "Unsqueeze", "Cos", "Sin"):
        return _has_equal_halves(inputs_of(node)[0])
    node = producer_of(table, "Concat")
    if node is None or node.attributes.get_int("axis") != -1:
        return False
    return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]

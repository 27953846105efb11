"""Rewrites the sums that have too many terms for float32, somewhere in the range of sizes.

ONNX Runtime adds terms one after another, and torch in pairs or in float64. On noise the errors
cancel, so no probe shows them. On a page that is mostly white they all go one way: the mean of a
million equal numbers is off in its third digit, and a running phase by whole turns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from onnxport.building.inputs.plan import nearest_allowed
from onnxport.graph.builder import END, Builder, Expr
from onnxport.graph.queries import (
    Facts,
    attributes_of,
    constant,
    from_input_values,
    input_of,
    name_of,
    producer_of,
    stored_tensor,
)
from onnxport.graph.rules import Rule, each_node
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import Evaluator, Tensors, Walker
from onnxport.spec import Sizes

_MOST_TERMS = 2**14
"""A sum of so many equal numbers is off by about the tolerance."""
_MOST_RUNNING_TERMS = 2**8
"""Each step of a running sum is an output, and a sine of it needs all its digits."""
_LARGE_INPUT = 2**24
"""The values in the input that stands for the end of an open range."""
_FIRST_OPSET = 11
_NORMS = {"InstanceNormalization", "LayerNormalization"}
_SUMS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "GlobalAveragePool", *_NORMS}
Lengths = dict[int, int]
"""The axes that a node sums over, each with the largest length that it has."""


def long_sum_rules(model: ir.Model, space: SizeSpace) -> list[Rule]:
    """Return the rules for the sums of this graph that can get too long."""
    values = from_input_values(model.graph)
    nodes = [n for n in model.graph if n.op_type in (*_SUMS, "CumSum") and n.inputs[0] in values]
    nodes = [node for node in nodes if not _is_short_layer_norm(node)]
    if not nodes:
        return []
    walker = Walker(model, [name_of(node.inputs[0] or node) for node in nodes], Evaluator(model))
    lengths: dict[str, Lengths] = {}
    for sizes in _large_sizes(space):
        # The graph may fail at a large size, as at the end of a table of positions.
        tensors = walker.at(space.shapes(sizes))
        for node in nodes:
            if (name := name_of(node.outputs[0])) not in lengths and (
                found := _lengths(node, tensors)
            ) is not None:
                lengths[name] = found
        if not any(tensor.failure for tensor in tensors.values()):
            break

    def terms(node: ir.Node) -> int:
        return math.prod(lengths.get(name_of(node.outputs[0]), {}).values())

    def is_long(facts: Facts, node: ir.Node) -> bool:
        return terms(node) > _MOST_TERMS and facts.opset >= _FIRST_OPSET

    def drifts(facts: Facts, node: ir.Node) -> bool:
        # Counting the places of a mask is exact.
        return terms(node) > _MOST_RUNNING_TERMS and not _is_whole(facts, node.inputs[0])

    def in_stages(builder: Builder, node: ir.Node) -> Expr:
        return _in_stages(builder, node, lengths[name_of(node.outputs[0])])

    return [
        Rule("added up a long sum in stages", _SUMS, each_node(in_stages), is_long),
        Rule("kept a running sum in float64", {"CumSum"}, each_node(_in_float64), drifts),
    ]


def _is_short_layer_norm(node: ir.Node) -> bool:
    """Tell that from its weight, which spares most transformers the walk."""
    weight = stored_tensor(input_of(node, 1)) if node.op_type == "LayerNormalization" else None
    return weight is not None and weight.size <= _MOST_TERMS


def _large_sizes(space: SizeSpace) -> list[Sizes]:
    """Return the end of the range, and then smaller sizes down to the example's."""
    plan, names = space.plan, space.non_batch or list(space.axes)
    ends = space.base | {name: end for name in names if (end := space.axes[name].max)}
    found = [ends]
    while open_axes := [name for name in names if not space.axes[name].max]:
        doubled = found[0] | {n: nearest_allowed(plan.axes[n], 2 * found[0][n]) for n in open_axes}
        if not plan.elements(found[0]) < plan.elements(doubled) <= _LARGE_INPUT:
            break
        found.insert(0, doubled)
    return [*found[::4], space.base]


def _lengths(node: ir.Node, tensors: Tensors) -> Lengths | None:
    """Return None if the walk did not get to the node's input."""
    tensor = tensors[name_of(node.inputs[0] or node)]
    if tensor.shape is None:
        return None
    rank, settings, given = len(tensor.shape), attributes_of(node), input_of(node, 1)
    axes: Sequence[int]
    if node.op_type in ("GlobalAveragePool", "InstanceNormalization"):
        axes = range(2, rank)
    elif node.op_type == "LayerNormalization":
        axes = range(settings.get("axis", -1) % rank, rank)
    elif given is not None:
        known = tensors[name_of(given)].value if name_of(given) in tensors else constant(given)
        axes = [] if known is None else known.ravel().tolist()
    else:
        axes = [] if settings.get("noop_with_empty_axes") else settings.get("axes", range(rank))
    is_float32 = tensor.dtype == TensorProto.FLOAT
    return {axis % rank: tensor.shape[axis] or 1 for axis in axes if is_float32 and rank}


def _is_whole(facts: Facts, value: ir.Value | None) -> bool:
    cast = producer_of(value, "Cast")
    return cast is not None and facts.dtype(cast.inputs[0]) == ir.DataType.BOOL


def _in_float64(builder: Builder, node: ir.Node) -> Expr:
    wide = builder.input(0).to(np.float64)
    return wide.op("CumSum", builder.input(1), **attributes_of(node)).to(np.float32)


def _in_stages(builder: Builder, node: ir.Node, lengths: Lengths) -> Expr:
    x, settings = builder.input(0, np.float32), attributes_of(node)
    mean, total = (partial(_reduced, lengths=lengths, is_mean=flag) for flag in (True, False))
    if node.op_type in _NORMS:
        centred = x - mean(x)
        deviation = (mean(centred * centred) + settings.get("epsilon", 1e-5)).op("Sqrt")
        scale, bias = builder.input(1, np.float32), builder.optional_input(2)
        if node.op_type == "InstanceNormalization":
            per_channel = (-1, *[1] * len(lengths))
            scale, bias = scale.reshaped(*per_channel), bias and bias.reshaped(*per_channel)
        scaled = centred * (scale / deviation)
        return scaled + bias if bias else scaled
    if node.op_type == "ReduceL2":
        result = total(x * x).op("Sqrt")
    elif node.op_type in ("ReduceSum", "ReduceL1"):
        result = total(x.op("Abs") if node.op_type == "ReduceL1" else x)
    else:
        result = mean(x)
    return result if settings.get("keepdims", 1) else result.squeezed(*sorted(lengths))


def _reduced(x: Expr, lengths: Lengths, is_mean: bool) -> Expr:
    """Reduce one axis after another, and a long one block by block."""
    for axis in sorted(lengths, reverse=True):
        if lengths[axis] > _MOST_TERMS // 2:
            x = _in_blocks(x, axis, is_mean)
        else:
            x = x.averaged(axis) if is_mean else x.summed(axis)
    return x


def _in_blocks(x: Expr, axis: int, is_mean: bool) -> Expr:
    builder, shape = x.builder, x.shape()
    length, before, after = (
        shape.sliced(0, *s) for s in ((axis, axis + 1), (0, axis), (axis + 1, END))
    )
    side = length.to(np.float32).op("Sqrt").to(np.int64) + 1
    pads = builder.joined([shape * 0, before * 0, side * side - length, after * 0])
    blocks = x.op("Pad", pads).reshaped(before, side, side, after)
    if not is_mean:
        return blocks.summed(axis + 1).summed(axis).squeezed(axis)
    # Means, unlike sums, stay within the range of float16.
    share = (side * side).to(np.float32) / length.to(np.float32)
    return blocks.averaged(axis + 1).averaged(axis).squeezed(axis) * share

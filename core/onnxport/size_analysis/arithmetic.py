"""Finds float arithmetic on sizes, and has the rule that computes it in float64.

Python does that arithmetic in float64, and both exporters write it in float32. That is harmless
until the result is rounded: `int(90 * 0.7)` is 62 in Python and 63 in the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import (
    Facts,
    as_written,
    attributes_of,
    bodies_of,
    downstream,
    fed_values,
    inputs_of,
    name_of,
    nodes_in,
    reads_values,
)
from onnxport.graph.rules import Rule, each_node
from onnxport.size_analysis.walker import Tensors

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_ROUNDINGS = {"Floor", "Ceil", "Round", *_COMPARISONS}
_INEXACT = {"Mul", "Div", "Mod", "Pow", "Sqrt", "Reciprocal", "Log", "Exp"}
_ARITHMETIC = {
    *_INEXACT,
    *("Add", "Sub", "Neg", "Abs"),
    *("Min", "Max", "Where", "Cast", "CastLike", "Identity", "Squeeze", "Unsqueeze", "Reshape"),
    *_ROUNDINGS,
}


def from_sizes(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that are computed from shapes and constants alone, and from some shape.

    What an If or a Loop gives counts as an input's values do.
    """
    results = [value for node in nodes_in(graph) if bodies_of(node) for value in node.outputs]
    sources = [*fed_values(graph), *results]
    return downstream(graph, sources) - downstream(graph, sources, reads_values)


def roundings(model: ir.Model) -> list[str]:
    """Name the tensors in which a float that comes from sizes is rounded or compared.

    A size that is only cast, added or compared, as the positions of a causal mask are, stays exact.
    """
    nodes = list(nodes_in(model.graph))
    if not any(_cast_target(node) in _FLOATS for node in nodes):
        return []
    sizes, floats, inexact, found = from_sizes(model.graph), set[ir.Value](), set[ir.Value](), []
    for node in nodes:
        if node.outputs[0] not in sizes or not reads_values(node):
            continue
        target = _cast_target(node)
        reads_float = not floats.isdisjoint(node.inputs)
        gives_no_float = node.op_type in _COMPARISONS or target not in (None, *_FLOATS)
        reads_inexact = not inexact.isdisjoint(node.inputs)
        if reads_inexact and (gives_no_float or node.op_type in _ROUNDINGS):
            found.append(name_of(node.outputs[0]))
        if target in _FLOATS or (reads_float and not gives_no_float):
            floats.update(node.outputs)
            if reads_inexact or node.op_type in _INEXACT:
                inexact.update(node.outputs)
    return [*found, *_rounded_with_values(nodes, sizes, inexact)]


def _rounded_with_values(
    nodes: Sequence[ir.Node], sizes: set[ir.Value], inexact: set[ir.Value]
) -> list[str]:
    """Name the `inexact` that meet an input's values first, as in `(ids * (30 / n)).long()`."""
    behind = {value: {name_of(value)} for value in inexact}
    found = set[str]()
    for node in nodes:
        if node.outputs[0] in sizes or node.op_type not in _ARITHMETIC:
            continue
        sources = set[str]().union(*(behind.get(value, ()) for value in inputs_of(node)))
        if node.op_type in _ROUNDINGS or _cast_target(node) not in (None, *_FLOATS):
            found |= sources
        else:
            behind[node.outputs[0]] = sources
    return sorted(found)


def _cast_target(node: ir.Node) -> int | None:
    return node.attributes.get_int("to") if node.op_type == "Cast" else None


def float64_rule(model: ir.Model, tensors: Tensors, python_floats: Collection[float]) -> Rule:
    """Return the rule that computes single numbers in float64, as Python does.

    `tensors` are those that lead to the roundings, at any one size. Each keeps its name and its
    type. Arithmetic on several values at once stays in float32, since torch does that so too.
    """
    sizes = set(map(name_of, from_sizes(model.graph)))

    def check(facts: Facts, node: ir.Node) -> bool:
        names = [value.name for value in (*inputs_of(node), *node.outputs) if value.name]
        if node.outputs[0].name not in sizes or not all(name in tensors for name in names):
            return False
        floats = [tensors[name] for name in names if tensors[name].dtype == TensorProto.FLOAT]
        return bool(floats) and all(t.count == 1 and t.value is not None for t in floats)

    def rewrite(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
        return each_node(_Widening(sizes, tensors, python_floats).write)(facts, nodes)

    return Rule("computed sizes in float64, as Python does", _ARITHMETIC, rewrite, check)


@dataclass
class _Widening:
    """Writes one node after another in float64, each from the unrounded results of the earlier."""

    sizes: set[str]
    tensors: Tensors
    python_floats: Collection[float]
    _wide: dict[ir.Value | None, ir.Value] = field(default_factory=dict)
    _divisors: dict[ir.Value | None, ir.Value] = field(default_factory=dict)
    """For the result of each Reciprocal, its input in float64."""

    def write(self, builder: Builder, node: ir.Node) -> Expr:
        inputs, output = [self._widened(builder, v) for v in inputs_of(node)], node.outputs[0]
        if (dtype := self.tensors[name_of(output)].dtype) != TensorProto.FLOAT:
            unchanged = ir.DataType(dtype or TensorProto.INT64).numpy()
            return builder.add(node.op_type, inputs, unchanged, **attributes_of(node))
        if node.op_type in ("Cast", "CastLike"):
            result = builder.add("Cast", inputs[:1], np.float64, to=TensorProto.DOUBLE)
        elif node.op_type == "Mul" and node.inputs[0] in self._divisors:
            # A trace records `800 / size` as `size.reciprocal() * 800`, which rounds twice.
            result = builder.add("Div", [inputs[1], self._divisors[node.inputs[0]]], np.float64)
        else:
            result = builder.add(node.op_type, inputs, np.float64, **attributes_of(node))
        if node.op_type == "Reciprocal":
            self._divisors[output] = inputs[0]
        self._wide[output] = result.value
        return result.to(np.float32)

    def _widened(self, builder: Builder, value: ir.Value) -> ir.Value:
        known = self.tensors[name_of(value)].value
        if value in self._wide or known is None or known.dtype != np.float32:
            return self._wide.get(value, value)
        if value.name in self.sizes:
            return Expr(builder, value, known.dtype).to(np.float64).value
        number = as_written(known.item(), self.python_floats)
        return builder.constant(np.full(known.shape, number), np.float64).value

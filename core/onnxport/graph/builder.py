"""Writes new nodes as Python arithmetic, at whichever opset the graph has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnxport.graph import fused
from onnxport.graph.queries import Facts, input_of
from onnxport.graph.store import REPLACES

INT64 = np.dtype(np.int64)
END = 2**62
"""Past the end of any axis."""
_AXES_AS_INPUT = {
    "Squeeze": 13,
    "Unsqueeze": 13,
    "ReduceSum": 13,
    "ReduceMean": 18,
    "ReduceMax": 18,
}
"""The opset from which each operator takes its axes as an input, and not as an attribute."""


@dataclass(frozen=True, eq=False)
class Expr:
    """A value with its dtype. A number beside it in arithmetic becomes a constant of that dtype."""

    builder: Builder
    value: ir.Value
    dtype: np.dtype[Any]

    def op(self, operator: str, *others: Expr | float | None, **attributes: Any) -> Expr:
        """Add a node with this as its first input, and a result of the same dtype."""
        rest = [None if other is None else self._like_me(other) for other in others]
        return self.builder.add(operator, [self, *rest], self.dtype, **attributes)

    def test(self, operator: str, *others: Expr | float) -> Expr:
        """Add a node with this as its first input, and a boolean result."""
        return self.builder.add(operator, [self, *map(self._like_me, others)], bool)

    def __add__(self, other: Expr | float) -> Expr:
        return self.op("Add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self._like_me(other) - self

    def __mul__(self, other: Expr | float) -> Expr:
        return self.op("Mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        """Divide as ONNX does, which rounds integers towards zero."""
        return self.op("Div", other)

    def __mod__(self, other: Expr | int) -> Expr:
        return self.op("Mod", other)

    def __and__(self, other: Expr) -> Expr:
        return self.op("And", other)

    def __or__(self, other: Expr) -> Expr:
        return self.op("Or", other)

    def __invert__(self) -> Expr:
        return self.op("Not")

    def __matmul__(self, other: Expr) -> Expr:
        return self.op("MatMul", other)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.test("Less", other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self.test("Greater", other)

    def equals(self, other: Expr | float) -> Expr:
        return self.test("Equal", other)

    def where(self, condition: Expr, otherwise: Expr | float) -> Expr:
        return self.builder.add("Where", [condition, self, self._like_me(otherwise)], self.dtype)

    def at_least(self, low: Expr | float) -> Expr:
        return self._like_me(low).where(self < low, self)

    def at_most(self, high: Expr | float) -> Expr:
        return self._like_me(high).where(self > high, self)

    def to(self, dtype: DTypeLike) -> Expr:
        if np.dtype(dtype) == self.dtype:
            return self
        element = ir.DataType.from_numpy(np.dtype(dtype))
        return self.builder.add("Cast", [self], dtype, to=int(element))

    def shape(self) -> Expr:
        return self.builder.add("Shape", [self], INT64)

    def size(self, axis: int) -> Expr:
        """Return an axis's length as a tensor of one element, a constant wherever it is known."""
        shape = self.builder.facts.shape(self.value)
        if shape and shape[axis] is not None:
            return self.builder.constant([shape[axis]])
        return self.shape().sliced(0, axis, axis + 1 or END)

    def reshaped(self, *sizes: Expr | int) -> Expr:
        """Reshape as ONNX does: 0 keeps a size and -1 takes the rest. A tensor may hold several."""
        return self.op("Reshape", self.builder.joined(sizes))

    def transposed(self, *order: int) -> Expr:
        return self.op("Transpose", perm=order)

    def sliced(self, axis: int, start: Expr | int, end: Expr | int) -> Expr:
        return self.op("Slice", *(self.builder.joined([n]) for n in (start, end, axis)))

    def taken(self, axis: int, indices: Expr) -> Expr:
        return self.op("Gather", indices, axis=axis)

    def unsqueezed(self, *axes: int) -> Expr:
        return self._with_axes("Unsqueeze", axes)

    def squeezed(self, *axes: int) -> Expr:
        return self._with_axes("Squeeze", axes)

    def summed(self, axis: int) -> Expr:
        """Sum over an axis, which stays with one element."""
        return self._with_axes("ReduceSum", [axis])

    def averaged(self, axis: int) -> Expr:
        """Take the mean over an axis, which stays with one element."""
        return self._with_axes("ReduceMean", [axis])

    def highest(self, axis: int) -> Expr:
        """Take the maximum over an axis, which stays with one element."""
        return self._with_axes("ReduceMax", [axis])

    def _with_axes(self, operator: str, axes: Sequence[int]) -> Expr:
        if self.builder.facts.opset < _AXES_AS_INPUT[operator]:
            return self.op(operator, axes=axes)
        return self.op(operator, self.builder.constant(axes))

    def _like_me(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else self.builder.constant(other, self.dtype)


class Builder:
    """Collects the nodes that are to replace one node, or to go before it."""

    def __init__(self, facts: Facts, node: ir.Node, prefix: str = "") -> None:
        """The new nodes are named after `node`, unless they get a `prefix` of their own."""
        self.facts, self._node = facts, node
        self.nodes: list[ir.Node] = []
        # Only the name of an output is sure to be unique. The node's own leads to its source line.
        output = next(value.name for value in node.outputs if value.name)
        self._prefix = prefix or f"{node.name or ''}{REPLACES}{output}"

    def input(self, position: int, dtype: DTypeLike | None = None) -> Expr:
        """Return an input that the node must have. Give its `dtype` if the operator fixes that."""
        value = self._node.inputs[position]
        assert value is not None
        return self.read(value) if dtype is None else Expr(self, value, np.dtype(dtype))

    def optional_input(self, position: int) -> Expr | None:
        return None if input_of(self._node, position) is None else self.input(position)

    def read(self, value: ir.Value) -> Expr:
        """Return any value of the graph. One of unknown dtype is taken for float32."""
        return Expr(self, value, (self.facts.dtype(value) or ir.DataType.FLOAT).numpy())

    def add(
        self,
        operator: str,
        inputs: Sequence[Expr | ir.Value | None],
        result: DTypeLike,
        /,
        **attributes: Any,
    ) -> Expr:
        """Add a node with one output, whose dtype is `result`."""
        return self.add_with_outputs(operator, inputs, [result], **attributes)[0]

    def add_with_outputs(
        self,
        operator: str,
        inputs: Sequence[Expr | ir.Value | None],
        results: Sequence[DTypeLike],
        /,
        **attributes: Any,
    ) -> list[Expr]:
        """Add a node that has an output for each dtype in `results`."""
        values = [given.value if isinstance(given, Expr) else given for given in inputs]
        while values and values[-1] is None:
            values.pop()
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        node = ir.node(operator, values, attributes, num_outputs=len(results), name=name)
        for position, value in enumerate(node.outputs):
            value.name = f"{name}_{position}" if position else name
        self.nodes.append(node)
        return [Expr(self, v, np.dtype(t)) for v, t in zip(node.outputs, results, strict=True)]

    def add_runtime_operator(
        self,
        operator: str,
        inputs: Sequence[Expr | ir.Value | None],
        outputs: int = 1,
        **attributes: Any,
    ) -> list[Expr]:
        """Add one of ONNX Runtime's own operators, whose outputs are float32."""
        made = self.add_with_outputs(operator, inputs, [np.float32] * outputs, **attributes)
        self.nodes[-1].domain = fused.DOMAIN
        return made

    def constant(self, numbers: Any, dtype: DTypeLike = INT64) -> Expr:
        return self.add("Constant", [], dtype, value=ir.Tensor(np.array(numbers, dtype)))

    def joined(self, parts: Sequence[Expr | int], axis: int = 0) -> Expr:
        """Concatenate tensors. A whole number stands for an int64 tensor of one element."""
        if not any(isinstance(part, Expr) for part in parts):
            return self.constant(parts)
        first, *rest = (p if isinstance(p, Expr) else self.constant([p]) for p in parts)
        return first.op("Concat", *rest, axis=axis) if rest else first

    def counting(self, count: Expr) -> Expr:
        """Return 0, 1, 2 and so on, for a `count` of one element."""
        return self.constant(0).op("Range", count.squeezed(0), 1)

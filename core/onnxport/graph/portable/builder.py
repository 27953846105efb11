"""Lets a form be written as arithmetic, at whichever opset the graph has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from onnxport.graph.facts import GraphFacts, input_of
from onnxport.graph.node_writer import NodeWriter

INT64 = np.dtype(np.int64)
END = 2**62
"""Past the end of any axis."""
REPLACES = "//"
"""In a new node's name, this follows the name of the node that it replaces."""
_AXES_AS_INPUT = 13


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. A number beside it in arithmetic becomes a constant of its dtype."""

    builder: Builder
    name: str
    dtype: np.dtype[Any]

    def op(self, operator: str, *others: Value | float, **attributes: Any) -> Value:
        """A node with this as its first input, and a result of the same dtype."""
        names = [self._like_me(other).name for other in others]
        return self._named(self.builder.add(operator, self.name, *names, **attributes))

    def __add__(self, other: Value | float) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Value:
        return self._like_me(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self.op("Mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        """Integers are rounded towards zero."""
        return self.op("Div", other)

    def __matmul__(self, other: Value) -> Value:
        return self.op("MatMul", other)

    def __lt__(self, other: Value | float) -> Value:
        return Value(self.builder, self.op("Less", other).name, np.dtype(bool))

    def __gt__(self, other: Value | float) -> Value:
        return Value(self.builder, self.op("Greater", other).name, np.dtype(bool))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        names = condition.name, self.name, self._like_me(otherwise).name
        return self._named(self.builder.add("Where", *names))

    def at_least(self, low: Value | float) -> Value:
        return self._like_me(low).where(self < low, self)

    def at_most(self, high: Value | float) -> Value:
        return self._like_me(high).where(self > high, self)

    def to(self, dtype: DTypeLike) -> Value:
        if np.dtype(dtype) == self.dtype:
            return self
        return Value(self.builder, self.builder.cast(self.name, dtype), np.dtype(dtype))

    def shape(self) -> Value:
        return Value(self.builder, self.builder.add("Shape", self.name), INT64)

    def size(self, axis: int) -> Value:
        """As a tensor of one element. It is a constant wherever the size is known."""
        shape = self.builder.facts.shape(self.name)
        if shape and shape[axis] is not None:
            return self.builder.numbers([shape[axis]])
        return self.shape().sliced(0, axis, axis + 1 or END)

    def reshaped(self, *sizes: Value | int) -> Value:
        """As in ONNX, 0 keeps a size and -1 takes the rest. A tensor may hold several sizes."""
        return self.op("Reshape", self.builder.joined(sizes))

    def transposed(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def sliced(self, axis: int, start: Value | int, end: Value | int) -> Value:
        return self.op("Slice", *(self.builder.joined([n]) for n in (start, end, axis)))

    def unsqueezed(self, *axes: int) -> Value:
        return self._with_axes("Unsqueeze", axes)

    def squeezed(self, *axes: int) -> Value:
        return self._with_axes("Squeeze", axes)

    def summed(self, axis: int) -> Value:
        """The axis stays, with one element."""
        return self._with_axes("ReduceSum", [axis])

    def _with_axes(self, operator: str, axes: Sequence[int]) -> Value:
        if self.builder.facts.opset < _AXES_AS_INPUT:
            return self.op(operator, axes=axes)
        return self.op(operator, self.builder.numbers(axes))

    def _like_me(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.numbers(other, self.dtype)

    def _named(self, name: str) -> Value:
        return Value(self.builder, name, self.dtype)


class Builder(NodeWriter):
    """Collects the nodes that replace one node."""

    def __init__(self, node: onnx.NodeProto, facts: GraphFacts) -> None:
        # Only the name of an output is sure to be unique. The node's own leads to its source line.
        super().__init__(f"{node.name}{REPLACES}{next(filter(None, node.output))}")
        self.facts, self._node = facts, node

    def input(self, position: int) -> Value | None:
        """None for an optional input that the node does not have."""
        return self.tensor(name) if (name := input_of(self._node, position)) else None

    def tensor(self, name: str) -> Value:
        element = self.facts.element_type(name) or onnx.TensorProto.FLOAT
        return Value(self, name, helper.tensor_dtype_to_np_dtype(element))

    def numbers(self, value: Any, dtype: DTypeLike = INT64) -> Value:
        return Value(self, self.constant(value, dtype), np.dtype(dtype))

    def joined(self, parts: Sequence[Value | int], axis: int = 0) -> Value:
        if not any(isinstance(part, Value) for part in parts):
            return self.numbers(parts)
        first, *rest = (p if isinstance(p, Value) else self.numbers([p]) for p in parts)
        return first.op("Concat", *rest, axis=axis) if rest else first

    def counting(self, count: Value) -> Value:
        """0, 1, 2 and so on, for a `count` of one element."""
        return self.numbers(0).op("Range", count.squeezed(0), 1)

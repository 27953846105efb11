"""Writes a whole graph as Python arithmetic, with loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnxport.graph.builder import END, INT64, Builder, Expr
from onnxport.graph.queries import Facts

PREFIX = "end_to_end"


class Writer(Builder):
    """A builder that starts from nothing. A size or an index is an int64 tensor of one element."""

    def __init__(self, opset: int, has_float64: bool = True) -> None:
        self.widest_float = "f8" if has_float64 else "f4"
        empty = ir.Graph([], [], nodes=[], opset_imports={"": opset})
        self.facts, self.nodes, self._prefix = Facts(ir.Model(empty, ir_version=7)), [], PREFIX
        self._constants: dict[tuple[object, ...], Expr] = {}

    def constant(self, numbers: Any, dtype: DTypeLike = INT64) -> Expr:
        array = np.array(numbers, dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = super().constant(array, dtype)
        return self._constants[key]

    def given(self, name: str, dtype: DTypeLike, shape: Sequence[int | str] | None) -> Expr:
        """Return a value that no node computes, as an input of a graph."""
        return _declared(Expr(self, ir.Value(name=name), np.dtype(dtype)), shape)

    def named(self, source: Expr, name: str, shape: Sequence[int | str] | None = None) -> Expr:
        copy = source.op("Identity")
        copy.value.name = name
        return _declared(copy, shape)

    def zeros(self, dtype: DTypeLike, *sizes: Expr | int) -> Expr:
        return self.constant(0, dtype).op("Expand", self.joined(sizes))

    def loop(
        self, count: Expr, body: Callable[..., Sequence[Expr]], *carried: Expr
    ) -> Sequence[Expr]:
        """Call `body(index, *carried)` so many times, which must be at least once.

        It returns the next carried values, and then any others. Those come out stacked.
        """

        def with_inputs() -> tuple[list[Expr], list[Expr]]:
            index = self.given(f"{self._prefix}/index", INT64, [])
            goes_on = self.given(f"{self._prefix}/goes_on", bool, [])
            held = [self.given(f"{self._prefix}/{n}", v.dtype, None) for n, v in enumerate(carried)]
            return [index, goes_on, *held], [goes_on, *body(index.reshaped(1), *held)]

        graph, dtypes = self._body("turn", with_inputs)
        starts = [count.squeezed(0), self.constant(True, bool), *carried]
        return self.add_with_outputs("Loop", starts, dtypes[1:], body=graph)

    def choice(self, condition: Expr, then: Callable[[], Expr], other: Callable[[], Expr]) -> Expr:
        first, (dtype,) = self._body("then", lambda: ([], [then()]))
        second, _ = self._body("else", lambda: ([], [other()]))
        return self.add("If", [condition], dtype, then_branch=first, else_branch=second)

    def _body(
        self, word: str, write: Callable[[], tuple[list[Expr], list[Expr]]]
    ) -> tuple[ir.Graph, list[DTypeLike]]:
        """Collect in a graph what `write` adds. It returns that graph's inputs and outputs."""
        outer = self.nodes, self._prefix, dict(self._constants)
        name = f"{self._prefix}/{word}_{len(self.nodes)}"
        self.nodes, self._prefix = [], name
        inputs, results = write()
        outputs = [self.named(v, f"{name}/result_{n}").value for n, v in enumerate(results)]
        graph = ir.Graph([each.value for each in inputs], outputs, nodes=self.nodes, name=name)
        self.nodes, self._prefix, self._constants = outer
        return graph, [each.dtype for each in results]


def _declared(value: Expr, shape: Sequence[int | str] | None) -> Expr:
    value.value.type = ir.TensorType(ir.DataType.from_numpy(value.dtype))
    value.value.shape = None if shape is None else ir.Shape(shape)
    return value


def writer_of(value: Expr) -> Writer:
    assert isinstance(value.builder, Writer)
    return value.builder


def padded(values: Expr, before: Sequence[Expr | int], after: Sequence[Expr | int]) -> Expr:
    """Add zeros before and after each axis."""
    return values.op("Pad", values.builder.joined([*before, *after]))


def merged(values: Expr) -> Expr:
    """Make one axis of the first two."""
    return values.reshaped(values.size(0) * values.size(1), values.shape().sliced(0, 2, END))


def picked(table: Expr, places: Expr) -> Expr:
    """Take [images, count] places from the second axis of [images, places, ...]."""
    starts = table.builder.counting(table.size(0)) * table.size(1)
    return merged(table).taken(0, places + starts.unsqueezed(1))


def count_of(flags: Expr, axis: int) -> Expr:
    """Count along an axis, which stays with one element."""
    return flags.to(np.float32).summed(axis).to(INT64)

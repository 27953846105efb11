"""Finds the large matrices of a graph, and writes the nodes that read them in 4 or 8 bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.graph import fused
from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import (
    attributes_of,
    constant,
    input_of,
    inputs_of,
    name_of,
    nodes_in,
    producer_of,
)
from onnxport.graph.rules import Rule, apply_rules, each_node
from onnxport.precision.language.blocks import BLOCK, Blocks
from onnxport.precision.source import Source, add_initializer, named_node
from onnxport.spec import Array

_SMALLEST_SIDE = 16
"""A narrower matrix, such as the router of experts, is small and decides much."""


@dataclass(frozen=True)
class Matrix:
    """A stored weight as [rows, columns], with a row for each output or for each token."""

    name: str
    is_transposed: bool
    """Whether the file holds it as [columns, rows]."""
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def read(self, graph: ir.Graph) -> Array:
        array = np.asarray(constant(graph.initializers[self.name]))
        return array.T if self.is_transposed else array


@dataclass(frozen=True)
class Quantized:
    bits: int
    integers: ir.TensorProtocol
    scales: ir.TensorProtocol

    @classmethod
    def kept_by(cls, source: Source, bits: int, blocks: Blocks) -> Quantized:
        return cls(bits, source.keep(blocks.integers), source.keep(blocks.scales))


def readers_by_matrix(graph: ir.Graph) -> dict[Matrix, list[ir.Node]]:
    """Return the products and lookups of each matrix. A tied head shares that of the embedding."""
    found: dict[Matrix, list[ir.Node]] = {}
    for node in nodes_in(graph):
        if (matrix := matrix_of(node)) and matrix.name in graph.initializers:
            found.setdefault(matrix, []).append(node)
    return found


def matrix_of(node: ir.Node) -> Matrix | None:
    settings = attributes_of(node) if node.op_type in ("Gather", "Gemm") else {}
    usual = {"axis": 0, "alpha": 1, "beta": 1, "transA": 0}
    is_usual = all(settings.get(name, value) == value for name, value in usual.items())
    if node.domain or node.op_type not in ("Gather", "Gemm", "MatMul") or not is_usual:
        return None
    weight = inputs_of(node)[node.op_type != "Gather"]
    is_transposed = node.op_type != "Gather" and not settings.get("transB")
    if (turn := producer_of(weight, "Transpose")) and attributes_of(turn).get("perm") != [0, 1]:
        weight, is_transposed = inputs_of(turn)[0], not is_transposed
    tensor = weight.const_value if weight.is_initializer() else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2:
        return None
    rows, columns = tensor.shape.numpy()[:: -1 if is_transposed else 1]
    if min(rows, columns) < _SMALLEST_SIDE:
        return None
    return Matrix(name_of(weight), is_transposed, rows, columns)


def quantize(model: ir.Model, chosen: Mapping[Matrix, Quantized]) -> None:
    """Make the model read these in place of its matrices."""
    graph, stored = model.graph, {}
    for matrix, new in chosen.items():
        name = f"{matrix.name}/{'columns' if matrix.is_transposed else 'rows'}"
        integers = add_initializer(graph, f"{name}/int{new.bits}", new.integers)
        halves = add_initializer(graph, f"{name}/scales", new.scales)
        # The runtime folds this as it loads. In fp16 the scales take half a bit for each weight.
        widen = named_node("Cast", [halves], f"{name}/float32", to=int(ir.DataType.FLOAT))
        graph.insert_before(graph[0], widen)
        stored[matrix] = new.bits, integers, widen.outputs[0]
    rewrite = each_node(partial(_write, stored))
    apply_rules(model, [Rule("quantized weights", ("Gather", "Gemm", "MatMul"), rewrite)])
    model.opset_imports[fused.DOMAIN] = 1


def _write(
    stored: Mapping[Matrix, tuple[int, ir.Value, ir.Value]], builder: Builder, node: ir.Node
) -> Expr | None:
    if (matrix := matrix_of(node)) is None or matrix not in stored:
        return None
    bits, integers, scales = stored[matrix]
    if node.op_type == "Gather":
        table = Expr(builder, integers, np.dtype(np.uint8)).reshaped(matrix.rows, -1)
        inputs = [table, node.inputs[1], scales]
        (rows,) = builder.add_runtime_operator(fused.LOOKUP, inputs, bits=bits, block_size=BLOCK)
        return rows.sliced(-1, 0, matrix.columns) if matrix.columns % BLOCK else rows
    (product,) = builder.add_runtime_operator(
        fused.PRODUCT,
        [node.inputs[0], integers, scales],
        K=matrix.columns,
        N=matrix.rows,
        bits=bits,
        block_size=BLOCK,
        accuracy_level=4,
    )
    bias = input_of(node, 2)
    return product if bias is None else product + Expr(builder, bias, product.dtype)

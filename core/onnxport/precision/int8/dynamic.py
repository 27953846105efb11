"""Dynamic int8: weights in int8, and the range of each layer's input found anew on each call.

The graph has the form that ONNX Runtime's own quantizer writes, which runtimes know how to fuse.
That quantizer would hold several copies of all weights, and round them again for each trial.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import attributes_of, constant, downstream, input_of, inputs_of, name_of
from onnxport.graph.rules import Outputs, Rule, apply_rules, each_node
from onnxport.precision.int8.smoothing import Measured, scaling_norm
from onnxport.precision.int8.weighted import SEVEN_BITS, UNSIGNED, WeightKind, kinds_to_try
from onnxport.precision.rounding import rounded
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source, add_initializer
from onnxport.spec import Array

_WITHOUT_VALUES = ("Shape", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
"""Their results keep nothing of their input's scale."""
_RUNTIME_DOMAIN = "com.microsoft"
_LSTM_INPUTS = 8


def dynamic_nodes(graph: ir.Graph, is_portable: bool) -> list[ir.Node]:
    """Return the nodes whose weights can be held in int8.

    An int8 LSTM is an operator of ONNX Runtime's own, which a portable file does without.
    """
    kinds = ("Gemm", "MatMul", "Gather", *(() if is_portable else ("LSTM",)))
    return [
        node
        for node in graph
        if node.op_type in kinds and not node.domain and _has_usual_form(node)
        if all(w.is_initializer() and w.dtype == ir.DataType.FLOAT for w in weights_of(node))
    ]


def _has_usual_form(node: ir.Node) -> bool:
    given, usual = attributes_of(node), {"alpha": 1, "beta": 1, "transA": 0, "layout": 0}
    return all(given.get(name, value) == value for name, value in usual.items())


def weights_of(node: ir.Node) -> list[ir.Value]:
    inputs = inputs_of(node)
    return {"Gather": inputs[:1], "LSTM": inputs[1:3]}.get(node.op_type, inputs[1:2])


def reading_raw(graph: ir.Graph, inputs: Iterable[ir.Value]) -> list[ir.Node]:
    """Return the layers that get the columns of these inputs before any other has mixed them."""
    stops = WEIGHTED_OPS.union(_WITHOUT_VALUES)
    raw = downstream(graph, inputs, lambda node: node.op_type not in stops)
    return [node for node in graph if node.op_type in WEIGHTED_OPS and node.inputs[0] in raw]


def dynamic_settings(
    source: Source, nodes: Collection[ir.Node], measured: Mapping[str, Measured] | None = None
) -> list[Setting]:
    """Return the ways to convert these nodes of the source, the fastest first.

    `measured` has what samples have shown of their inputs, by the names of the nodes.
    """
    weights = _Weights(source, measured or {})

    def convert(kind: WeightKind, kept: frozenset[str]) -> ir.Model:
        chosen = {name_of(node): node for node in nodes if node.name not in kept}
        tables = {name_of(weights_of(n)[0]) for n in chosen.values() if n.op_type == "Gather"}
        model = source.copy()
        rewrite = each_node(_Writer(model, weights, kind, tables, chosen).write)
        apply_rules(model, [Rule("computed in int8", None, rewrite, lambda _, n: n.name in chosen)])
        return model

    return [Setting(kind.label, partial(convert, kind)) for kind in kinds_to_try(symmetric=False)]


@dataclass(frozen=True)
class _Form:
    """How a weight is stored."""

    largest: int | None
    """The largest signed integer, or None for unsigned ones with a zero point."""
    by_column: bool = True
    """Whether each column has a step of its own."""
    transposed: bool = False
    for_lstm: bool = False
    """An LSTM takes its steps as [directions, columns], and a MatMul with an axis between."""


_TABLE = _Form(None, by_column=False)


class _Weights:
    """Rounds each weight once for all trials."""

    def __init__(self, source: Source, measured: Mapping[str, Measured]) -> None:
        self._source, self.measured = source, measured
        self._by_weight = {name_of(weights_of(m.layer.node)[0]): m for m in measured.values()}
        self._rounded: dict[tuple[str, _Form], list[ir.TensorProtocol]] = {}

    def rounded(self, weight: ir.Value, form: _Form) -> list[ir.TensorProtocol]:
        """Return the integers, the steps and the zero points."""
        if (key := (name_of(weight), form)) not in self._rounded:
            if measured := self._by_weight.get(name_of(weight)):
                arrays = _quantize_measured(measured, form)
            else:
                arrays = _quantize(np.asarray(constant(weight)), form)
            self._rounded[key] = [self._source.keep(array) for array in arrays]
        return self._rounded[key]


def _quantize_measured(measured: Measured, form: _Form) -> list[Array]:
    """Round the weight of a product whose input is scaled, so that its outputs change least."""
    scales = measured.layer.per_column(measured.scales)
    matrices = measured.layer.matrices() * scales
    if form.largest is None:
        return _quantize(matrices[0].T, _Form(None))
    steps = np.abs(matrices[0]).max(1) / form.largest
    steps[steps < np.finfo(np.float32).tiny] = 1
    found = rounded(matrices, steps, form.largest, measured.moments, scales, has_bias=False)
    return [found.integers[0].T, steps, np.zeros(steps.shape, np.int8)]


def _quantize(weight: Array, form: _Form) -> list[Array]:
    """Round a weight to the nearest integers, and return them with their steps and zero points."""
    weight = weight.swapaxes(-1, -2) if form.transposed else weight
    axis = -2 if form.by_column and weight.ndim > 1 else None
    low = weight.min(axis, initial=0, keepdims=True).astype(np.float64)
    high = weight.max(axis, initial=0, keepdims=True).astype(np.float64)
    if form.largest:
        ends, steps = (-form.largest, form.largest), np.maximum(-low, high) / form.largest
    else:
        ends, steps = (0, 255), (high - low) / 255
    dtype = np.int8 if form.largest else np.uint8
    steps = np.where(steps < np.finfo(np.float32).tiny, 1, steps)
    zeros = np.zeros_like(steps) if form.largest else np.rint(-low / steps)
    steps, zeros = steps.astype(np.float32), zeros.astype(dtype)
    # This works in place, since one table may be half of a model.
    units = np.asarray(weight / steps)
    np.rint(units, out=units)
    units += zeros
    integers = units.clip(*ends, out=units).astype(dtype)
    if axis is None or weight.ndim == 2 or form.for_lstm:
        steps, zeros = steps.squeeze(axis), zeros.squeeze(axis)
    return [integers, steps, zeros]


@dataclass
class _Writer:
    """Builds the int8 form of each node of one trial."""

    model: ir.Model
    weights: _Weights
    kind: WeightKind
    tables: Collection[str]
    """The weights that a Gather reads in int8. A product with one of them shares its integers."""
    chosen: Collection[str]
    """The names of the nodes that are converted."""
    _inputs: dict[ir.Value, list[ir.Value]] = field(default_factory=dict)
    """The integers, the step and the zero point of each activation that has been quantized."""
    _row_peaks: dict[ir.Value, Expr] = field(default_factory=dict)
    """For an activation whose rows were divided first, by what."""
    _stored: dict[tuple[ir.Value, _Form], list[ir.Value]] = field(default_factory=dict)

    def write(self, builder: Builder, node: ir.Node) -> Outputs:
        if node.op_type == "Gather":
            return self._lookup(builder, node)
        if node.op_type == "LSTM":
            return self._lstm(builder, node)
        return self._product(builder, node)

    @property
    def _largest(self) -> int:
        # Two products of 255 and 64 still fit in 16 bits.
        return 64 if self.kind is SEVEN_BITS else 127

    def _lookup(self, builder: Builder, node: ir.Node) -> Expr:
        table, indices = inputs_of(node)
        integers, step, zero = self._store(table, _TABLE)
        rows = builder.add("Gather", [integers, indices], np.uint8, **attributes_of(node))
        self._inputs[node.outputs[0]] = [rows.value, step, zero]
        return builder.add("DequantizeLinear", [rows, step, zero], np.float32)

    def _product(self, builder: Builder, node: ir.Node) -> Expr:
        data, weight = inputs_of(node)[:2]
        if data not in self._inputs:
            types = [np.uint8, np.float32, np.uint8]
            scaled = self._scaled(builder, node)
            made = builder.add_with_outputs("DynamicQuantizeLinear", [scaled], types)
            self._inputs[data] = [each.value for each in made]
        is_transposed = bool(attributes_of(node).get("transB"))
        form = _Form(None if self.kind is UNSIGNED else self._largest, transposed=is_transposed)
        is_table = weight.name in self.tables and not is_transposed
        left, left_step, left_zero = self._inputs[data]
        right, right_step, right_zero = self._store(weight, _TABLE if is_table else form)
        # Even zeros cost a little time.
        zeros = [left_zero] if form.largest and not is_table else [left_zero, right_zero]
        sums = builder.add("MatMulInteger", [left, right, *zeros], np.int32)
        result = sums.to(np.float32) * builder.add("Mul", [left_step, right_step], np.float32)
        if data in self._row_peaks:
            result *= self._row_peaks[data]
        bias = input_of(node, 2)
        return result if bias is None else builder.add("Add", [result, bias], np.float32)

    def _scaled(self, builder: Builder, node: ir.Node) -> ir.Value:
        """Return the input of a product, with its rows or its channels scaled to like sizes."""
        data, measured = inputs_of(node)[0], self.weights.measured.get(name_of(node))
        if measured and measured.row_floor:
            rows = builder.read(data)
            peaks = self._row_peaks[data] = rows.highest(-1).op("Max", measured.row_floor)
            return (rows * peaks.op("Reciprocal")).value
        if measured is None or (measured.scales == 1).all():
            return data
        products = [n for n in data.consumers() if n.name in self.weights.measured]
        if norm := scaling_norm(data, [n for n in products if n.name in self.chosen]):
            for position, weight in enumerate(inputs_of(norm)[1:], 1):
                scaled = np.asarray(constant(weight)) / measured.scales
                name = f"{data.name}/scaled{position}"
                norm.replace_input_with(position, add_initializer(self.model.graph, name, scaled))
            return data
        factors = add_initializer(self.model.graph, f"{data.name}/factors", 1 / measured.scales)
        return builder.add("Mul", [data, factors], np.float32).value

    def _lstm(self, builder: Builder, node: ir.Node) -> list[Expr]:
        inputs, scaling = [input_of(node, position) for position in range(_LSTM_INPUTS)], []
        for position, weight in enumerate(weights_of(node), 1):
            form = _Form(self._largest, transposed=True, for_lstm=True)
            inputs[position], step, zero = self._store(weight, form)
            scaling += [step, zero]
        attributes = {k: v for k, v in attributes_of(node).items() if k != "layout"}
        types = [np.float32] * len(node.outputs)
        made = builder.add_with_outputs(
            "DynamicQuantizeLSTM", [*inputs, *scaling], types, **attributes
        )
        builder.nodes[-1].domain = _RUNTIME_DOMAIN
        self.model.opset_imports.setdefault(_RUNTIME_DOMAIN, 1)
        return made

    def _store(self, weight: ir.Value, form: _Form) -> list[ir.Value]:
        """Return initializers with the integers, the steps and the zero points of a weight."""
        if (weight, form) not in self._stored:
            earlier = sum(other is weight for other, _ in self._stored)
            names = [f"{weight.name}/{part}{earlier or ''}" for part in ("int8", "step", "zero")]
            tensors = zip(names, self.weights.rounded(weight, form), strict=True)
            self._stored[weight, form] = [add_initializer(self.model.graph, *t) for t in tensors]
        return self._stored[weight, form]

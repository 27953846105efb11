"""Dynamic int8, with ONNX Runtime's quantizer: int8 weights, and ranges found on each call."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
import onnx_ir
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

from onnxport.graph import store
from onnxport.graph.dataflow import inputs_read
from onnxport.precision.int8.weight_kinds import SEVEN_BITS, WeightKind, kinds_to_try
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source

_PORTABLE = ("Gemm", "MatMul", "Gather")
_WITHOUT_VALUES = ("Shape", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
"""Their results keep nothing of their input's scale."""


def dynamic_nodes(source: Source, is_portable: bool) -> list[onnx.NodeProto]:
    """An int8 LSTM is an operator of ONNX Runtime's own, which a portable file does without."""
    graph, kinds = source.model.graph, _PORTABLE if is_portable else (*_PORTABLE, "LSTM")
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return [node for node in graph.node if node.op_type in kinds and weight_of(node) in floats]


def reading_raw(graph: onnx.GraphProto, inputs: set[str]) -> set[str]:
    """Name the nodes that get the columns of these inputs before any layer has mixed them."""
    raw, readers = set(inputs), set()
    for node in graph.node:
        if node.op_type not in _WITHOUT_VALUES and raw.intersection(inputs_read(node)):
            if node.op_type in WEIGHTED_OPS:
                readers |= {node.name} if node.input[0] in raw else set()
            else:
                raw.update(node.output)
    return readers


def weight_of(node: onnx.NodeProto) -> str:
    return node.input[0] if node.op_type == "Gather" else node.input[1]


def dynamic_settings(
    source: Source, nodes: list[onnx.NodeProto], spared: set[str]
) -> list[Setting]:
    """Return the ways to convert `nodes`. Those named in `spared` always stay in float32."""
    # The quantizer turns each Gemm into a MatMul first.
    operators = sorted({"MatMul", *(node.op_type for node in nodes)})
    return [
        Setting(kind.label, partial(_convert, source, operators, kind, spared))
        for kind in kinds_to_try(symmetric=False)
    ]


def _convert(
    source: Source, operators: list[str], kind: WeightKind, spared: set[str], kept: frozenset[str]
) -> onnx.ModelProto:
    path, kept = source.folder / "dynamic.onnx", kept | spared
    model = source.copy()
    model.graph.ClearField("value_info")  # stale once the weights of a Gemm are transposed
    quantization.quantize_dynamic(
        model,
        path,
        operators,
        per_channel=True,
        reduce_range=kind is SEVEN_BITS,
        weight_type=QuantType.QInt8 if kind.dtype is np.int8 else QuantType.QUInt8,
        nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # what a Gemm becomes
    )
    return _sorted(store.load(path))


def _sorted(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantizer's own sort overlooks the tensors that the bodies of an If read."""
    editable = onnx_ir.from_proto(model)
    editable.graph.sort()
    return onnx_ir.to_proto(editable)

"""int8, with ONNX Runtime's quantizers, and the few of their settings that matter."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
import onnx_ir
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from onnxport.graph import store
from onnxport.precision.ranges import Range
from onnxport.precision.source import WEIGHTED_OPS, Setting, Source

_WEIGHTED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_BETWEEN = ["Add", "Relu", "Clip", "MaxPool", "Concat"]
"""Operators between convolutions. In float32 each would need a conversion on both sides."""
_DYNAMIC = ["Gemm", "MatMul", "Gather", "LSTM"]
# Each setting's weight type and `reduce_range`. On x86 without VNNI, int8 kernels add pairs of
# products in 16 bits, which can saturate with signed weights. 7-bit or unsigned weights avoid
# that. Unsigned ones come last, because they are slower on a CPU that has VNNI.
_WEIGHTS = {
    "signed weights": (QuantType.QInt8, False),
    "7-bit weights": (QuantType.QInt8, True),
    "unsigned weights": (QuantType.QUInt8, False),
}


def is_convolutional(source: Source) -> bool:
    """Whether at least half of the operators with weights are convolutions.

    Static quantization suits those. In attention, the ranges vary too much between inputs.
    """
    graph = source.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    operators = [
        n.op_type for n in graph.node if n.op_type in WEIGHTED_OPS and n.input[1] in weights
    ]
    convolutions = sum(operator.startswith("Conv") for operator in operators)
    return convolutions > 0 and 2 * convolutions >= len(operators)


def static_nodes(source: Source) -> list[onnx.NodeProto]:
    """The nodes to quantize statically: from the first with weights to the last convolution.

    A convolutional model's head stays in float32, since int8 saves little there and costs accuracy.
    """
    nodes = list(source.model.graph.node)
    weighted = [index for index, node in enumerate(nodes) if node.op_type in _WEIGHTED]
    convolutions = [index for index in weighted if nodes[index].op_type.startswith("Conv")]
    if not weighted:
        return []
    end = (convolutions if is_convolutional(source) and convolutions else weighted)[-1] + 1
    while end < len(nodes) and nodes[end].op_type in _BETWEEN:
        end += 1
    kinds = _WEIGHTED + (_BETWEEN if is_convolutional(source) else [])
    return [
        node for node in nodes[weighted[0] : end] if node.op_type in kinds and _is_supported(node)
    ]


def _is_supported(node: onnx.NodeProto) -> bool:
    """The quantizer miscounts the channels of a transposed convolution in groups."""
    is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    return not (node.op_type == "ConvTranspose" and is_grouped)


def dynamic_nodes(source: Source) -> list[onnx.NodeProto]:
    graph = source.model.graph
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return [node for node in graph.node if node.op_type in _DYNAMIC and _weight_of(node) in floats]


def _weight_of(node: onnx.NodeProto) -> str:
    return node.input[0] if node.op_type == "Gather" else node.input[1]


def static_settings(source: Source, ranges: Mapping[str, Range], symmetric: bool) -> list[Setting]:
    calibrations = {
        "whole ranges": {name: (seen.low, seen.high) for name, seen in ranges.items()},
        "clipped ranges": {name: seen.clipped() for name, seen in ranges.items()},
    }
    weight_kinds = [kind for kind in _WEIGHTS if not (symmetric and kind == "unsigned weights")]
    return [
        Setting(f"{weights}, {label}", partial(_static, source, ends, weights, symmetric))
        for weights in weight_kinds
        for label, ends in calibrations.items()
    ]


def dynamic_settings(source: Source) -> list[Setting]:
    return [Setting(weights, partial(_dynamic, source, weights)) for weights in _WEIGHTS]


def _static(
    source: Source,
    ranges: Mapping[str, tuple[float, float]],
    weights: str,
    symmetric: bool,
    kept: frozenset[str],
) -> onnx.ModelProto:
    weight_type, is_reduced = _WEIGHTS[weights]
    model = source.copy()
    add_infer_metadata(model)  # without this mark, the quantizer repeats shape inference on disk
    chosen = {node.name for node in static_nodes(source)} - kept
    ends = {name: tuple(np.array(end, np.float32) for end in pair) for name, pair in ranges.items()}
    quantizer = quantization.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=is_reduced,
        weight_qType=weight_type,
        activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
        tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, ends),
        nodes_to_quantize=[],
        nodes_to_exclude={node.name for node in model.graph.node} - chosen,
        op_types_to_quantize=_WEIGHTED + _BETWEEN,
        extra_options={
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not symmetric,  # TensorRT has no int32 DequantizeLinear
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
        },
    )
    quantizer.quantize_model()
    return _sorted(quantizer.model.model)


def _dynamic(source: Source, weights: str, kept: frozenset[str]) -> onnx.ModelProto:
    weight_type, is_reduced = _WEIGHTS[weights]
    path = source.folder / "dynamic.onnx"
    model = source.copy()
    model.graph.ClearField("value_info")  # stale once the weights of a Gemm are transposed
    quantization.quantize_dynamic(
        model,
        path,
        _DYNAMIC,
        per_channel=True,
        reduce_range=is_reduced,
        weight_type=weight_type,
        nodes_to_exclude=[*kept, *(f"{name}_MatMul" for name in kept)],  # what a Gemm becomes
    )
    return _sorted(store.load(path))


def _sorted(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantizer's own sort overlooks the tensors that the bodies of an If read."""
    editable = onnx_ir.from_proto(model)
    editable.graph.sort()
    return onnx_ir.to_proto(editable)

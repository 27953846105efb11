"""int8, with ONNX Runtime's quantizers, and the few of their settings that matter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.quant_utils import add_infer_metadata

from onnxport.graph import store
from onnxport.precision.ranges import Range
from onnxport.precision.source import HEAVY, Setting, Source

_WEIGHTED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_BETWEEN = ["Add", "Relu", "Clip", "MaxPool", "Concat"]
"""Left in float32, these would cost a conversion on each side."""
_DYNAMIC = ["Gemm", "MatMul", "Gather", "LSTM"]
# On x86 without VNNI, a sum of two products of signed weights saturates at 16 bits. Unsigned or
# seven-bit weights avoid that, and the first are slower where VNNI exists.
_WEIGHTS = {
    "signed weights": (QuantType.QInt8, False),
    "7-bit weights": (QuantType.QInt8, True),
    "unsigned weights": (QuantType.QUInt8, False),
}


def is_convolutional(source: Source) -> bool:
    """Static ranges suit convolutions. Attention's vary too much from input to input."""
    graph = source.light.graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    uses = [n.op_type for n in graph.node if n.op_type in HEAVY and n.input[1] in sizes]
    return 2 * sum(operator.startswith("Conv") for operator in uses) >= len(uses) > 0


def static_nodes(source: Source) -> list[onnx.NodeProto]:
    """From the first weighted operator to the last convolution. A head gains little, loses much."""
    nodes = list(source.light.graph.node)
    weighted = [index for index, node in enumerate(nodes) if node.op_type in _WEIGHTED]
    convolutions = [index for index in weighted if nodes[index].op_type.startswith("Conv")]
    if not weighted:
        return []
    end = (convolutions if is_convolutional(source) and convolutions else weighted)[-1] + 1
    while end < len(nodes) and nodes[end].op_type in _BETWEEN:
        end += 1
    kinds = _WEIGHTED + (_BETWEEN if is_convolutional(source) else [])
    return [node for node in nodes[weighted[0] : end] if node.op_type in kinds and _fits(node)]


def _fits(node: onnx.NodeProto) -> bool:
    """The quantizer miscounts the channels of a transposed convolution in groups."""
    is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    return not (node.op_type == "ConvTranspose" and is_grouped)


def dynamic_nodes(source: Source) -> list[onnx.NodeProto]:
    graph = source.light.graph
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return [
        node
        for node in graph.node
        if node.op_type in _DYNAMIC and node.input[node.op_type != "Gather"] in floats
    ]


def static_settings(source: Source, ranges: Mapping[str, Range], symmetric: bool) -> list[Setting]:
    calibrations = {
        "whole ranges": {name: (seen.low, seen.high) for name, seen in ranges.items()},
        "clipped ranges": {name: seen.clipped() for name, seen in ranges.items()},
    }
    return [
        Setting(f"{weights}, {label}", partial(_static, source, ends, weights, symmetric))
        for weights in list(_WEIGHTS)[: 2 if symmetric else 3]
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
    model, (weight_type, is_reduced) = source.copy(), _WEIGHTS[weights]
    add_infer_metadata(model)  # or it is saved, inferred and loaded again
    chosen = {node.name for node in static_nodes(source)} - kept
    ends = {name: tuple(np.array(end, np.float32) for end in pair) for name, pair in ranges.items()}
    quantizer = quantization.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=is_reduced,
        weight_qType=weight_type,
        activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
        tensors_range=quantization.TensorsData(quantization.CalibrationMethod.MinMax, ends),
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
    quantizer.model.topological_sort()
    return quantizer.model.model


def _dynamic(source: Source, weights: str, kept: frozenset[str]) -> onnx.ModelProto:
    (weight_type, is_reduced), path = _WEIGHTS[weights], source.folder / "dynamic.onnx"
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
    return store.load(path)

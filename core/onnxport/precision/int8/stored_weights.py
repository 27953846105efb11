"""Each layer's weights in float32 and in int8, written once for all the trials."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxport._support import context
from onnxport.graph import store
from onnxport.graph.facts import GraphFacts
from onnxport.precision.int8.calibration import Calibration
from onnxport.precision.int8.equalizing import Equalized, ScaledLayer
from onnxport.precision.int8.rounding import rounded
from onnxport.precision.int8.weight_kinds import WeightKind
from onnxport.precision.source import Source
from onnxport.spec import Array

Parts = list[onnx.NodeProto | onnx.TensorProto]
"""What must come before a node."""
_LARGEST_BIAS = 2**28
"""In steps. The int32 of a sum must also hold the products."""
_SMALLEST_STEP = 1e-20


@dataclass(frozen=True)
class _Layer:
    scaled: ScaledLayer
    steps: Array
    bias: Array
    correction: Array
    """What the rounding of the weights takes from the mean of each output."""


class StoredWeights:
    def __init__(
        self,
        source: Source,
        facts: GraphFacts,
        equalized: Equalized,
        seen: Calibration,
        kind: WeightKind,
    ) -> None:
        self._kind, self._layers = kind, dict[str, _Layer]()
        holder = onnx.ModelProto()
        path = source.folder / f"{kind.label.replace(' ', '-')}.onnx"
        store.save(holder, path, self._weights(facts, equalized, seen))
        self._tensors = {tensor.name: tensor for tensor in holder.graph.initializer}

    def __contains__(self, node_name: str) -> bool:
        return node_name in self._layers

    def in_float(self, node: onnx.NodeProto) -> Parts:
        """Points the node at its weights, if it has any."""
        if not (layer := self._layers.get(node.name)):
            return []
        parts: Parts = [self._tensors[f"{node.name}/weight"]]
        if layer.scaled.layer.bias:
            parts.append(numpy_helper.from_array(layer.bias, f"{node.name}/bias"))
        node.input[1:] = [part.name for part in parts]
        return parts

    def in_int8(self, node: onnx.NodeProto, input_step: Array, float_bias: bool) -> Parts:
        """The same in int8. TensorRT needs a `float_bias`, since it dequantizes no int32."""
        layer, weight, bias = self._layers[node.name], f"{node.name}/weight", f"{node.name}/bias"
        zeros = np.full(layer.steps.shape, self._kind.zero, self._kind.dtype)
        axis = layer.scaled.layer.output_axis
        parts = _dequantizing(self._tensors[f"{weight}/int8"], layer.steps, zeros, axis, weight)
        if node.op_type == "MatMul":
            node.input[1] = weight
            return parts
        node.input[1:] = [weight, bias]
        corrected = layer.bias + layer.correction
        if float_bias:
            return [*parts, numpy_helper.from_array(corrected, bias)]
        steps = layer.steps * input_step
        whole = np.rint(corrected.astype(np.float64) / steps).clip(-(2**31), 2**31 - 1)
        integers = numpy_helper.from_array(whole.astype(np.int32), f"{bias}/int32")
        return parts + _dequantizing(integers, steps, None, 0, bias)

    def _weights(
        self, facts: GraphFacts, equalized: Equalized, seen: Calibration
    ) -> Iterator[onnx.TensorProto]:
        context.progress("Rounding the weights")
        for node in equalized.nodes:
            if not (scaled := equalized.layers.get(node.name)):
                continue
            layer, matrices, bias = scaled.layer, scaled.matrices(facts), scaled.bias(facts)
            low, high = equalized.ranges[node.input[0]]
            steps = np.abs(matrices).max(2).ravel() / self._kind.largest
            fitting = np.abs(bias) / (_LARGEST_BIAS * max(high - low, 1e-12) / 255)
            steps = np.maximum(steps, fitting).clip(min=_SMALLEST_STEP).astype(np.float32)
            inputs = layer.per_column(scaled.input_scales)
            found = rounded(matrices, steps, self._kind.largest, seen.moments[node.name], inputs)
            self._layers[node.name] = _Layer(scaled, steps, bias, found.mean_error)
            integers = (found.integers.astype(np.int16) + self._kind.zero).astype(self._kind.dtype)
            yield numpy_helper.from_array(layer.as_weight(matrices), f"{node.name}/weight")
            yield numpy_helper.from_array(layer.as_weight(integers), f"{node.name}/weight/int8")


def _dequantizing(
    integers: onnx.TensorProto, steps: Array, zeros: Array | None, axis: int, result: str
) -> Parts:
    tensors = [integers, numpy_helper.from_array(steps, f"{result}/step")]
    tensors += [] if zeros is None else [numpy_helper.from_array(zeros, f"{result}/zero")]
    names = [tensor.name for tensor in tensors]
    return [*tensors, helper.make_node("DequantizeLinear", names, [result], result, axis=axis)]

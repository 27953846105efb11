"""The integers that weights can be held in, and which of them this CPU computes right."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import active


@dataclass(frozen=True)
class WeightKind:
    label: str
    dtype: type[np.int8 | np.uint8]
    largest: int
    zero: int = 0


SIGNED = WeightKind("signed weights", np.int8, 127)
SEVEN_BITS = WeightKind("7-bit weights", np.int8, 63)
UNSIGNED = WeightKind("unsigned weights", np.uint8, 127, zero=128)


def kinds_to_try(symmetric: bool) -> list[WeightKind]:
    """The fastest first.

    On x86 without VNNI, int8 kernels add pairs of products in 16 bits, which can saturate with
    signed weights. 7-bit or unsigned weights avoid that, and elsewhere have nothing to offer.
    """
    if not _saturates():
        return [SIGNED]
    return [SIGNED, SEVEN_BITS] if symmetric else [SIGNED, SEVEN_BITS, UNSIGNED]


def _saturates() -> bool:
    inputs, weights = np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, inputs.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, inputs.shape)],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    with active(OnnxRuntime(threads=1, is_isolated=False), model.SerializeToString()) as runtime:
        return bool((runtime.infer([inputs])[0] != 16 * 255 * 127).any())

"""Runs a few nodes on their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.spec import Array


class Fragment:
    """Raises `CannotLoad` if the runtime refuses the nodes."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, np.dtype[Any]],
        outputs: Sequence[str],
        opset: int,
    ) -> None:
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes, "fragment", declared, results),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        self._runtime = OnnxRuntime(threads=1, optimizes=False, is_isolated=False)
        self._runtime.activate(model.SerializeToString())

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._runtime.infer(inputs)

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
        self._runtime = OnnxRuntime(threads=1, optimizes=False)
        self._runtime.activate(model.SerializeToString())

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._runtime.infer(inputs)


class NodeWriter:
    """Collects new nodes, and names their outputs after a tensor that they replace."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, name: str, dtype: type) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ending_in(self, output: str) -> list[onnx.NodeProto]:
        """The nodes, with the last one's output renamed."""
        self.nodes[-1].output[0] = output
        return self.nodes

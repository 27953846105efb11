"""Writes the nodes that take the place of one node."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper


class NodeWriter:
    """Collects new nodes, and names their outputs after a tensor that they replace."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, name: str, dtype: DTypeLike) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ending_in(self, output: str) -> list[onnx.NodeProto]:
        """The nodes, with the last one's output renamed."""
        self.nodes[-1].output[0] = output
        return self.nodes

"""What is known about a graph's tensors without running it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from onnxport.graph import store
from onnxport.graph.dataflow import inputs_read
from onnxport.spec import Array

NUMBER_ATTRIBUTES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}
"""Those in which a Constant holds plain numbers."""


class GraphFacts:
    """It covers the bodies of If and Loop too, since a name stands for one tensor throughout."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        """Without the `folder` of the external data, only the small constants can be read."""
        self.opset, self._folder = store.opset_of(model), folder
        self.producers: dict[str, onnx.NodeProto] = {}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        self.outputs: set[str] = set()
        self._tensors: dict[str, onnx.TensorProto] = {}
        self._types: dict[str, onnx.TypeProto] = {}
        self._varying: set[str] = set()
        for graph in store.graphs(onnx.shape_inference.infer_shapes(model, data_prop=True).graph):
            self._read(graph)

    def _read(self, graph: onnx.GraphProto) -> None:
        self._tensors |= {tensor.name: tensor for tensor in graph.initializer}
        self._types |= {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
        self._varying |= {value.name for value in graph.input} - self._tensors.keys()
        self.outputs |= {value.name for value in graph.output}
        for node in graph.node:
            self.producers |= dict.fromkeys(node.output, node)
            for name in dict.fromkeys(inputs_read(node)):
                self.readers.setdefault(name, []).append(node)
            if node.op_type == "Constant":
                self._read_constant(node)
            elif not self._varying.isdisjoint(inputs_read(node)):
                self._varying.update(node.output)

    def _read_constant(self, node: onnx.NodeProto) -> None:
        """One of text, or a sparse one, stays unknown."""
        for name, value in attributes_of(node).items():
            if name == "value":
                self._tensors[node.output[0]] = value
            elif dtype := NUMBER_ATTRIBUTES.get(name):
                self._tensors[node.output[0]] = numpy_helper.from_array(np.array(value, dtype))

    def varies(self, name: str) -> bool:
        """Whether it is computed from an input."""
        return name in self._varying

    def is_stored(self, name: str) -> bool:
        return name in self._tensors

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self.readers or name in self.outputs)

    def constant(self, name: str) -> Array | None:
        """The value of an initializer or a Constant."""
        tensor = self._tensors.get(name)
        if tensor is None or (uses_external_data(tensor) and self._folder is None):
            return None
        # Reading external data would leave it in the tensor, so a copy is read.
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        return numpy_helper.to_array(copy, str(self._folder or ""))

    def element_type(self, name: str) -> int:
        """0 if it is unknown, or not a tensor."""
        if name in self._tensors:
            return self._tensors[name].data_type
        return self._types[name].tensor_type.elem_type if name in self._types else 0

    def shape(self, name: str) -> list[int | None] | None:
        """None for an unknown rank, and in the list for each unknown size."""
        if name in self._tensors:
            return list(self._tensors[name].dims)
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return None
        dims = self._types[name].tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]

    def rank(self, name: str) -> int | None:
        return None if (shape := self.shape(name)) is None else len(shape)


def input_of(node: onnx.NodeProto, position: int) -> str:
    """Empty for an optional input that the node does not have."""
    return node.input[position] if position < len(node.input) else ""


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """With text as `str`."""
    values = {given.name: helper.get_attribute_value(given) for given in node.attribute}
    return {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}

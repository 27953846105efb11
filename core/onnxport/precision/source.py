"""The verified float32 graph, as the converters need it."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxport.graph import store

WEIGHTED_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"})
"""The operators with weights, which take most of a model's size and time."""
_MAX_LAYERS = 64
"""Ranking layers by sensitivity takes a conversion for each, so a deeper model's are grouped."""
_WORTH_COLLECTING_BYTES = 2**24


@dataclass(frozen=True)
class Layer:
    """An operator with weights, and the operators without weights that follow it."""

    name: str
    nodes: frozenset[str]


@dataclass(frozen=True)
class Setting:
    """One way to convert. `convert` takes the names of the nodes that stay in float32."""

    label: str
    convert: Callable[[frozenset[str]], onnx.ModelProto]


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    """The model with external data in `folder`, a type for each tensor and unique node names."""
    folder: Path

    @classmethod
    def open(cls, path: Path) -> Source:
        model = onnx.shape_inference.infer_shapes(store.load(path, weights=False))
        seen = {""}
        for number, node in enumerate(store.nodes(model)):
            if node.name in seen:
                node.name = f"{node.name or node.op_type}_{number}"
            seen.add(node.name)
        return cls(model, path.parent)

    def copy(self, weights: bool = True) -> onnx.ModelProto:
        # A converter's graph has reference cycles, which keep its copy alive. Python's collector
        # counts objects and not bytes, so it would let dozens of copies pile up.
        if weights and store.total_bytes(self.model) > _WORTH_COLLECTING_BYTES:
            gc.collect()
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for tensor in store.tensors(model) if weights else ():
            store.load_tensor(tensor, self.folder)
        return model

    def restore_metadata(self, model: onnx.ModelProto) -> None:
        """Undo the converters' changes to the producer, the metadata and the opset imports."""
        model.producer_name = self.model.producer_name
        model.producer_version = self.model.producer_version
        for field in ("metadata_props", "opset_import"):
            model.ClearField(field)
            getattr(model, field).extend(getattr(self.model, field))
        domains = {entry.domain for entry in model.opset_import}
        for domain in sorted({node.domain for node in store.nodes(model)} - domains):
            model.opset_import.add(domain=domain, version=1)  # com.microsoft, for an int8 LSTM
        for graph in store.graphs(model.graph):
            graph.ClearField("value_info")

    def is_narrowed_in(self, model: onnx.ModelProto) -> bool:
        """Whether the conversion turned any weights into fp16 or 8 bits."""
        return _narrow_values(model) > _narrow_values(self.model)

    def layers(self, among: Sequence[onnx.NodeProto], at_most: int = _MAX_LAYERS) -> list[Layer]:
        """Split the nodes into runs, each named after a node with weights."""
        if not among:
            return []
        heavy = [index for index, node in enumerate(among) if node.op_type in WEIGHTED_OPS] or [0]
        starts = heavy[:: math.ceil(len(heavy) / at_most)]
        bounds = itertools.pairwise([0, *starts[1:], len(among)])
        return [
            Layer(among[start].name, frozenset(node.name for node in among[low:high]))
            for start, (low, high) in zip(starts, bounds, strict=True)
        ]


def _narrow_values(model: onnx.ModelProto) -> int:
    narrow = (onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    return sum(math.prod(t.dims) for t in store.tensors(model) if t.data_type in narrow)


def nodes_of(layers: Sequence[Layer]) -> frozenset[str]:
    return frozenset().union(*(layer.nodes for layer in layers))

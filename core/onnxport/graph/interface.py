"""Reads and declares a graph's inputs and outputs, and clears what exporters leave behind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from onnxport._support.arrays import numpy_dtype
from onnxport.errors import ExportError
from onnxport.graph.store import graphs, nodes
from onnxport.result import TensorInfo

NOT_TENSORS = ("sequence", "map", "optional", "sparse_tensor", "opaque", "unknown")
_NUMBERS = (onnx.TensorProto.FLOAT, onnx.TensorProto.INT64)
_OLDEST_IR = 4
"""Before IR version 4, every initializer also had to be an input."""


class FrozenAxis(ExportError):
    def __init__(self, axis: str) -> None:
        super().__init__(f"The exporter fixed the axis {axis} at the size that it was traced with.")
        self.axis = axis

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenAxis, (self.axis,), vars(self)


def declare(
    model: onnx.ModelProto, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> None:
    """Replace the exporter's names and shapes with those that the PyTorch model was seen to have.

    Inferred shapes of inner tensors are dropped, as they may hold only at the traced size.
    """
    graph = model.graph
    require_free_axes(read(graph.input), inputs)
    if len(graph.output) != len(outputs):
        raise ExportError(f"The graph has {len(graph.output)} outputs, the model {len(outputs)}.")
    for value, wanted in zip(graph.output, outputs, strict=True):
        # An input was passed through, or one tensor was returned twice. onnx-ir's OutputFixPass
        # adds the same node, but renames the graph's input, which callers feed by name.
        if value.name != wanted.name:
            graph.node.append(helper.make_node("Identity", [value.name], [wanted.name]))
    # An unused input stays in the file, so that callers can feed what the model takes.
    for values, infos in ((graph.input, inputs), (graph.output, outputs)):
        del values[:]
        values.extend(map(value_info, infos))
    for inner in graphs(graph):
        del inner.value_info[:]
    lower_requirements(model)


def lower_requirements(model: onnx.ModelProto) -> None:
    """Drop unused domains and use the oldest IR version possible, so old runtimes load the file."""
    domains = {"", *(node.domain for node in nodes(model))}
    used = [entry for entry in model.opset_import if entry.domain in domains or model.functions]
    imports = [helper.make_opsetid(entry.domain, entry.version) for entry in used]
    del model.opset_import[:]
    model.opset_import.extend(imports)
    needed = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model.ir_version = max(needed, 8 if model.functions else _OLDEST_IR)


def require_free_axes(declared: Sequence[TensorInfo], wanted: Sequence[TensorInfo]) -> None:
    shapes = {info.name: info.shape for info in declared}
    for info in wanted:
        for dim, declared_dim in zip(info.shape, shapes.get(info.name, ()), strict=False):
            if isinstance(dim, str) and isinstance(declared_dim, int):
                raise FrozenAxis(dim)


def strip_sources(model: onnx.ModelProto) -> None:
    """Remove the stack traces, with their absolute paths, that exporters leave on a graph.

    onnx-ir's ClearMetadataAndDocStringPass would leave those of inputs, outputs and initializers.
    """
    for graph in graphs(model.graph):
        for part in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
    del model.metadata_props[:]


def read(values: Sequence[onnx.ValueInfoProto]) -> list[TensorInfo]:
    return [
        TensorInfo(
            value.name, _dtype(value.type), list(map(_dim, value.type.tensor_type.shape.dim))
        )
        for value in values
    ]


def of_any_size(name: str, like: TensorInfo) -> TensorInfo:
    """Describe a tensor of that dtype and rank, with a name of its own for each axis."""
    return TensorInfo(name, like.dtype, [f"{name}_{axis}" for axis in range(len(like.shape))])


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or "?"


def _dtype(declared: onnx.TypeProto) -> str:
    """Return NumPy's name for a tensor's dtype, or else one of `NOT_TENSORS`."""
    kind = (declared.WhichOneof("value") or "tensor").removesuffix("_type")
    if kind != "tensor":
        return kind
    element = declared.tensor_type.elem_type or onnx.TensorProto.FLOAT
    if element not in helper.get_all_tensor_dtypes():
        return "unknown"
    return helper.tensor_dtype_to_np_dtype(element).name.replace("object", "string")


def inputs_of(model: onnx.ModelProto) -> list[TensorInfo]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in read(model.graph.input) if info.name not in weights]


def value_info(info: TensorInfo) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(info.dtype))
    return helper.make_tensor_value_info(info.name, element, info.shape)


def optional_inputs_of(model: onnx.ModelProto) -> dict[str, float]:
    """Return the inputs that are single numbers with a default, and that default."""
    listed = {value.name for value in model.graph.input} if model.ir_version >= _OLDEST_IR else ()
    scalars = (t for t in model.graph.initializer if t.name in listed and not t.dims)
    inline = (t for t in scalars if t.data_type in _NUMBERS and not t.external_data)
    return {t.name: float(str(onnx.numpy_helper.to_array(t))) for t in inline}

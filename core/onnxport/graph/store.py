"""Saves and loads ONNX models.

Between stages a model has external data: its large tensors only point into data files in its
folder. So no stage copies weights that it does not change, and `packing` streams them into the
finished file.

This module works on protobuf messages, as the readers of a finished file do. `editing` converts a
model to onnx-ir, for rules to rewrite.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_tensor,
    set_external_data,
    uses_external_data,
)

if TYPE_CHECKING:
    import onnx_ir

ALIGNMENT = 4096
"""Tensors in a data file start on a page boundary, so that runtimes can memory-map them."""
REPLACES = "//"
"""In the name of a node that a rule wrote, this follows the name of the node that it replaces."""
_INLINE_BYTES = 1024
_INLINE_INDEX_BYTES = 2**20
"""Larger for int64, because shape inference needs those values and cannot read external data."""


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and all those nested in its control flow."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(inner)


def nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in graphs(model.graph) for node in graph.node]


def opset_of(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers, and the tensors in attributes such as a Constant's value."""
    for graph in graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def load(path: Path, weights: bool = True) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=weights)


def save(model: onnx.ModelProto, path: Path, more: Iterable[onnx.TensorProto] = ()) -> Path:
    """Save a model with external data. Its large tensors are moved out of `model` itself.

    Tensors that are external already stay where they are, so they must be in the folder of `path`.
    `more` adds initializers one at a time, so that they are never all in memory.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".weights").open("wb") as stream:
        for tensor in tensors(model):
            _move_out(tensor, stream)
        for tensor in more:
            _move_out(tensor, stream)
            model.graph.initializer.add().MergeFromString(tensor.SerializeToString())
    path.write_bytes(model.SerializeToString(deterministic=True))
    return path


def save_copy(model: onnx.ModelProto, folder: Path, path: Path) -> Path:
    """Save a model whose external data is in `folder` elsewhere, one tensor at a time."""
    with path.with_suffix(".weights").open("wb") as stream:
        for tensor in tensors(model):
            loaded = onnx.TensorProto.FromString(tensor.SerializeToString())
            load_tensor(loaded, folder)
            _move_out(loaded, stream)
            tensor.CopyFrom(loaded)
    path.write_bytes(model.SerializeToString(deterministic=True))
    return path


def save_with_arrays(
    model: onnx.ModelProto, path: Path, arrays: Iterable[tuple[str, np.ndarray]]
) -> Path:
    """Save a model with further initializers, each of which protobuf would copy thrice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".arrays").open("wb") as stream:
        for name, array in arrays:
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            if not _is_large(element, array.nbytes):
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                continue
            align(stream)
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=element, raw_data=b""
            )
            set_external_data(tensor, Path(stream.name).name, stream.tell(), array.nbytes)
            tensor.ClearField("raw_data")
            stream.write(array.reshape(-1).view(np.uint8).data)
    return save(model, path)


def save_ir(model: onnx_ir.Model, path: Path) -> Path:
    """Save an onnx-ir model whose weights are in memory. The large ones become external data.

    onnx-ir streams them there. Converting to protobuf first would copy all the weights in memory.
    """
    import onnx_ir

    large = [
        (value, tensor)
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and _is_large(tensor.dtype, tensor.nbytes)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    written = onnx_ir.external_data.convert_tensors_to_external(
        [tensor for _, tensor in large], path.parent, path.with_suffix(".initializers").name
    )
    for (value, _), external in zip(large, written, strict=True):
        value.const_value = external
    return save(onnx_ir.to_proto(model), path)


def _is_large(data_type: int, size: int) -> bool:
    is_index = data_type == onnx.TensorProto.INT64
    return size > (_INLINE_INDEX_BYTES if is_index else _INLINE_BYTES)


def _move_out(tensor: onnx.TensorProto, stream: IO[bytes]) -> None:
    data = tensor.raw_data
    if _is_large(tensor.data_type, len(data)):
        align(stream)
        set_external_data(tensor, Path(stream.name).name, stream.tell(), len(data))
        stream.write(data)
        tensor.ClearField("raw_data")


def align(stream: IO[bytes]) -> None:
    """Skip ahead to the next multiple of `ALIGNMENT`."""
    stream.seek(-stream.tell() % ALIGNMENT, os.SEEK_CUR)


def load_tensor(tensor: onnx.TensorProto, folder: Path) -> None:
    """Load a tensor's external data into it."""
    if uses_external_data(tensor):
        load_external_data_for_tensor(tensor, str(folder))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def total_bytes(model: onnx.ModelProto) -> int:
    """Return the size in bytes of a model together with its external data."""
    return model.ByteSize() + sum(map(external_length, tensors(model)))


def external_length(tensor: onnx.TensorProto) -> int:
    if not uses_external_data(tensor):
        return 0
    return ExternalDataInfo(tensor).length or 0


def data_files(path: Path) -> list[Path]:
    """List the files beside `path` that packing could have written for it."""
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.data"))


def locations(model: onnx.ModelProto) -> list[str]:
    """List the data files that a model refers to.

    This walks every field, unlike `tensors`, because a file from elsewhere may also have tensors
    in functions, sparse initializers or training info, and each could point outside its folder.
    """
    found: set[str] = set()
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            found.update(entry.value for entry in message.external_data if entry.key == "location")
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending += [value] if isinstance(value, Message) else value
    return sorted(found)


def size_of(path: Path, model: onnx.ModelProto | None = None) -> int:
    """Return the size on disk with the data files: those of `model`, or else those of packing."""
    packed = path.parent.glob(f"{glob.escape(path.name)}?*data")
    data = [path.parent / name for name in locations(model)] if model else packed
    return sum(file.stat().st_size for file in (path, *data))

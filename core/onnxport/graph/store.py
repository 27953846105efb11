"""Saves and loads ONNX models.

Between stages a model is light: its large tensors only point into data files in its folder. So no
stage copies weights that it does not change, and `packing` streams them into the finished file.
"""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import onnx
from google.protobuf.message import Message
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_tensor,
    set_external_data,
    uses_external_data,
)

ALIGNMENT = 4096
"""So that runtimes can map a tensor."""
_INLINE_BYTES = 1024
_INLINE_INDEX_BYTES = 2**20
"""Shape inference reads int64 tensors, and only inline ones."""


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all those nested in its control flow."""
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
    for graph in graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def load(path: Path, weights: bool = True) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=weights)


def save(model: onnx.ModelProto, path: Path, more: Iterable[onnx.TensorProto] = ()) -> Path:
    """Make the model light, and save it. `more` are further initializers, taken one at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".weights").open("wb") as stream:
        for tensor in tensors(model):
            _move_out(tensor, stream)
        for tensor in more:
            _move_out(tensor, stream)
            model.graph.initializer.add().MergeFromString(tensor.SerializeToString())
    path.write_bytes(model.SerializeToString(deterministic=True))
    return path


def _move_out(tensor: onnx.TensorProto, stream: IO[bytes]) -> None:
    is_index = tensor.data_type == onnx.TensorProto.INT64
    if len(data := tensor.raw_data) > (_INLINE_INDEX_BYTES if is_index else _INLINE_BYTES):
        stream.seek(-stream.tell() % ALIGNMENT, 1)
        set_external_data(tensor, Path(stream.name).name, stream.tell(), len(data))
        stream.write(data)
        tensor.ClearField("raw_data")


def fill(tensor: onnx.TensorProto, folder: Path) -> None:
    """Read a tensor's values into it."""
    if uses_external_data(tensor):
        load_external_data_for_tensor(tensor, str(folder))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def weight(model: onnx.ModelProto) -> int:
    """The bytes of a light model with its weights."""
    return model.ByteSize() + sum(map(external_length, tensors(model)))


def external_length(tensor: onnx.TensorProto) -> int:
    return ExternalDataInfo(tensor).length or 0 if uses_external_data(tensor) else 0


def data_files(path: Path) -> list[Path]:
    """The files beside `path` that packing could have written for it."""
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.data"))


def locations(model: onnx.ModelProto) -> list[str]:
    """The data files that a model names, in any of the places where it can hold a tensor."""
    found: set[str] = set()
    pending: list[Message] = [model]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            found.update(entry.value for entry in message.external_data if entry.key == "location")
            continue
        for _, value in message.ListFields():
            parts = value if isinstance(value, Sequence) else [value]
            pending += parts if isinstance(next(iter(parts), None), Message) else []
    return sorted(found)


def size_of(path: Path, model: onnx.ModelProto | None = None) -> int:
    """With its data files: those that `model` names, or else those that packing wrote."""
    data = [path.parent / name for name in locations(model)] if model else data_files(path)
    return sum(file.stat().st_size for file in (path, *data))

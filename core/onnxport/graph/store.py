"""Saves and loads ONNX models, with external data only where protobuf's limit demands it."""

from __future__ import annotations

import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

SINGLE_FILE_LIMIT = 2**31 - 2**26
_INLINE_BYTES = 1024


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


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def save(model: onnx.ModelProto, path: Path) -> Path:
    """A large model is left without its weights, which go to a file named after their hash.

    With that name a new model never shares a data file with the old one that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = [tensor for tensor in _tensors(model) if len(tensor.raw_data) > _INLINE_BYTES]
    if sum(len(tensor.raw_data) for tensor in tensors) > SINGLE_FILE_LIMIT:
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.raw_data)
        name = f"{path.name}.{digest.hexdigest()[:12]}.data"
        with (path.parent / name).open("wb") as stream:
            for tensor in tensors:
                stream.seek(-stream.tell() % 4096, 1)  # aligned, so that runtimes can map it
                set_external_data(tensor, name, stream.tell(), len(tensor.raw_data))
                stream.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString(deterministic=True))
    return path


def load(path: Path, weights: bool = True) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=weights)


def data_files(path: Path) -> list[Path]:
    """The files beside `path` that `save` could have written for it."""
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.data"))


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *data_files(path)))

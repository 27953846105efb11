"""Streams a light model into the file that users get."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxport.graph import store

SINGLE_FILE_LIMIT = 2**31 - 2**26
_BLOCK = 2**20


def pack(light: Path, path: Path) -> Path:
    """Write a light model as one file, or with one data file where protobuf's limit demands it."""
    model = store.load(light, weights=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write = _pack_with_data_file if store.weight(model) > SINGLE_FILE_LIMIT else _pack_in_one
    write(model, light.parent, path)
    return path


def _pack_in_one(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Serializing it whole would take three times the weights. Fields can follow one by one."""
    initializers = [(tensor, _heading(tensor)) for tensor in model.graph.initializer]
    del model.graph.initializer[:]
    for tensor in store.tensors(model):
        store.fill(tensor, folder)
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    size = len(graph) + sum(
        len(heading) + store.external_length(tensor) for tensor, heading in initializers
    )
    with path.open("wb") as stream:
        stream.write(model.SerializeToString(deterministic=True))
        stream.write(_field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for tensor, heading in initializers:
            stream.write(heading)
            stream.writelines(_blocks(tensor, folder))


def _heading(tensor: onnx.TensorProto) -> bytes:
    """An initializer as a field of its graph, up to where its external values would start."""
    bare, length = onnx.TensorProto(), store.external_length(tensor)
    bare.CopyFrom(tensor)
    bare.ClearField("data_location")
    bare.ClearField("external_data")
    fields = bare.SerializeToString(deterministic=True)
    fields += _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, length) if length else b""
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + length) + fields


def _field_header(number: int, length: int) -> bytes:
    """Protobuf's tag for a field of bytes, and its length in groups of seven bits."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _blocks(tensor: onnx.TensorProto, folder: Path) -> Iterator[bytes]:
    if length := store.external_length(tensor):
        info = ExternalDataInfo(tensor)
        with (folder / info.location).open("rb") as stream:
            stream.seek(info.offset or 0)
            for start in range(0, length, _BLOCK):
                yield stream.read(min(_BLOCK, length - start))


def _pack_with_data_file(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Named after its hash, the data file of a new model is never that of the one it replaces."""
    outside = list(filter(uses_external_data, store.tensors(model)))
    digest, offsets, unnamed = hashlib.sha256(), [], path.with_name(f"{path.name}.data")
    with unnamed.open("wb") as stream:
        for tensor in outside:
            stream.seek(-stream.tell() % store.ALIGNMENT, 1)
            offsets.append(stream.tell())
            for block in _blocks(tensor, folder):
                digest.update(block)
                stream.write(block)
    data = unnamed.rename(path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data"))
    for tensor, offset in zip(outside, offsets, strict=True):
        for entry in tensor.external_data:
            entry.value = {"location": data.name, "offset": str(offset)}.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString(deterministic=True))

"""Streams a model with external data into the file that users get."""

from __future__ import annotations

import glob
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxport.graph import store

SINGLE_FILE_LIMIT = 2**31 - 2**26
"""Protobuf's limit of 2 GB, less some room for the metadata that is appended later."""
_BLOCK = 2**20
_DATA_SUFFIX: ContextVar[str] = ContextVar("data_suffix", default="")


@contextmanager
def naming_data_files(suffix: str) -> Iterator[None]:
    """Name each data file after its model and this suffix. Without one, it is named by its hash.

    A fixed name is safe only where the model and its data file are replaced together.
    """
    token = _DATA_SUFFIX.set(suffix)
    try:
        yield
    finally:
        _DATA_SUFFIX.reset(token)


def packed_data_files(path: Path) -> list[Path]:
    """Return the data files of a model that `pack` has written into a folder of its own."""
    return sorted(path.parent.glob(f"{glob.escape(path.name)}?*"))


def pack(source: Path, path: Path) -> Path:
    """Write the model as one file, or with one data file if it is too large for protobuf."""
    model = store.load(source, weights=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write = _pack_with_data_file if store.total_bytes(model) > SINGLE_FILE_LIMIT else _pack_in_one
    write(model, source.parent, path)
    return path


def _pack_in_one(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Write the protobuf encoding piece by piece, with only one block of weights in memory.

    Serializing the whole model would take three times the size of its weights. Protobuf allows
    fields in any order, so the model is written without its initializers, and they follow.
    """
    initializers = [(tensor, _prefix(tensor)) for tensor in model.graph.initializer]
    del model.graph.initializer[:]
    for tensor in store.tensors(model):
        store.load_tensor(tensor, folder)
    graph = model.graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    size = len(graph) + sum(
        len(prefix) + store.external_length(tensor) for tensor, prefix in initializers
    )
    with path.open("wb") as stream:
        stream.write(model.SerializeToString(deterministic=True))
        stream.write(_field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for tensor, prefix in initializers:
            stream.write(prefix)
            stream.writelines(_blocks(tensor, folder))


def _prefix(tensor: onnx.TensorProto) -> bytes:
    """Encode an initializer as a field of its graph, up to where its data starts."""
    bare, length = onnx.TensorProto(), store.external_length(tensor)
    bare.CopyFrom(tensor)
    bare.ClearField("data_location")
    bare.ClearField("external_data")
    fields = bare.SerializeToString(deterministic=True)
    if length:
        fields += _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, length)
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + length) + fields


def _field_header(number: int, length: int) -> bytes:
    """Return protobuf's tag for a length-delimited field, and the length as a varint."""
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
    """Write the weights to a file that is named after its hash, and so spares an older model's."""
    external = list(filter(uses_external_data, store.tensors(model)))
    digest, offsets = hashlib.sha256(), []
    unnamed = path.with_name(f"{path.name}.data")
    with unnamed.open("wb") as stream:
        for tensor in external:
            store.align(stream)
            offsets.append(stream.tell())
            for block in _blocks(tensor, folder):
                digest.update(block)
                stream.write(block)
    suffix = _DATA_SUFFIX.get() or f".{digest.hexdigest()[:12]}.data"
    data = unnamed.rename(path.with_name(path.name + suffix))
    for tensor, offset in zip(external, offsets, strict=True):
        moved = {"location": data.name, "offset": str(offset)}
        for entry in tensor.external_data:
            entry.value = moved.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString(deterministic=True))


@dataclass(frozen=True)
class ModelFile:
    path: Path
    """The file as users get it, weights included. These bytes are verified and then written."""
    graph_path: Path
    """The same model with external data, which is quick to read and to edit."""

    @classmethod
    def pack(cls, graph_path: Path, output: Path) -> ModelFile:
        """Pack a model with external data into the file that users get.

        A model over 2 GB names its data file after itself, so it already takes the output's name.
        """
        path = graph_path.with_suffix("") / output.resolve().name
        return cls(pack(graph_path, path), graph_path)

    def graph(self) -> onnx.ModelProto:
        """Load the model without its weights."""
        return store.load(self.graph_path, weights=False)

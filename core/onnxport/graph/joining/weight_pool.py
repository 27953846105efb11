"""One data file for several models, in which equal weights are stored once."""

from __future__ import annotations

import hashlib
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data, uses_external_data

from onnxport.graph import store


class WeightPool:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "pool.weights"
        self._offsets: dict[bytes, int] = {}
        self._path.touch()

    def take_over(self, model: onnx.ModelProto, folder: Path) -> None:
        """Make the model's external data, which is in `folder`, point into the pool instead."""
        with self._path.open("r+b") as stream:
            for tensor in filter(uses_external_data, store.tensors(model)):
                # Protobuf frees the data only with the whole message, so a copy gets it.
                loaded = onnx.TensorProto()
                loaded.CopyFrom(tensor)
                store.load_tensor(loaded, folder)
                data = loaded.raw_data
                if (digest := hashlib.sha256(data).digest()) not in self._offsets:
                    stream.seek(0, 2)
                    store.align(stream)
                    self._offsets[digest] = stream.tell()
                    stream.write(data)
                set_external_data(loaded, self._path.name, self._offsets[digest], len(data))
                loaded.ClearField("raw_data")
                tensor.CopyFrom(loaded)

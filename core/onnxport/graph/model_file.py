"""A finished model in the temporary folder, in both of its forms."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxport.graph import packing, store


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
        return cls(packing.pack(graph_path, path), graph_path)

    def graph(self) -> onnx.ModelProto:
        """Load the model without its weights."""
        return store.load(self.graph_path, weights=False)

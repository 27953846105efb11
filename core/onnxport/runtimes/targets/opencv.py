"""The target `opencv`: OpenCV's `dnn` module."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._support.this_process import output_sent_to
from onnxport.errors import InputError, brief
from onnxport.graph import interface, store
from onnxport.result import TensorInfo
from onnxport.runtimes.targets.base import TargetRuntime
from onnxport.spec import Array


class OpenCv(TargetRuntime):
    def start(self) -> str:
        try:
            import cv2
        except ImportError as error:
            is_missing = isinstance(error, ModuleNotFoundError)
            raise InputError(
                "--target opencv needs OpenCV" + ("." if is_missing else f": {brief(error)}"),
                "Run: pip install opencv-python-headless",
            ) from error
        if self.threads:
            cv2.setNumThreads(self.threads)
        self._cv2: Any = cv2
        self._net: Any = None
        return f"OpenCV {cv2.__version__} on the CPU"

    def activate(self, path: Path) -> None:
        self._declared = interface.read(store.load(path, weights=False).graph.output)
        # It returns an empty network, and gives the reason only in its log.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with output_sent_to(log):
                self._net = self._cv2.dnn.readNetFromONNX(str(path))
            log.seek(0)
            if self._net.empty():
                raise RuntimeError(log.read().rpartition("DNN/ONNX: ")[2])

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        for name, array in inputs.items():
            # Otherwise the last of three axes would be taken for an image's channels.
            self._net.setInput(self._cv2.Mat(array, wrap_channels=False), name)
        return list(map(_as_declared, self._net.forward(list(outputs)), self._declared))

    def deactivate(self) -> None:
        self._net = None


def _as_declared(values: Array | None, declared: TensorInfo) -> Array:
    """Give an output of OpenCV its declared shape and dtype, where that changes no value.

    An empty `Mat` reaches Python as None. Before OpenCV 5, it has at least two axes and few dtypes.
    """
    if values is None:
        sizes = [size if isinstance(size, int) else 0 for size in declared.shape]
        return np.zeros(sizes if 0 in sizes else [0], declared.dtype)
    rank = len(declared.shape)
    if rank < 2 and values.ndim > rank and values.size == max(values.shape):
        values = values.reshape(() if rank == 0 and values.size == 1 else -1)
    converted = values.astype(declared.dtype)
    return converted if np.array_equal(converted, values, equal_nan=True) else values

"""TensorRT: a real engine where there is a GPU, and elsewhere a check of its rules."""

from __future__ import annotations

import ctypes.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxport.errors import InputError
from onnxport.graph import store
from onnxport.runtimes.targets import tensorrt_rules
from onnxport.runtimes.targets.base import TargetRuntime
from onnxport.spec import Array

if TYPE_CHECKING:
    from onnxport.runtimes.targets.tensorrt_engine import Engine


class TensorRt(TargetRuntime):
    INT8 = "symmetric"
    _engine: Engine | None = None

    def start(self) -> str:
        self.why_not_run = _why_no_gpu()
        if self.why_not_run:
            return f"the rules of TensorRT {tensorrt_rules.RELEASE}"
        try:
            import tensorrt
        except ModuleNotFoundError as error:
            raise InputError(
                "--target tensorrt needs TensorRT.", "Run: pip install 'tensorrt<11'"
            ) from error
        if int(tensorrt.__version__.partition(".")[0]) < 10:
            raise InputError(
                f"--target tensorrt needs TensorRT 10 or newer, not {tensorrt.__version__}.",
                "Run: pip install --upgrade 'tensorrt<11'",
            )
        import torch

        self.default_precision = "tf32"
        return f"TensorRT {tensorrt.__version__} on {torch.cuda.get_device_name()}"

    def activate(self, path: Path) -> None:
        if self.why_not_run:
            for objection in tensorrt_rules.objections(store.load(path, weights=False)):
                raise RuntimeError(objection)
            return
        from onnxport.runtimes.targets.tensorrt_engine import Engine

        self._engine = Engine(path, allows_tf32=self.at_default_precision)

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        assert self._engine is not None
        return self._engine.run(inputs, outputs)

    def time_call(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> float:
        assert self._engine is not None
        self._engine.run(inputs, outputs)
        return self._engine.last_seconds

    def deactivate(self) -> None:
        self._engine = None


def _why_no_gpu() -> str:
    # Asking torch takes seconds, so it is asked only where there is a driver.
    if ctypes.util.find_library("cuda") or ctypes.util.find_library("nvcuda"):
        import torch

        if torch.version.cuda is None:
            return "this torch is built without CUDA"
        if torch.cuda.is_available():
            return ""
    return "there is no GPU"

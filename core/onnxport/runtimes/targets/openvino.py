"""OpenVINO on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxport.errors import InputError
from onnxport.runtimes.targets.base import TargetRuntime
from onnxport.spec import Array

_PRECISION = "INFERENCE_PRECISION_HINT"


class OpenVino(TargetRuntime):
    # It loads the operators of dynamic int8, but computes them without its int8 kernels.
    INT8 = "static"

    def start(self) -> str:
        # Importing openvino reports to Intel, unless this package cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        try:
            import openvino
        except ModuleNotFoundError as error:
            raise InputError(
                "--target openvino needs OpenVINO.", "Run: pip install openvino"
            ) from error
        self._core = openvino.Core()
        self._request: Any = None
        usual = self._core.get_property("CPU", _PRECISION).get_type_name()
        self.default_precision = "" if usual == "f32" else usual
        return f"OpenVINO {openvino.__version__.partition('-')[0]} on the CPU"

    def activate(self, path: Path) -> None:
        settings: dict[str, Any] = {} if self.at_default_precision else {_PRECISION: "f32"}
        if self.threads:
            settings["INFERENCE_NUM_THREADS"] = self.threads
        self._request = self._core.compile_model(path, "CPU", settings).create_infer_request()

    def infer(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        # By position, because it renames an input that is also an output.
        return self._request.infer(list(inputs.values())).to_tuple()

    def deactivate(self) -> None:
        self._request = None

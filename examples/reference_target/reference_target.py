"""Adds `--target reference`: ONNX's own evaluator, which is slow and follows the standard.

pip install ./examples/reference_target
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxport import TargetRuntime


class Reference(TargetRuntime):
    def start(self) -> str:
        import onnx

        return f"the reference evaluator of ONNX {onnx.__version__}"

    def activate(self, path: Path) -> None:
        from onnx.reference import ReferenceEvaluator

        self.evaluator = ReferenceEvaluator(str(path))

    def infer(self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]) -> list[np.ndarray]:
        return self.evaluator.run(list(outputs), dict(inputs))

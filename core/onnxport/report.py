"""`--report`: the result as a file, with the inputs that replay a failure."""

from __future__ import annotations

import json
from pathlib import Path

from onnxport.errors import ExportError, InputError, Mismatch, OnnxportError, VerificationError
from onnxport.graph import writing
from onnxport.result import Failure, Result


def failure_of(error: OnnxportError) -> Failure:
    kinds = (InputError, ExportError, VerificationError, OnnxportError)
    kind = next(kind.__name__ for kind in kinds if isinstance(error, kind))
    if isinstance(error, Mismatch):
        return Failure(kind, error.message, error.fix, error.stage, error.safe_dynamic)
    return Failure(kind, error.message, error.fix)


def save(result: Result, path: Path, error: OnnxportError | None) -> None:
    if isinstance(error, Mismatch) and result.failure:
        import numpy as np

        result.failure.inputs_file = path.with_suffix(".inputs.npz")
        with writing.replacing(result.failure.inputs_file) as stream:
            np.savez(stream, **error.inputs)
        result.notices.append(f"To replay the failure, pass --samples {result.failure.inputs_file}")
    with writing.replacing(path) as stream:
        stream.write(json.dumps(result.to_dict(), indent=2).encode() + b"\n")

"""The result as a file, with the inputs that replay a failure."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from onnxport._support.files import writing
from onnxport.errors import ExportError, InputError, Mismatch, OnnxportError, VerificationError
from onnxport.options import is_html
from onnxport.report.picture import Picture
from onnxport.result import Failure, Result


def failure_of(error: OnnxportError) -> Failure:
    kinds = (InputError, ExportError, VerificationError, OnnxportError)
    kind = next(kind.__name__ for kind in kinds if isinstance(error, kind))
    if isinstance(error, Mismatch):
        return Failure(
            kind, error.message, error.fix, error.stage, error.safe_dynamic, None, error.layers
        )
    return Failure(kind, error.message, error.fix)


def save_report(
    result: Result,
    path: Path,
    error: OnnxportError | None,
    pictures: Sequence[Picture],
    files_read: Iterable[Path],
) -> Result:
    """Returns the result as it was saved, which names the file of a mismatch's inputs."""
    inputs_file = path.with_suffix(".inputs.npz")
    is_replay = inputs_file.resolve() in map(Path.resolve, files_read)
    if isinstance(error, Mismatch) and result.failure and not is_replay:
        import numpy as np

        with writing.replacing(inputs_file) as stream:
            np.savez(stream, **error.inputs)
        result = replace(
            result,
            failure=replace(result.failure, inputs_file=inputs_file),
            notices=[*result.notices, f"To replay the failure, pass --samples {inputs_file}"],
        )
    if is_html(path):
        from onnxport.report.page import render

        text = render(result, pictures)
    else:
        text = json.dumps(result.to_dict(), indent=2) + "\n"
    with writing.replacing(path) as stream:
        stream.write(text.encode())
    return result

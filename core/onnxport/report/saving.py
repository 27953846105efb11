"""The result as a file, with the inputs that replay a failure."""

from __future__ import annotations

import itertools
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from onnxport._support.files.replacing import replacing_file
from onnxport.errors import ExportError, InputError, Mismatch, OnnxportError, VerificationError
from onnxport.options import is_html
from onnxport.result import Failure, Picture, Result

_COMMENT = b"The inputs on which onnxport found a file wrong."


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
    """Write the report, and beside it the inputs on which the file was wrong, if any.

    Return the result as it was saved, which names the file of those inputs.
    """
    if (
        isinstance(error, Mismatch)
        and result.failure
        and (inputs_file := _for_inputs(path, files_read))
    ):
        import numpy as np

        with replacing_file(inputs_file) as stream:
            np.savez(stream, **error.inputs)
            stream.flush()
            with zipfile.ZipFile(stream.name, "a") as archive:
                archive.comment = _COMMENT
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
    with replacing_file(path) as stream:
        stream.write(text.encode())
    return result


def _for_inputs(report: Path, files_read: Iterable[Path]) -> Path | None:
    """Return a path beside the report that holds no file of the user's, or None in a replay."""
    read = set(map(Path.resolve, files_read))
    for number in itertools.count(1):
        path = report.with_suffix(f".inputs{number if number > 1 else ''}.npz")
        if path.resolve() in read:
            break
        if not path.exists() or (path.is_file() and path.read_bytes().endswith(_COMMENT)):
            return path
    return None

"""Opens an ONNX file that someone else may have made."""

from __future__ import annotations

from pathlib import Path

import onnx

from onnxport._runner import parts
from onnxport._support.files.reading import GET_IT_AGAIN, require_real_file
from onnxport.errors import InputError, brief
from onnxport.graph import store


def open_file(path: Path) -> onnx.ModelProto:
    """Load the graph without its external data, which must be in the file's folder or below."""
    if (path / parts.LIST_NAME).is_file():
        raise InputError(f"{path} holds the parts of a model.", "Name the file of one part.")
    require_real_file(path, "an ONNX file")
    try:
        model = store.load(path, weights=False)
    except Exception as error:
        raise InputError(
            f"{path} is not an ONNX file, or is cut short: {brief(error, 120)}", GET_IT_AGAIN
        ) from error
    if not model.graph.output or not any(e.domain in ("", "ai.onnx") for e in model.opset_import):
        raise InputError(f"{path} holds no ONNX graph.", "Give a model, not a checkpoint or data.")
    for location in store.locations(model):
        data = path.parent / location
        if "\0" in location or not data.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(
                f"{path} refers to {location}, which is outside its folder.",
                "Put the data file itself beside the model, not a link to it.",
            )
        if not data.is_file():
            raise InputError(
                f"{path} needs {location}, which is missing.", "Copy it to the model's folder."
            )
    return model

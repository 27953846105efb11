"""Explains the failure of a model that is already quantized, or that computes under autocast."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import onnx
import torch

from onnxport._torch.layers import is_quantized
from onnxport.building.model.location import Location, label, locate, model_frames, module_names
from onnxport.building.prepared import PreparedModel
from onnxport.errors import Mismatch, OnnxportError
from onnxport.exporting.rewrites.calls import Intercepting
from onnxport.graph import store
from onnxport.runtimes.protocol import CannotLoad
from onnxport.verifying.mismatch import Stage


def blame_low_precision(error: OnnxportError, model: PreparedModel) -> None:
    """If the model is of either kind, give the error that cause and its cure."""
    if isinstance(error, Mismatch) and error.stage in (Stage.PATCH, Stage.POST_PROCESSING):
        return
    modules = model.program.model.named_modules()
    if quantized := next((label(name, m) for name, m in modules if is_quantized(m)), None):
        cause = (
            f"The model is already quantized, from {quantized} on, and most of torch's integer "
            "kernels have no exact form in ONNX."
        )
        error.fix = (
            "Export it as it was before convert() or quantize_dynamic(). "
            "Fake quantization with its observers off becomes Q/DQ nodes."
        )
    elif _may_come_from_dtype(error) and (found := _first_autocast(model)):
        dtype, location = found
        cause = (
            f"The model computes in {str(dtype).removeprefix('torch.')} under torch.autocast, "
            f"which ONNX Runtime lacks for many operators and rounds differently:\n{location}"
        )
        error.fix = "Remove that autocast region for the export, or give it enabled=False."
    else:
        return
    error.message = f"{error.message.splitlines()[0]}\n{cause}"


def _may_come_from_dtype(error: OnnxportError) -> bool:
    # A file that is right at some sizes and wrong at others has another fault.
    is_about_size = any({"static", "dynamic"} & set(s.options) for s in error.suggestions)
    return isinstance(error, Mismatch | CannotLoad) and not is_about_size


def _first_autocast(model: PreparedModel) -> tuple[torch.dtype, Location] | None:
    """Find the first call whose result has the dtype of an autocast region."""
    found: list[tuple[torch.dtype, Location]] = []

    def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, dtype = func(*args, **kwargs), torch.get_autocast_dtype("cpu")
        is_cast = isinstance(result, torch.Tensor) and result.dtype == dtype
        if is_cast and not found and torch.is_autocast_enabled("cpu"):
            found.append((dtype, locate(model_frames(), module_names(model.program.model))))
        return result

    model.snapshot.restore()
    with suppress(Exception), Intercepting(call):
        model.program.run(model.example_inputs())
    return found[0] if found else None


def half_precision_fix(model: onnx.ModelProto) -> str:
    """Return the cure for a file that does not load, if it casts to a dtype that few take."""
    targets = {
        attribute.i
        for node in store.nodes(model)
        for attribute in node.attribute
        if node.op_type == "Cast" and attribute.name == "to"
    }
    if targets.isdisjoint({onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16}):
        return ""
    return (
        "The model computes in half precision, as under torch.autocast, and many operators do not "
        "take that. Let it compute in float32 for the export."
    )

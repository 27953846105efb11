"""Explains the failure of a model that is quantized, or computes under autocast or in float64."""

from __future__ import annotations

import re
from collections.abc import Callable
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

_ONLY_FLOAT32 = {
    *("AveragePool", "Col2Im", "Conv", "ConvTranspose", "Det", "GlobalAveragePool", "GridSample"),
    *("GlobalMaxPool", "InstanceNormalization", "LRN", "MaxUnpool", "Resize", "RNN"),
}


def blame_low_precision(error: OnnxportError, model: PreparedModel) -> None:
    """If the model is of such a kind, give the error that cause and its cure."""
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
    elif _may_come_from_dtype(error) and (found := _first_result(model, _is_autocast)):
        dtype, location = found
        cause = (
            f"The model computes in {str(dtype).removeprefix('torch.')} under torch.autocast, "
            f"which ONNX Runtime lacks for many operators and rounds differently:\n{location}"
        )
        error.fix = "Remove that autocast region for the export, or give it enabled=False."
    elif _lacks_float_kernel(error) and (found := _first_result(model, _is_float64)):
        cause = (
            "The model computes in float64, and ONNX Runtime has that operator only in float32. "
            f"The first result in float64 is here:\n{found[1]}"
        )
        error.fix = "Convert the model with .float(), and give it float32 inputs."
    else:
        return
    error.message = f"{error.message.splitlines()[0]}\n{cause}"


def _may_come_from_dtype(error: OnnxportError) -> bool:
    # A file that is right at some sizes and wrong at others has another fault.
    is_about_size = any({"static", "dynamic"} & set(s.options) for s in error.suggestions)
    return isinstance(error, Mismatch | CannotLoad) and not is_about_size


def _lacks_float_kernel(error: OnnxportError) -> bool:
    missing = re.search(r"Could not find an implementation for (\w+)", error.message)
    return missing[1] in _ONLY_FLOAT32 if missing else "does not support double" in error.message


def _is_autocast(dtype: torch.dtype) -> bool:
    return torch.is_autocast_enabled("cpu") and dtype == torch.get_autocast_dtype("cpu")


def _is_float64(dtype: torch.dtype) -> bool:
    return dtype == torch.float64


def _first_result(
    model: PreparedModel, is_wanted: Callable[[torch.dtype], bool]
) -> tuple[torch.dtype, Location] | None:
    """Find the first call in the model whose result has such a dtype."""
    found: list[tuple[torch.dtype, Location]] = []

    def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        dtype = result.dtype if isinstance(result, torch.Tensor) else None
        if dtype and not found and is_wanted(dtype) and (frames := model_frames()):
            found.append((dtype, locate(frames, module_names(model.program.model))))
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

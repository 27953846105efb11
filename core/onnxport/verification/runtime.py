"""Runs a file in ONNX Runtime, as its consumers will."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from onnxport.errors import InputError, VerificationError, brief
from onnxport.model.arrays import BFLOAT16, as_real
from onnxport.spec import Array

NAME = f"ONNX Runtime {onnxruntime.__version__} on the CPU"


class Unrunnable(VerificationError):
    """The file is invalid, or has an operator that the runtime lacks."""


def settings(custom_ops: Sequence[Path]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would take the cores from torch, which runs in between.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for library in custom_ops:
        try:
            options.register_custom_ops_library(str(library.resolve()))
        except Exception as error:
            raise InputError(
                f"--custom-ops {library} cannot be loaded: {explanation(error)}",
                "Give a shared library built for this version of ONNX Runtime.",
            ) from error
    return options


def require_valid(path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Unrunnable(f"The file fails the ONNX checker: {brief(error)}") from error


class Session:
    def __init__(
        self, model: Path | bytes, custom_ops: Sequence[Path], plain: bool = False
    ) -> None:
        options = settings(custom_ops)
        if plain:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                model if isinstance(model, bytes) else str(model),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:
            raise Unrunnable(
                f"ONNX Runtime cannot load the file to verify it: {explanation(error)}",
                "Pass an older --opset."
                if "official support for domain" in str(error)
                else "For operators of your own, pass their library with --custom-ops LIB. "
                "To keep the file unverified, pass --keep-failed PATH or --no-verify.",
            ) from error
        self._inputs = [value.name for value in self._session.get_inputs()]
        values = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any("bfloat16" in value.type for value in values)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        feed = {name: as_real(array) for name, array in zip(self._inputs, arrays, strict=True)}
        if not self._has_bfloat16:
            return self._session.run(None, feed)
        values = {name: _to_value(array) for name, array in feed.items()}
        return [_from_value(value) for value in self._session.run_with_ort_values(None, values)]


def _to_value(array: Array) -> Any:
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def _from_value(value: Any) -> Array:
    if "bfloat16" not in value.data_type():
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, BFLOAT16).reshape(value.shape())


def explanation(error: Exception) -> str:
    """The runtime's message without its error codes, C++ paths and signatures."""
    text = " ".join(str(error)[:4000].split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from \S+ failed:)?", "", text)
    text = re.sub(r"/onnxruntime_src/\S+ (.*? was false\.|[^(]*\(.*?\)( const)?)", "", text)
    text = re.sub(r"Non-zero status code returned while running |Status Message: ", "", text)
    return " ".join(text.split())[:300]

"""Runs a file in ONNX Runtime, as its consumers will."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxport._support.dtypes import BFLOAT16, as_real
from onnxport.errors import InputError, VerificationError, brief, did_you_mean
from onnxport.options import Options
from onnxport.runtimes.installation import GPU_INSTALL, rival_runtimes
from onnxport.spec import Array

_CPU = "CPUExecutionProvider"
_SETTINGS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


class Unrunnable(VerificationError):
    """The file is invalid, or has an operator that the runtime lacks."""


@dataclass(frozen=True)
class Runtime:
    provider: str = _CPU
    custom_ops: Sequence[Path] = ()
    threads: int = 0
    """0 is one for each core."""
    spins: bool = False
    """Spinning threads are a little faster, and take the cores from whatever runs in between."""

    @classmethod
    def of(cls, options: Options) -> Runtime:
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else 0
        return cls(provider_named(options.provider), options.custom_ops, threads)

    @property
    def is_on_cpu(self) -> bool:
        return self.provider == _CPU

    def __str__(self) -> str:
        where = "the CPU" if self.is_on_cpu else self.provider
        return f"ONNX Runtime {onnxruntime.__version__} on {where}"

    def settings(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = self.spins
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(self.spins)))
        if not self.is_on_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(library.resolve()))
            except Exception as error:
                raise InputError(
                    f"--custom-ops {library} cannot be loaded: {explanation(error)}",
                    "Give a shared library built for this version of ONNX Runtime.",
                ) from error
        return options


def provider_named(name: str) -> str:
    """From `cuda` or `CUDAExecutionProvider`, in any case."""
    available = {_short(provider): provider for provider in onnxruntime.get_available_providers()}
    if _short(name) in available:
        return available[_short(name)]
    known = map(_short, onnxruntime.get_all_providers())
    fix = rival_runtimes() or did_you_mean(_short(name), set(known) - {_short(name)})
    if _short(name) in ("cuda", "tensorrt"):
        fix = rival_runtimes() or f"Run: {GPU_INSTALL}"
    raise InputError(
        f"The provider {name} is not available. This ONNX Runtime has: {', '.join(available)}.",
        fix.strip(),
    )


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def require_valid(path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Unrunnable(f"The file fails the ONNX checker: {brief(error)}") from error


class Session:
    def __init__(self, model: Path | bytes, runtime: Runtime, plain: bool = False) -> None:
        options = runtime.settings()
        if plain:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                model if isinstance(model, bytes) else str(model),
                options,
                providers=[(runtime.provider, _SETTINGS.get(runtime.provider, {}))],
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
        if not runtime.is_on_cpu:
            self._require_use_of(runtime.provider)
        self._inputs = [value.name for value in self._session.get_inputs()]
        values = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any("bfloat16" in value.type for value in values)

    def _require_use_of(self, provider: str) -> None:
        """The runtime falls back to the CPU, and only logs it."""
        if provider not in self._session.get_providers():
            raise InputError(
                f"{provider} is installed but did not start.",
                rival_runtimes() or "Check its driver and libraries. -v shows the runtime's log.",
            )
        parts = self._session.get_provider_graph_assignment_info()
        if not any(part.ep_name == provider for part in parts):
            raise InputError(
                f"{provider} takes no node of this graph, so all would run on the CPU.",
                "Choose another --provider.",
            )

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

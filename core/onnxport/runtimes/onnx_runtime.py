"""ONNX Runtime behind the runtime protocol."""

from __future__ import annotations

import ctypes
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxport._support.dtypes import BFLOAT16, as_real
from onnxport._support.files.names import native_name
from onnxport.errors import InputError, Suggestion, brief, did_you_mean
from onnxport.options import Options
from onnxport.runtimes.installation import GPU_INSTALL, rival_runtimes
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed
from onnxport.spec import Array

_CPU = "CPUExecutionProvider"
_PROVIDER_SETTINGS = {"CUDAExecutionProvider": {"use_tf32": "0"}}
_STANDARD_DOMAINS = re.compile(r"|ai\.onnx(\.ml)?|aten|prim|org\.pytorch\..*|pkg\..*")
"""Those of ONNX, and those in which an exporter leaves what it could not translate."""
_LISTS_ASSIGNMENTS = hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")


@dataclass
class OnnxRuntime:
    provider: str = _CPU
    custom_ops: Sequence[Path] = ()
    threads: int = 0
    """0 means one for each core."""
    optimizes: bool = True
    """Without its graph optimizations, the runtime computes every tensor as the file states it."""
    keeps_memory: bool = False
    """Between calls, as by default. That is faster, but a large probe's memory is never freed."""
    spins: bool = False
    """While idle, as by default. That is a little faster, and starves all other work."""
    _session: Any = field(default=None, init=False, repr=False)
    _profile_folder: TemporaryDirectory[str] | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_options(cls, options: Options, optimizes: bool = True) -> OnnxRuntime:
        """It gets as many threads as torch has, so that one setting limits both."""
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else 0
        return cls(provider_named(options.provider), options.custom_ops, threads, optimizes)

    @property
    def is_on_cpu(self) -> bool:
        return self.provider == _CPU

    @property
    def description(self) -> str:
        where = "the CPU" if self.is_on_cpu else self.provider
        return f"ONNX Runtime {onnxruntime.__version__} on {where}"

    def activate(self, model: Path | bytes) -> None:
        options = self.session_options()
        folder = None
        if not self.is_on_cpu and not _LISTS_ASSIGNMENTS:
            # An older runtime tells which provider took a node only in the profile of a run.
            folder = TemporaryDirectory(prefix="onnxport-", ignore_cleanup_errors=True)
            options.enable_profiling = True
            options.profile_file_prefix = native_name(Path(folder.name, "profile"))
        try:
            session = onnxruntime.InferenceSession(
                model if isinstance(model, bytes) else native_name(model),
                options,
                providers=[(self.provider, _PROVIDER_SETTINGS.get(self.provider, {}))],
                enable_fallback=False,
            )
        except Exception as error:
            raise _cannot_load(error) from error
        if not self.is_on_cpu:
            _require_started(session, self.provider)
            if _LISTS_ASSIGNMENTS:
                parts = session.get_provider_graph_assignment_info()
                _require_use_of(self.provider, {part.ep_name for part in parts})
        self._session, self._profile_folder = session, folder

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._run(inputs)
        if self._profile_folder:
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
            self._remove_profile()
            _require_use_of(self.provider, {e.get("args", {}).get("provider") for e in events})
        return outputs

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        session = self._session
        try:
            names = [value.name for value in session.get_inputs()]
            feed = {name: as_real(array) for name, array in zip(names, inputs, strict=True)}
            declared = (*session.get_inputs(), *session.get_outputs())
            if not any("bfloat16" in value.type for value in declared):
                return session.run(None, feed)
            # NumPy has no bfloat16 of its own, so such tensors cross as raw memory.
            values = {name: _to_value(array) for name, array in feed.items()}
            return [_from_value(value) for value in session.run_with_ort_values(None, values)]
        except Exception as error:
            raise InferenceFailed(_explanation(error) or brief(error)) from error

    def deactivate(self) -> None:
        self._session = None
        self._remove_profile()

    def _remove_profile(self) -> None:
        if self._profile_folder:
            self._profile_folder.cleanup()
            self._profile_folder = None

    def output_shapes(self) -> list[list[int | str | None]]:
        """The active file's output shapes, with the sizes that the runtime infers filled in."""
        return [value.shape for value in self._session.get_outputs()]

    def session_options(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = self.keeps_memory
        options.intra_op_num_threads = self.threads
        spins = str(int(self.spins))
        options.add_session_config_entry("session.intra_op.allow_spinning", spins)
        if not self.optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not self.is_on_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(library.resolve()))
            except Exception as error:
                raise InputError(
                    f"--custom-ops {library} cannot be loaded: {_explanation(error)}",
                    "Give a shared library built for this version of ONNX Runtime.",
                ) from error
        return options


def provider_named(name: str) -> str:
    """The provider's full name, from `cuda` or `CUDAExecutionProvider` in any case."""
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


def _require_started(session: Any, provider: str) -> None:
    """The runtime falls back to the CPU, and says so only in its log."""
    if provider not in session.get_providers():
        raise InputError(
            f"{provider} is installed but did not start.",
            rival_runtimes() or "Check its driver and libraries. -v shows the runtime's log.",
        )


def _require_use_of(provider: str, used: set[str]) -> None:
    if provider not in used:
        raise InputError(
            f"{provider} takes no node of this graph, so all would run on the CPU.",
            "Choose another --provider.",
        )


def _to_value(array: Array) -> Any:
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def _from_value(value: Any) -> Array:
    if "bfloat16" not in value.data_type():
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, BFLOAT16).reshape(value.shape())


def _cannot_load(error: Exception) -> CannotLoad:
    message = f"ONNX Runtime cannot load the file to verify it: {_explanation(error)}"
    if newest := re.search(r"support for domain ai\.onnx is till opset (\d+)", str(error)):
        older = Suggestion("The runtime is older than the opset. Pass", {"opset": int(newest[1])})
        return CannotLoad(message, suggestions=[older])
    unknown = re.search(r"([\w.]*):\w+\(-?\d+\) is not a registered function/op", str(error))
    if unknown and not _STANDARD_DOMAINS.fullmatch(unknown[1]):
        # This alone cannot be tried first, since only the user has the library.
        return CannotLoad(
            message,
            f"The operator is from the domain {unknown[1]}, which is not part of ONNX. If you have "
            "its library for ONNX Runtime, pass it with --custom-ops LIB.",
        )
    return CannotLoad(message)


def _explanation(error: Exception) -> str:
    """The runtime's message without its error codes, C++ paths and signatures."""
    text = " ".join(str(error)[:4000].split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from \S+ failed:)?", "", text)
    text = re.sub(r"/onnxruntime_src/\S+ (.*? was false\.|[^(]*\(.*?\)( const)?)", "", text)
    text = re.sub(r"Non-zero status code returned while running |Status Message: ", "", text)
    return " ".join(text.split())[:300]

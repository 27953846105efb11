"""One file in ONNX Runtime, in the process that calls. A child imports this, so it stays light."""

from __future__ import annotations

import ctypes
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from onnxport._runner import providers
from onnxport._support.arrays import as_real, numpy_dtype
from onnxport._support.files.names import native_name
from onnxport.errors import InputError, Suggestion, brief
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, time_calls
from onnxport.spec import Array

_STANDARD_DOMAINS = re.compile(r"|ai\.onnx(\.ml)?|aten|prim|org\.pytorch\..*|pkg\..*")
"""The domains of ONNX, and those in which an exporter leaves what it could not translate."""
_LISTS_ASSIGNMENTS = hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")


@dataclass
class Settings:
    provider: str = providers.CPU
    custom_ops: Sequence[Path] = ()
    threads: int = 0
    """0 means one for each core."""
    optimizes: bool = True
    """Without its graph optimizations, the runtime computes every tensor as the file states it."""
    keeps_memory: bool = False
    """Whether memory is kept between calls. That is faster, but a large probe's is never freed."""
    spins: bool = False
    """Whether idle threads spin. That is a little faster, and starves all other work."""

    @property
    def is_on_cpu(self) -> bool:
        return self.provider == providers.CPU


class Session:
    """A file that is loaded in ONNX Runtime, in this process.

    Raises `CannotLoad` for a bad file, and `InputError` for a bad provider or library.
    """

    def __init__(self, settings: Settings, model: Path | bytes) -> None:
        options, self._provider = _options(settings), settings.provider
        self._profile_folder = None
        if not settings.is_on_cpu and not _LISTS_ASSIGNMENTS:
            # An older runtime tells which provider took a node only in the profile of a run.
            folder = TemporaryDirectory(prefix="onnxport-", ignore_cleanup_errors=True)
            options.enable_profiling, self._profile_folder = True, folder
            options.profile_file_prefix = native_name(Path(folder.name, "profile"))
        try:
            source = model if isinstance(model, bytes) else native_name(model)
            self.native = providers.start_session(source, options, [settings.provider])
        except providers.ProviderError as error:
            raise InputError(_explanation(error.cause), error.cure) from error
        except Exception as error:
            raise _cannot_load(error) from error
        if not settings.is_on_cpu and _LISTS_ASSIGNMENTS:
            parts = self.native.get_provider_graph_assignment_info()
            self._require_use({part.ep_name for part in parts})

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._run(inputs)
        if self._profile_folder:
            events = json.loads(Path(self.native.end_profiling()).read_bytes())
            self.close()
            self._require_use({event.get("args", {}).get("provider") for event in events})
        return outputs

    def time_calls(self, inputs: Sequence[Array], seconds: float, fewest: int) -> list[float]:
        return time_calls(lambda: self.infer(inputs), seconds, fewest)

    def output_shapes(self) -> list[list[int | str | None]]:
        """Return the shapes of the outputs, with the sizes that the runtime infers filled in."""
        return [value.shape for value in self.native.get_outputs()]

    def close(self) -> None:
        if self._profile_folder:
            self._profile_folder.cleanup()
            self._profile_folder = None

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        session = self.native
        try:
            names = [value.name for value in session.get_inputs()]
            optional = session.get_overridable_initializers()[: max(len(inputs) - len(names), 0)]
            names += [value.name for value in optional]
            feed = {name: as_real(array) for name, array in zip(names, inputs, strict=True)}
            declared = (*session.get_inputs(), *session.get_outputs())
            if not any("bfloat16" in value.type for value in declared):
                return session.run(None, feed)
            # NumPy has no bfloat16 of its own, so such tensors cross as raw memory.
            values = {name: _to_value(array) for name, array in feed.items()}
            return [_from_value(value) for value in session.run_with_ort_values(None, values)]
        except Exception as error:
            raise InferenceFailed(_explanation(error) or brief(error)) from error

    def _require_use(self, used: set[str]) -> None:
        if self._provider not in used:
            raise InputError(
                f"{self._provider} takes no node of this graph, so all would run on the CPU.",
                "Choose another --provider.",
            )


def _options(settings: Settings) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = settings.keeps_memory
    options.intra_op_num_threads = settings.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(settings.spins)))
    if not settings.optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not settings.is_on_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for library in settings.custom_ops:
        try:
            options.register_custom_ops_library(str(library.resolve()))
        except Exception as error:
            raise InputError(
                f"--custom-ops {library} cannot be loaded: {_explanation(error)}",
                "Give a shared library built for this version of ONNX Runtime.",
            ) from error
    return options


def _to_value(array: Array) -> Any:
    import onnx

    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def _from_value(value: Any) -> Array:
    if "bfloat16" not in value.data_type():
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, numpy_dtype("bfloat16")).reshape(value.shape())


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


def _explanation(error: Exception | str) -> str:
    """Return the runtime's message without its error codes, C++ paths and signatures."""
    text = " ".join(str(error)[:4000].split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from \S+ failed:)?", "", text)
    text = re.sub(r"/onnxruntime_src/\S+ (.*? was false\.|[^(]*\(.*?\)( const)?)", "", text)
    text = re.sub(r"Non-zero status code returned while running |Status Message: ", "", text)
    return " ".join(text.split())[:300]

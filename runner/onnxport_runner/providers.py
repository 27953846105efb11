"""Starts ONNX Runtime on a provider. onnxport verifies a file with this same code."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from typing import Any

from .errors import BadModel

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU_INSTALL = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)
_TENSORRT = "TensorrtExecutionProvider"
# TF32 is on by default, and keeps only 10 bits of each factor. No file is verified with it.
_SETTINGS = {CUDA: {"use_tf32": "0"}}
_CURES = {
    CUDA: f"Check the driver with nvidia-smi. For its libraries, run: {GPU_INSTALL}",
    _TENSORRT: "It needs a GPU, onnxruntime-gpu[cuda,cudnn], and TensorRT 10 on the library "
    "path: pip install 'tensorrt<11', and add its folder tensorrt_libs to LD_LIBRARY_PATH.",
}


class ProviderError(BadModel):
    """A provider is not installed, or does not start."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(cause, cure)
        self.cause, self.cure = cause, cure

    def __str__(self) -> str:
        return f"{self.cause} {self.cure}".strip()


def full_name(name: str) -> str:
    """Return an installed provider's name, given as `cuda` or `CUDAExecutionProvider`."""
    import onnxruntime

    available = {_short(provider): provider for provider in onnxruntime.get_available_providers()}
    if (wanted := _short(name)) in available:
        return available[wanted]
    others = set(map(_short, onnxruntime.get_all_providers())) - {wanted}
    cure = "".join(f"Did you mean {near}?" for near in get_close_matches(wanted, others, 1, 0.7))
    raise ProviderError(
        f"The provider {name} is not available. This ONNX Runtime has: {', '.join(available)}.",
        f"Run: {GPU_INSTALL}" if wanted in ("cuda", "tensorrt") else cure,
    )


def start_session(model: str | bytes, options: Any, providers: Sequence[str]) -> Any:
    """Return a session on all these providers, given by their full names.

    Left alone, ONNX Runtime falls back to the CPU when one does not start or fails in a run.
    """
    import onnxruntime

    # It prints about providers to stdout, where the answers go.
    with redirect_stdout(io.StringIO()) as printed:
        if {CUDA, _TENSORRT} & set(providers) and hasattr(onnxruntime, "preload_dlls"):
            # The libraries that pip installs are not on the loader's path.
            onnxruntime.preload_dlls()
        settings = [(provider, _SETTINGS.get(provider, {})) for provider in providers]
        try:
            session = onnxruntime.InferenceSession(model, options, settings, enable_fallback=False)
        except RuntimeError as error:
            # The errors about a file have classes of their own, which are no RuntimeError.
            if not (others := [provider for provider in providers if provider != CPU]):
                raise
            raise _not_started(others[0], str(error).rpartition("ERRTYPE = ")[2]) from error
    for provider in providers:
        if provider not in session.get_providers():
            raise _not_started(provider, printed.getvalue().strip().partition("\n")[0])
    session.disable_fallback()
    return session


def _not_started(provider: str, reason: str) -> ProviderError:
    reason = " ".join(reason.split())[:300].rstrip(".")
    return ProviderError(
        f"{provider} is installed but did not start{f': {reason}' if reason else ''}.",
        _CURES.get(provider, "Check its driver and libraries."),
    )


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")

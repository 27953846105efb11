"""Detects builds of ONNX Runtime that pip has installed over each other."""

from __future__ import annotations

import re
from importlib.metadata import distributions

_RUNTIMES = re.compile(r"onnxruntime([-_](gpu|directml|openvino|qnn|rocm|training))?")


def rival_runtimes() -> str:
    """Return what to do if several builds of ONNX Runtime are installed, or else ""."""
    names = sorted(
        {found.name for found in distributions() if _RUNTIMES.fullmatch(found.name or "")}
    )
    if len(names) < 2:
        return ""
    wanted = "'onnxruntime-gpu[cuda,cudnn]'" if names[-1].endswith("gpu") else names[-1]
    return (
        f"{' and '.join(names)} overwrite each other. "
        f"Run: pip uninstall -y {' '.join(names)} && pip install {wanted}"
    )

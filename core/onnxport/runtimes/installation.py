"""Faults of the installation that pip allows."""

from __future__ import annotations

import re
from importlib.metadata import distributions

_RUNTIMES = re.compile(r"onnxruntime([-_](gpu|directml|openvino|qnn|rocm|training))?")


def rival_runtimes() -> str:
    """The fault and its cure, if several builds of ONNX Runtime were installed over each other."""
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

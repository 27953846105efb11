"""Turn a trained PyTorch model into an ONNX file that you can trust.

The names in `__all__` are the whole public API. Importing this package does not import torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxport.version import __version__

if TYPE_CHECKING:
    from onnxport._support.arguments import parse_assignments, unquote_numbers
    from onnxport._support.context import file_read, notice
    from onnxport._support.files.labels import read_labels
    from onnxport._support.files.reading import open_archive, read_settings
    from onnxport.api import evaluate, export, quantize, run, verify
    from onnxport.building.inputs.example_file import read_example
    from onnxport.building.inputs.syntax import parse_shape
    from onnxport.building.steps import apply_steps
    from onnxport.building.weights.checkpoint import read_checkpoint
    from onnxport.building.weights.loader import load_weights
    from onnxport.errors import ExportError, InputError, OnnxportError, VerificationError
    from onnxport.evaluating.evaluation import Evaluation
    from onnxport.exporting.rewrites.calls import rewrite_calls
    from onnxport.graph.privacy import public_settings
    from onnxport.hookspec import hookimpl
    from onnxport.host.environment import stand_in_module, without_downloads
    from onnxport.host.usercode import import_code
    from onnxport.options import Flag, Options
    from onnxport.result import Result
    from onnxport.runtimes.targets.base import TargetRuntime
    from onnxport.spec import Axis, Folder, Input, Inputs, Model, Pixels, Reference

# ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Axis",
    "Evaluation",
    "ExportError",
    "Flag",
    "Folder",
    "Input",
    "InputError",
    "Inputs",
    "Model",
    "OnnxportError",
    "Options",
    "Pixels",
    "Reference",
    "Result",
    "TargetRuntime",
    "VerificationError",
    "__version__",
    "apply_steps",
    "evaluate",
    "export",
    "file_read",
    "hookimpl",
    "import_code",
    "load_weights",
    "notice",
    "open_archive",
    "parse_assignments",
    "parse_shape",
    "public_settings",
    "quantize",
    "read_checkpoint",
    "read_example",
    "read_labels",
    "read_settings",
    "rewrite_calls",
    "run",
    "stand_in_module",
    "unquote_numbers",
    "verify",
    "without_downloads",
]

_HOMES = {
    "api": ("evaluate", "export", "quantize", "run", "verify"),
    "evaluating.evaluation": ("Evaluation",),
    "errors": ("ExportError", "InputError", "OnnxportError", "VerificationError"),
    "_support.files.reading": ("open_archive", "read_settings"),
    "graph.privacy": ("public_settings",),
    "hookspec": ("hookimpl",),
    "host.environment": ("stand_in_module", "without_downloads"),
    "host.usercode": ("import_code",),
    "building.inputs.example_file": ("read_example",),
    "building.inputs.syntax": ("parse_shape",),
    "_support.context": ("file_read", "notice"),
    "options": ("Flag", "Options"),
    "result": ("Result",),
    "runtimes.targets.base": ("TargetRuntime",),
    "exporting.rewrites.calls": ("rewrite_calls",),
    "_support.arguments": ("parse_assignments", "unquote_numbers"),
    "_support.files.labels": ("read_labels",),
    "spec": ("Axis", "Folder", "Input", "Inputs", "Model", "Pixels", "Reference"),
    "building.steps": ("apply_steps",),
    "building.weights.checkpoint": ("read_checkpoint",),
    "building.weights.loader": ("load_weights",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxport.{home}"), name)
    raise AttributeError(f"module 'onnxport' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Turn a trained PyTorch model into an ONNX file that you can trust.

The names in `__all__` are the whole public API. Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxport.version import __version__

if TYPE_CHECKING:
    from onnxport.api import export, run, verify
    from onnxport.arguments import parse_assignments, unquote_numbers
    from onnxport.errors import ExportError, InputError, OnnxportError, VerificationError
    from onnxport.files.archives import open_archive
    from onnxport.files.documents import read_settings
    from onnxport.hookspec import hookimpl
    from onnxport.host.environment import stand_in_module, without_downloads
    from onnxport.host.usercode import import_code
    from onnxport.inputs.syntax import parse_shape
    from onnxport.journal import notice
    from onnxport.options import Flag, Options
    from onnxport.result import Result
    from onnxport.rewrites.calls import rewrite_calls
    from onnxport.spec import Axis, Input, Inputs, Model, Pixels
    from onnxport.weights.checkpoint import read_checkpoint
    from onnxport.weights.loader import load_weights

__all__ = [
    "Axis",
    "ExportError",
    "Flag",
    "Input",
    "InputError",
    "Inputs",
    "Model",
    "OnnxportError",
    "Options",
    "Pixels",
    "Result",
    "VerificationError",
    "__version__",
    "export",
    "hookimpl",
    "import_code",
    "load_weights",
    "notice",
    "open_archive",
    "parse_assignments",
    "parse_shape",
    "read_checkpoint",
    "read_settings",
    "rewrite_calls",
    "run",
    "stand_in_module",
    "unquote_numbers",
    "verify",
    "without_downloads",
]

_HOMES = {
    "api": ("export", "run", "verify"),
    "errors": ("ExportError", "InputError", "OnnxportError", "VerificationError"),
    "files.archives": ("open_archive",),
    "hookspec": ("hookimpl",),
    "host.environment": ("stand_in_module", "without_downloads"),
    "host.usercode": ("import_code",),
    "inputs.syntax": ("parse_shape",),
    "journal": ("notice",),
    "options": ("Flag", "Options"),
    "result": ("Result",),
    "rewrites.calls": ("rewrite_calls",),
    "arguments": ("parse_assignments", "unquote_numbers"),
    "files.documents": ("read_settings",),
    "spec": ("Axis", "Input", "Inputs", "Model", "Pixels"),
    "weights.checkpoint": ("read_checkpoint",),
    "weights.loader": ("load_weights",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxport.{home}"), name)
    raise AttributeError(f"module 'onnxport' has no attribute {name!r}")

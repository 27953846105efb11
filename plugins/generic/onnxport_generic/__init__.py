"""Any PyTorch model: a class or factory with its weights, or a saved model."""

from __future__ import annotations

import re
import site
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxport
from onnxport_generic.inputs import described_inputs
from onnxport_generic.options import Options

if TYPE_CHECKING:
    from torch import nn

    from onnxport_generic.describing import Context

__all__ = [
    "Options",
    "build_model",
    "import_framework",
    "infer_with_framework",
    "make_dummy_inputs",
    "patch_for_export",
]


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    from onnxport_generic.describing import describe
    from onnxport_generic.loading import load_model

    # First, so that a mistake in these is reported before the loading.
    inputs = described_inputs(options)
    if options.labels:
        onnxport.read_labels(options.labels)
    return describe(load_model(options), options, inputs)


@onnxport.hookimpl
def make_dummy_inputs(context: Context) -> Any:
    return context.example


@onnxport.hookimpl
def patch_for_export(model: nn.Module) -> None:
    from onnxport_generic.detectors import decode_without_a_branch, second_stages

    for head in second_stages(model):
        decode_without_a_branch(head)


@onnxport.hookimpl
def infer_with_framework(
    model: nn.Module, context: Context, path: Path
) -> onnxport.Reference | None:
    return context.reference(model, path)


@onnxport.hookimpl
def import_framework(options: Options | None) -> str:
    import torch

    package = re.split("[.:]", (options and options.model) or "")[0]
    # The user's own files differ from job to job, so only an installed package is shared.
    if package and _is_installed(package):
        import_module(package)
    return f"torch {torch.__version__}"


def _is_installed(package: str) -> bool:
    found = find_spec(package) if package.isidentifier() else None
    if found is None or found.origin is None:
        return False
    origin = Path(found.origin).resolve()
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return any(origin.is_relative_to(Path(folder).resolve()) for folder in folders)

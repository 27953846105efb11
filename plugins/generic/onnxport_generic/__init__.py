"""Any PyTorch model: a class or factory with its weights, or a saved model."""

from __future__ import annotations

import re
import site
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxport
from onnxport_generic.inputs import described_inputs
from onnxport_generic.options import Options

__all__ = ["Options", "build_model", "import_framework", "make_dummy_inputs"]


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    from onnxport_generic.detectors import JoinedDetections, is_one_stage_detector
    from onnxport_generic.loading import load_model

    inputs = described_inputs(options)  # first, so that a typo is reported before the loading
    labels = onnxport.read_labels(options.labels) if options.labels else ()
    loaded = load_model(options)
    constants = onnxport.parse_assignments(options.call_arg)
    example: Any
    if options.example:
        example = onnxport.read_example(options.example, loaded.code)
    elif inputs:
        # A constant such as features.scale goes into the same dict as features.ids.
        inner = {name: constants.pop(name) for name in list(constants) if "." in name}
        is_new_form = not options.input_shape and not options.keep_batch
        example = onnxport.Inputs(inputs | inner, find_batch=is_new_form)
    elif not (example := loaded.inputs):
        raise onnxport.InputError(
            "The inputs are not described.",
            "Add one --input for each, like images:1x3x224x224, or give --example FILE.",
        )
    count = options.output_num or (1 if options.input_shape else 0)
    has_free_batch = [len(spec.shape) for spec in inputs.values()] == [4] and not options.static
    is_joined = has_free_batch and is_one_stage_detector(loaded.module)
    return onnxport.Model(
        JoinedDetections(loaded.module) if is_joined else loaded.module,
        outputs=[f"output_{index}" for index in range(count)],
        constants=constants,
        context=example,
        untrained=loaded.untrained,
        labels=labels,
    )


@onnxport.hookimpl
def make_dummy_inputs(context: Any) -> Any:
    return context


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

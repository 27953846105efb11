"""MMOCR text detectors, recognizers and SDMGR, from 1.x or 0.x."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxport
from onnxport_mmocr._openmmlab import logs
from onnxport_mmocr.options import Options

if TYPE_CHECKING:
    from torch import nn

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
    from onnxport_mmocr import workarounds

    workarounds.import_framework()
    from onnxport_mmocr import building, detection, key_information, recognition

    with logs.redirected():
        built = building.build(options)
    if hasattr(built.model, "kie_head"):
        model = key_information.wrap(built, options)
    elif options.prep_dir:
        raise onnxport.InputError("--prep-dir is for SDMGR.", "Give other inputs with --samples.")
    elif hasattr(built.model, "decoder"):
        model = recognition.wrap(built, options)
    else:
        model = detection.wrap(built, options)
    return replace(model, context=building.Context(**vars(model.context), built=built))


@onnxport.hookimpl
def make_dummy_inputs(context: onnxport.Inputs) -> onnxport.Inputs:
    return context


@onnxport.hookimpl
def patch_for_export(model: nn.Module, stack: ExitStack) -> None:
    from onnxport_mmocr import recognition, valid_widths, workarounds

    stack.enter_context(logs.redirected())
    stack.enter_context(workarounds.exportable_operators())
    if isinstance(model, recognition.Recognizer):
        valid_widths.vectorize(model, stack)


@onnxport.hookimpl
def infer_with_framework(
    options: Options, model: Any, context: Any, path: Path
) -> onnxport.Reference | None:
    from onnxport_mmocr import reference

    with logs.redirected():
        return reference.infer(context.built, path, options)


@onnxport.hookimpl
def import_framework() -> str:
    from onnxport_mmocr import workarounds

    workarounds.import_framework()
    return f"MMOCR {workarounds.MMOCR.version}"

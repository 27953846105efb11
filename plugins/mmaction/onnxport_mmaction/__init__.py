"""MMAction2 recognizers, localizers and spatio-temporal detectors, from 1.x or 0.x."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxport
from onnxport_mmaction._openmmlab import logs
from onnxport_mmaction.options import Options

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = [
    "Options",
    "build_model",
    "import_framework",
    "infer_with_framework",
    "make_dummy_inputs",
    "patch_for_export",
    "post_process",
]


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    from onnxport_mmaction import workarounds

    workarounds.import_framework()
    from onnxport_mmaction import building, tasks

    with logs.redirected():
        config = building.load_config(options)
        return tasks.wrap(building.build(config, options), config, options)


@onnxport.hookimpl
def make_dummy_inputs(context: onnxport.Inputs) -> onnxport.Inputs:
    return context


@onnxport.hookimpl
def patch_for_export(stack: ExitStack) -> None:
    from torch.nn import functional

    from onnxport_mmaction.workarounds import temporal_convolution

    stack.enter_context(logs.redirected())
    stack.enter_context(onnxport.rewrite_calls({functional.conv2d: temporal_convolution}))


@onnxport.hookimpl
def post_process(options: Options, onnx_model: ModelProto) -> None:
    if options.show:
        nodes = onnx_model.graph.node
        lines = (f"{', '.join(n.output)} = {n.op_type}({', '.join(n.input)})" for n in nodes)
        onnxport.notice("\n    ".join(["The graph:", *lines]))


@onnxport.hookimpl
def infer_with_framework(
    options: Options, model: Any, context: Any, path: Path
) -> onnxport.Reference | None:
    from onnxport_mmaction import reference

    with logs.redirected():
        return reference.infer(model.model, context, path, options)


@onnxport.hookimpl
def import_framework() -> str:
    from onnxport_mmaction import workarounds

    workarounds.import_framework()
    return f"MMAction2 {workarounds.MMACTION.version}"

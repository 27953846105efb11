"""Hugging Face transformers: a model of the hub or a folder, with its tokenizer or processor."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import onnxport
from onnxport_transformers.options import Options

if TYPE_CHECKING:
    from onnxport_transformers.part import Part

__all__ = [
    "Options",
    "build_model",
    "import_framework",
    "infer_with_framework",
    "list_parts",
    "make_dummy_inputs",
]


@onnxport.hookimpl
def list_parts(options: Options) -> list[str] | onnxport.Folder | None:
    from onnxport_transformers.hub_folder import folder_for
    from onnxport_transformers.source import Source
    from onnxport_transformers.tasks import task_of

    source = Source.find(options)
    task = task_of(source)
    if options.layout == "hub":
        return folder_for(source, task)
    return ["encoder", "decoder"] if task.has_encoder else None


@onnxport.hookimpl
def build_model(options: Options, part: str | None) -> onnxport.Model:
    from onnxport_transformers.hub_parts import for_the_hub
    from onnxport_transformers.source import Source
    from onnxport_transformers.tasks import task_of

    source = Source.find(options)
    task = task_of(source)
    built = task.build(source, part)
    if options.layout == "hub":
        built = for_the_hub(source, built)
    generates = task.has_encoder or any(step["kind"] == "generate" for step in built.steps)
    if options.max_new_tokens and not generates:
        raise onnxport.InputError(f"--max-new-tokens has no effect on {task.name}.", "Drop it.")
    steps = built.steps
    if own := (getattr(source.config, "custom_pipelines", None) or {}).get(task.name):
        # Its code may prepare the input and read the output in any way.
        steps = [{"kind": "missing", "name": f"the pipeline {own.get('impl')}"}, *steps]
    weights = built.module.named_parameters()
    return onnxport.Model(
        built.module.eval(),
        outputs=built.outputs,
        metadata={"task": task.name},
        measure=built.measure,
        context=built,
        untrained=[name for name, _ in weights if name.endswith(tuple(source.missing_weights))],
        steps=steps,
        generates_samples=True,
        origin=source.origin,
    )


@onnxport.hookimpl
def make_dummy_inputs(context: Part) -> onnxport.Inputs:
    return context.inputs


@onnxport.hookimpl
def infer_with_framework(context: Part, path: Path) -> onnxport.Reference | None:
    return context.infer(path) if context.infer else None


@onnxport.hookimpl
def import_framework() -> str:
    import transformers
    import transformers.modeling_utils

    return f"transformers {transformers.__version__}"

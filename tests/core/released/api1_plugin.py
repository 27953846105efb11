"""A plugin for plugin API 1. It stands for those that others have written, so do not update it."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

import onnxport
from onnxport import Axis, Flag, Input, InputError, Inputs, Model, Pixels

API_VERSION = 1


class Options(onnxport.Options):
    aliases: ClassVar[dict[str, str]] = {"--checkpoint": "weights"}

    source: Annotated[str, Flag("positional")] = Field(description="The model's file.")
    size: str = Field("8x8", description="The height and width.")
    labels: Annotated[list[str], Flag("many")] = Field([])
    opts: Annotated[list[str], Flag("rest")] = Field([])
    settings: Path | None = None
    opset: int = 13
    name: str = "api1"
    # Ordinary words, which later versions must leave free for fields.
    example: str = "none"
    legacy: bool = False

    def output_path(self):
        return self.output.with_stem(self.name)


@onnxport.hookimpl
def import_framework(options):
    import torch

    onnxport.stand_in_module("api1_optional_dependency", "Install it.")
    return f"torch {torch.__version__}"


@onnxport.hookimpl
def build_model(options):
    if not options.weights:
        raise InputError("There is no checkpoint.", "Pass --checkpoint.")
    with onnxport.without_downloads("Give a local file."):
        model_class = onnxport.import_code(options.source).Net
    arguments = onnxport.read_settings(options.settings) if options.settings else {}
    arguments |= onnxport.parse_assignments(options.opts)
    model = model_class(**onnxport.unquote_numbers(model_class, arguments))
    with onnxport.open_archive(options.weights) as archive:
        onnxport.notice(f"The checkpoint has {len(archive.namelist())} members.")
    checkpoint = onnxport.read_checkpoint(options, options.weights)
    onnxport.load_weights(model, options, checkpoint, ignore=["aux.*"], convert=dict)
    return Model(
        model,
        outputs={"logits": {}},
        constants={"scale": 2.0},
        metadata={"labels": options.labels},
        measure="top1",
        context={"example": options.example},
    )


@onnxport.hookimpl
def make_dummy_inputs(options, model, context):
    height, width = onnxport.parse_shape(options.size)
    shape = (Axis("batch", max=8), 3, Axis("height", height, min=4, multiple=2), width)
    images = Input(shape, "float32", range=(0, 1), pixels=Pixels(std=[255]))
    return Inputs(
        {"images": images},
        sampler=lambda drawn, rng: {"images": drawn["images"] ** 2},
        read_sample=lambda path: None,
    )


@onnxport.hookimpl
def patch_for_export(options, model, context, stack):
    import torch

    def hardswish(x, inplace=False):
        return x * torch.clamp(x + 3, 0, 6) / 6

    stack.enter_context(onnxport.rewrite_calls({torch.nn.functional.hardswish: hardswish}))
    return model


@onnxport.hookimpl
def post_process(options, onnx_model, context):
    onnx_model.metadata_props.add(key="example", value=context["example"])
    return onnx_model

"""Ultralytics' YOLO and RT-DETR models, from a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

import onnxport
from onnxport import Axis, Flag, Input
from onnxport_ultralytics import framework, metadata, steps

if TYPE_CHECKING:
    import onnx

    from onnxport_ultralytics.facts import Facts
    from onnxport_ultralytics.network import Network


class Options(onnxport.Options):
    HELP_EXAMPLE = "--weights best.pt"

    imgsz: Annotated[list[Annotated[int, Field(ge=1, le=16384)]], Flag("many")] = Field(
        [],
        max_length=2,
        description="The size that images are fitted into: one side, or height and width. "
        "Default: the size of training.",
    )
    nms_free: bool = Field(
        False, description="Use the head of YOLO26 or YOLOv10 that needs no NMS, as nms=False does."
    )
    model: str | None = Field(
        None, description="For --random-weights, a model's YAML, such as yolo11n.yaml."
    )

    @field_validator("imgsz", mode="before")
    @classmethod
    def _split_at_commas(cls, sides: Any) -> Any:
        """Take 640,480 too, as Ultralytics' command line does."""
        words = sides if isinstance(sides, list | tuple) else [sides]
        return [side for word in words for side in str(word).split(",")]

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.model and not self.random_weights:
            raise ValueError("--model is for --random-weights. Give a checkpoint as --weights.")
        if self.random_weights and not self.model:
            raise ValueError("--random-weights needs a model's YAML, as in --model yolo11n.yaml.")
        return self


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    framework.import_ultralytics()
    from onnxport_ultralytics import facts, loading, network

    model = loading.from_yaml(options.model) if options.model else loading.from_checkpoint(options)
    module = network.Network(model, options.nms_free)
    known = facts.of(model, options.imgsz, options.static)
    return onnxport.Model(
        module,
        outputs=network.output_names(known),
        metadata=metadata.of(model, known),
        measure="top1" if known.task == "classify" else None,
        context=known,
        steps=steps.of(known),
        generates_samples=True,
    )


@onnxport.hookimpl
def make_dummy_inputs(context: Facts) -> dict[str, Input]:
    height, width = (
        Axis(name, side, min=context.stride, multiple=context.stride)
        for name, side in zip(("height", "width"), context.size, strict=True)
    )
    shape: list[int | Axis] = [Axis("batch"), context.channels, height, width]
    return {"images": Input(shape, range=context.value_range, pixels=context.pixels)}


@onnxport.hookimpl
def patch_for_export(model: Network) -> None:
    model.use_export_forms()


@onnxport.hookimpl
def post_process(onnx_model: onnx.ModelProto, context: Facts) -> onnx.ModelProto:
    metadata.add_export_settings(onnx_model, context)
    return onnx_model


@onnxport.hookimpl
def infer_with_framework(model: Network, context: Facts, path: Path) -> onnxport.Reference:
    from onnxport_ultralytics import reference

    return reference.infer(model.yolo, context, path)


@onnxport.hookimpl
def import_framework() -> str:
    return f"Ultralytics {framework.import_ultralytics()}"

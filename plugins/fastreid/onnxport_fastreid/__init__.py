"""FastReID models, from a training config and its checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

import onnxport
from onnxport import Axis, Flag, Input, Pixels
from onnxport_fastreid import steps

if TYPE_CHECKING:
    from torch import nn


class Options(onnxport.Options):
    HELP_EXAMPLE = "--config-file configs/Market1501/bagtricks_R50.yml --weights model_final.pth"

    config_file: Path = Field(description="The training config.")
    opts: Annotated[list[str], Flag("rest")] = Field(
        [], description="KEY VALUE pairs that override the config, such as MODEL.WEIGHTS FILE."
    )
    output: Path = Field(Path("onnx_model"), description="A folder, or a file that ends in .onnx.")
    name: str = Field("baseline", description="The file's name in that folder.")
    batch_size: int | None = Field(None, ge=1, description="Fix the batch axis at this size.")
    normalize: bool = Field(False, description="L2-normalize the features inside the graph.")
    checkout: Path | None = Field(None, description="A FastReID checkout to use.")
    project: list[str] = Field(
        [],
        description="Your own module or package, as PATH or PATH:FUNCTION. Its add_*_config "
        "functions, or the one named, add config keys. Repeatable.",
    )

    @model_validator(mode="after")
    def _weights_once(self) -> Self:
        if self.weights and "MODEL.WEIGHTS" in self.opts[:-1:2]:
            raise ValueError("Give the weights once: as --weights, or as --opts MODEL.WEIGHTS.")
        return self

    def output_path(self) -> Path:
        if self.output.suffix.lower() == ".onnx":
            return self.output
        return self.output / f"{self.name.removesuffix('.onnx')}.onnx"


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    from onnxport_fastreid import config, framework, network

    framework.import_fastreid(options.checkout, options.config_file)
    cfg = config.load(options.config_file, options.opts, options.project)
    model = network.build(cfg)
    network.load_checkpoint(model, cfg, options)
    gives_features = cfg.MODEL.HEADS.NAME == "EmbeddingHead"
    return onnxport.Model(
        network.Normalized(model) if options.normalize else model,
        outputs=["features" if gives_features else "output"],
        metadata={
            "layout": "NCHW",
            "color_order": "RGB",
            "value_range": [0, 255],
            "normalization_inside": True,
            "l2_normalized": options.normalize,
        },
        measure="cosine" if gives_features else None,
        context=cfg,
        steps=steps.steps_of(cfg, options.normalize),
    )


@onnxport.hookimpl
def make_dummy_inputs(options: Options, context: Any) -> dict[str, Input]:
    batch = Axis("batch", options.batch_size or 1, dynamic=options.batch_size is None)
    shape: list[int | Axis] = [batch, 3, *steps.spatial_axes(context)]
    return {"images": Input(shape, range=(0, 255), pixels=Pixels(interpolation="bicubic"))}


@onnxport.hookimpl
def patch_for_export(options: Options, model: nn.Module) -> None:
    """RepVGG folds its three branches into one convolution, and deletes them."""
    backbone = getattr(model.model if options.normalize else model, "backbone", None)
    if deploy := getattr(backbone, "deploy", None):
        deploy(True)


@onnxport.hookimpl
def infer_with_framework(
    options: Options, model: nn.Module, context: Any, path: Path
) -> onnxport.Reference | None:
    from onnxport_fastreid import reference

    return reference.infer(model, context, path, options.normalize)


@onnxport.hookimpl
def import_framework(options: Options | None) -> str | None:
    """Imports only for `doctor`, since each job of a batch may use a different checkout."""
    if options:
        return None
    from onnxport_fastreid import framework

    framework.import_fastreid(None, Path())
    return f"FastReID in {framework.root()}"

"""Any timm model, with the input size, normalization and labels of its own config.

onnxport run --plugin examples/timm_plugin.py --model resnet18.a1_in1k --pretrained
"""

from typing import Any

from pydantic import Field

import onnxport
from onnxport import Axis, Input, Pixels


class Options(onnxport.Options):
    model: str = Field(description="A timm name, such as resnet18.a1_in1k.")
    pretrained: bool = Field(False, description="Download its weights, in place of --weights.")
    classes: int | None = Field(None, ge=1, description="The number of classes of your own head.")


@onnxport.hookimpl
def build_model(options: Options) -> onnxport.Model:
    import timm

    if options.pretrained and (options.weights or options.classes or options.random_weights):
        raise onnxport.InputError(
            "--pretrained brings its own weights and head.", "Drop it or the others."
        )
    model = timm.create_model(
        options.model, options.pretrained, exportable=True, num_classes=options.classes
    )
    if not options.pretrained:
        onnxport.load_weights(model, options)
    config = timm.data.resolve_model_data_config(model)
    metadata = {"layout": "NCHW", "color_order": "RGB", "normalization_inside": False}
    metadata |= {name: [255 * value for value in config[name]] for name in ("mean", "std")}
    metadata |= {name: config[name] for name in ("crop_pct", "interpolation")}
    labels = model.pretrained_cfg.get("label_names")
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        labels = timm.data.ImageNetInfo(subset).label_descriptions()
    if labels and not options.classes:
        metadata["labels"] = labels
    context = config | metadata
    return onnxport.Model(
        model, outputs=["logits"], metadata=metadata, measure="top1", context=context
    )


@onnxport.hookimpl
def make_dummy_inputs(context: dict[str, Any]) -> dict[str, Input]:
    channels, height, width = context["input_size"]
    sides = Axis("height", height, dynamic=False), Axis("width", width, dynamic=False)
    pixels = Pixels(
        mean=context["mean"],
        std=context["std"],
        resize="stretch" if context["crop_mode"] == "squash" else "crop",
        crop_share=min(context["crop_pct"], 1),
        interpolation="bicubic" if context["interpolation"] == "bicubic" else "bilinear",
    )
    return {"images": Input((Axis("batch"), channels, *sides), pixels=pixels)}


@onnxport.hookimpl
def import_framework() -> str:
    import timm

    return f"timm {timm.__version__}"

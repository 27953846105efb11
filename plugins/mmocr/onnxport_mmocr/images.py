"""The image that a model takes: its normalization, and what a consumer must know of it."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from onnxport import Axis, Input, Pixels
from onnxport_mmocr._openmmlab import models, pipelines
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options

_STRIDE = 32
"""The backbones halve the image five times, so its sides must be multiples of this."""


class ImageTask(nn.Module):
    def __init__(self, built: Built, options: Options) -> None:
        super().__init__()
        self.model = built.model
        self.preprocesses = options.with_preprocessing
        if self.preprocesses:
            models.require_normalization(self.model)

    def preprocess(self, images: Tensor) -> Tensor:
        """Normalizes, but never reorders the channels. The metadata gives their order."""
        preprocessor = self.model.data_preprocessor
        return (images - preprocessor.mean) / preprocessor.std if self.preprocesses else images


def channels_of(model: nn.Module) -> int:
    return next(module for module in model.modules() if isinstance(module, nn.Conv2d)).in_channels


def image_input(
    built: Built, options: Options, batch: int | Axis, height: Axis, width: Axis
) -> Input:
    values = (0, 255) if options.with_preprocessing else None
    shape = (batch, channels_of(built.model), height, width)
    return Input(shape, range=values, pixels=pixels_of(built, options))


def pixels_of(built: Built, options: Options) -> Pixels:
    normalization = {} if options.with_preprocessing else models.normalization(built.model)
    keeps_aspect = any(step.get("keep_ratio") or "Pad" in step["type"] for step in built.pipeline)
    return Pixels(
        mean=normalization.get("mean", (0,)),
        std=normalization.get("std", (1,)),
        bgr=_color_order(built.model) == "BGR",
        resize="pad" if keeps_aspect else "stretch",
    )


def _color_order(model: Any) -> str:
    if channels_of(model) == 1:
        return "grey"
    # MMOCR loads images as BGR, and the preprocessor may reverse the channels.
    return "RGB" if getattr(model.data_preprocessor, "_channel_conversion", False) else "BGR"


def spatial_axes(built: Built, options: Options) -> tuple[Axis, Axis]:
    """Dynamic axes need only a small typical size. With `--static` they take the pipeline's."""
    if options.size:
        height, width = options.size
    elif options.static:
        height, width = _pipeline_size(built.pipeline)
    else:
        height, width = 96, 128
    return Axis("height", height, multiple=_STRIDE), Axis("width", width, multiple=_STRIDE)


def _pipeline_size(pipeline: list[dict[str, Any]]) -> list[int]:
    """The short and the long side that the pipeline resizes to, rounded up to the stride."""
    scales = (step.get("scale") or step.get("img_scale") for step in pipeline)
    scale = next((scale for scale in scales if isinstance(scale, list | tuple)), (640, 640))
    sides = scale[0] if isinstance(scale[0], tuple) else scale  # There may be several scales.
    return [math.ceil(side / _STRIDE) * _STRIDE for side in sorted(sides)]


def metadata(built: Built, options: Options) -> dict[str, Any]:
    # Steps that load annotations or pack a sample leave the image as it is.
    image_steps = [
        pipelines.public(step)
        for step in built.pipeline
        if "Annot" not in step["type"] and "Pack" not in step["type"]
    ]
    return {
        "layout": "NCHW",
        "color_order": _color_order(built.model),
        "normalization_inside": options.with_preprocessing,
        "test_pipeline": image_steps,
        **models.normalization(built.model),
    }

"""The image that a model takes: its normalization, and what a consumer must know of it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from onnxport import Axis, Input, InputError, Pixels
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options


class ImageTask(nn.Module):
    def __init__(self, built: Built, options: Options) -> None:
        super().__init__()
        self.model = built.model
        self.preprocesses = options.with_preprocessing
        if self.preprocesses and not _normalizes(self.model):
            raise InputError("This config has no normalization.", "Drop --with-preprocessing.")

    def prepared(self, images: Tensor) -> Tensor:
        """The order of the channels is the model's own either way, and is in the metadata."""
        preprocessor = self.model.data_preprocessor
        return (images - preprocessor.mean) / preprocessor.std if self.preprocesses else images


def _normalizes(model: Any) -> bool:
    return getattr(model.data_preprocessor, "_enable_normalize", False)


def channels_of(model: nn.Module) -> int:
    return next(module for module in model.modules() if isinstance(module, nn.Conv2d)).in_channels


def described(
    built: Built, options: Options, batch: int | Axis, height: Axis, width: Axis
) -> Input:
    values = (0, 255) if options.with_preprocessing else None
    shape = (batch, channels_of(built.model), height, width)
    return Input(shape, range=values, pixels=_pixels(built, options))


def _pixels(built: Built, options: Options) -> Pixels:
    told = facts(built, options)
    is_outside = "mean" in told and not options.with_preprocessing
    keeps_aspect = any(step.get("keep_ratio") or "Pad" in step["type"] for step in built.pipeline)
    return Pixels(
        mean=told["mean"] if is_outside else (0,),
        std=told["std"] if is_outside else (1,),
        bgr=told["color_order"] == "BGR",
        resize="pad" if keeps_aspect else "stretch",
    )


def free_axes(built: Built, options: Options) -> tuple[Axis, Axis]:
    """Free axes need only a typical size. Fixed ones take the pipeline's."""
    scales = (step.get("scale") or step.get("img_scale") for step in built.pipeline)
    scale = next((scale for scale in scales if isinstance(scale, list | tuple)), (640, 640))
    fixed = [
        -(-length // 32) * 32
        for length in sorted(scale[0] if isinstance(scale[0], tuple) else scale)
    ]
    height, width = options.size or (fixed if options.static else (96, 128))
    return Axis("height", height, multiple=32), Axis("width", width, multiple=32)


def facts(built: Built, options: Options) -> dict[str, Any]:
    preprocessor = built.model.data_preprocessor
    order = "RGB" if getattr(preprocessor, "_channel_conversion", False) else "BGR"
    steps = [
        step for step in built.pipeline if not any(w in step["type"] for w in ("Annot", "Pack"))
    ]
    told = {
        "layout": "NCHW",
        "color_order": "grey" if channels_of(built.model) == 1 else order,
        "normalization_inside": options.with_preprocessing,
        "test_pipeline": [dict(step) for step in steps],
    }
    if _normalizes(built.model):
        told |= {name: getattr(preprocessor, name).flatten().tolist() for name in ("mean", "std")}
    return told

"""Translates a 0.x test pipeline into 1.x transforms and a data preprocessor."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxport import InputError

Pipeline = list[dict[str, Any]]

_SCALING = ("Normalize", "ToTensorOCR", "NormalizeOCR")
_PACKING = ("DefaultFormatBundle", "ImageToTensor", "Collect")


def translate(pipeline: Pipeline, model: Any) -> Pipeline:
    """A transform that 1.x has no equal of stays as it is, and so becomes a missing step."""
    result: Pipeline = []
    scale = None
    for step in pipeline:
        kind = step["type"]
        settings = {key: value for key, value in step.items() if key != "type"}
        if kind == "MultiScaleFlipAug" and not step.get("flip") and _is_one_size(step):
            # It overrides the scale of the Resize inside it.
            scale = (
                step["img_scale"][0] if isinstance(step["img_scale"], list) else step["img_scale"]
            )
        elif kind == "Resize" and settings.keys() <= {"img_scale", "keep_ratio"}:
            size, keep_ratio = scale or step.get("img_scale"), step.get("keep_ratio", True)
            result.append({"type": "Resize", "scale": size, "keep_ratio": keep_ratio})
        elif kind == "ResizeOCR":
            result += _resize_line(**settings) or [step]
        elif not (kind in (*_SCALING, *_PACKING) or _is_final_padding(step, pipeline)):
            result.append(step)
    if "label_convertor" in model:
        return [*result, {"type": "PackTextRecogInputs", "meta_keys": ("img_shape", "valid_ratio")}]
    return [*result, {"type": "PackTextDetInputs", "meta_keys": ("img_shape", "scale_factor")}]


def _is_one_size(step: dict[str, Any]) -> bool:
    scale = step.get("img_scale")
    return isinstance(scale, tuple) or (isinstance(scale, list) and len(scale) == 1)


def _is_final_padding(step: dict[str, Any], pipeline: Pipeline) -> bool:
    """1.x pads in its preprocessor, after the normalization."""
    if step["type"] != "Pad" or step.keys() != {"type", "size_divisor"}:
        return False
    return not any(later["type"] in _SCALING for later in pipeline[pipeline.index(step) :])


def _resize_line(
    height: Any,
    min_width: Any = None,
    max_width: Any = None,
    keep_aspect_ratio: bool = True,
    width_downsample_ratio: float = 1 / 16,
    backend: str | None = None,
    **others: Any,
) -> Pipeline | None:
    if any(others.values()) or not isinstance(height, int):
        return None
    library = {"backend": backend} if backend else {}
    if not keep_aspect_ratio:
        return [{"type": "Resize", "scale": (max_width, height), **library}]
    divisor = int(1 / width_downsample_ratio)
    # 0.x rounds before it limits the width and 1.x after, which is the same for such limits.
    if (min_width or 0) % divisor or (max_width or 0) % divisor:
        return None
    widths = {"min_width": min_width, "max_width": max_width, "width_divisor": divisor}
    rescale = {"type": "RescaleToHeight", "height": height, **widths, **library}
    return [rescale, {"type": "PadToWidth", "width": max_width}] if max_width else [rescale]


def preprocessor(pipeline: Pipeline) -> dict[str, Any]:
    """All scalings of the pipeline as one, in the pixels' own range of 0 to 255."""
    mean, std, is_rgb = np.zeros(1), np.ones(1), False
    for step in pipeline:
        if step["type"] == "ToTensorOCR":
            std = std * 255
        elif step["type"] in _SCALING:
            mean, std = mean + std * step["mean"], std * step["std"]
            is_rgb |= step["type"] == "Normalize" and step.get("to_rgb", True) and len(mean) == 3
        elif "Normal" in step["type"]:
            raise InputError(
                f"The 0.x transform {step['type']} cannot be translated.",
                "Write the pipeline's normalization with Normalize or NormalizeOCR.",
            )
    settings: dict[str, Any] = {"type": "mmengine.ImgDataPreprocessor", "bgr_to_rgb": is_rgb}
    if any(step["type"] in _SCALING for step in pipeline):
        settings |= {"mean": mean.tolist(), "std": std.tolist()}
    for step in (step for step in pipeline if _is_final_padding(step, pipeline)):
        settings["pad_size_divisor"] = step["size_divisor"]
    return settings

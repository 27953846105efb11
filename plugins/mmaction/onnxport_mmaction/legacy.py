"""Translates a 0.x config onto the 1.x stack."""

from __future__ import annotations

from typing import Any

from onnxport import InputError

_RENAMED = {"AudioRecognizer": "RecognizerAudio", "AudioTSNHead": "TSNAudioHead"}
_WITHOUT_SUCCESSOR = {
    "SkeletonGCN": "1.x rewrote the skeleton models, with other layers",
    "SSN": "1.x dropped it",
}


def is_legacy(config: Any) -> bool:
    settings = config.model.get("test_cfg") or {}
    return ("data" in config and "test_dataloader" not in config) or "average_clips" in settings


def translate(config: Any, pipeline: list[dict[str, Any]]) -> None:
    model = config.model
    if reason := _WITHOUT_SUCCESSOR.get(model.type):
        raise InputError(
            f"The 0.x model {model.type} cannot be translated: {reason}.",
            "Use a 1.x config with its own checkpoint.",
        )
    model.type = _RENAMED.get(model.type, model.type)
    if "backbone" not in model:  # a localizer
        return
    # 1.x reads `average_clips` from the head, and silently ignores it in `test_cfg`. The earliest
    # configs have `test_cfg` next to the model instead of inside it.
    settings = dict(model.get("test_cfg") or config.get("test_cfg") or {})
    if model.get("cls_head"):
        model.cls_head.type = _RENAMED.get(model.cls_head.type, model.cls_head.type)
        model.cls_head.average_clips = settings.pop("average_clips", None)
        model.test_cfg = settings
    if preprocessor := _preprocessor(config, pipeline):
        model.data_preprocessor = preprocessor
    if model.type == "FastRCNN":
        model._scope_, model.train_cfg = "mmdet", None
        model.backbone.type = f"mmaction.{model.backbone.type}"
        model.roi_head.bbox_head.setdefault("background_class", True)


def _preprocessor(config: Any, pipeline: list[dict[str, Any]]) -> dict[str, Any] | None:
    """0.x normalizes in the pipeline or in a hook, where 1.x has a `data_preprocessor`."""
    steps = {step["type"]: step for step in pipeline}
    on_gpu = (hook for hook in config.get("module_hooks", []) if hook["type"] == "GPUNormalize")
    normalize = steps.get("Normalize") or next(on_gpu, None)
    if not normalize:
        return None
    layout = steps.get("FormatShape", {}).get("input_format", "NCHW")
    stacked_frames = 1
    if "Flow" in layout:
        stacked_frames = next(step["clip_len"] for step in pipeline if "clip_len" in step)
    return {
        "type": "mmaction.ActionDataPreprocessor",
        "mean": list(normalize["mean"]) * stacked_frames,
        "std": list(normalize["std"]) * stacked_frames,
        "to_rgb": normalize.get("to_bgr", False),  # Both settings reverse the channels.
        "format_shape": layout.removesuffix("_Flow"),
    }

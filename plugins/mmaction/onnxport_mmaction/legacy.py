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
    # The earliest configs have this beside the model. Left in it, 1.x would ignore it silently.
    settings = dict(model.get("test_cfg") or config.get("test_cfg") or {})
    if model.get("cls_head"):
        model.cls_head.type = _RENAMED.get(model.cls_head.type, model.cls_head.type)
        model.cls_head.average_clips = settings.pop("average_clips", None)
        model.test_cfg = settings
    steps = {step["type"]: step for step in pipeline}
    on_gpu = (hook for hook in config.get("module_hooks", []) if hook["type"] == "GPUNormalize")
    if normalize := steps.get("Normalize") or next(on_gpu, None):
        layout = steps.get("FormatShape", {}).get("input_format", "NCHW")
        stacked = (
            next(s["clip_len"] for s in pipeline if "clip_len" in s) if "Flow" in layout else 1
        )
        model.data_preprocessor = {
            "type": "mmaction.ActionDataPreprocessor",
            "mean": list(normalize["mean"]) * stacked,
            "std": list(normalize["std"]) * stacked,
            "to_rgb": normalize.get("to_bgr", False),  # both mean: reverse the channels
            "format_shape": layout.removesuffix("_Flow"),
        }
    if model.type == "FastRCNN":
        model._scope_, model.train_cfg = "mmdet", None
        model.backbone.type = f"mmaction.{model.backbone.type}"
        model.roi_head.bbox_head.setdefault("background_class", True)

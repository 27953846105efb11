"""Gets the model that `YOLO(path)` holds, without running code from a checkpoint."""

from __future__ import annotations

import importlib
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn
from ultralytics import YOLO
from ultralytics.data import augment
from ultralytics.nn import tasks

import onnxport
from onnxport import InputError
from onnxport_ultralytics.framework import contained

_BY_NAME = {
    "ultralytics.nn.modules.block.Silence": nn.Identity,
    "ultralytics.nn.tasks.YOLOv10DetectionModel": tasks.DetectionModel,
    "ultralytics.nn.distill_model.DistillationModel": nn.ModuleDict,
    "ultralytics.data.augment.CenterCrop": augment.CenterCrop,
    "ultralytics.data.augment.ToTensor": augment.ToTensor,
}
_LAYERS = ("ultralytics.nn.tasks", "ultralytics.nn.modules", "ultralytics.nn.modules.*")
_BACKBONES = ("torchvision.models.*", "torchvision.ops.*")
_TRANSFORMS = ("Compose", "Resize", "CenterCrop", "ToTensor", "Normalize", "InterpolationMode")
_NOT_FOR_INFERENCE = (
    *("ultralytics*.utils.loss.*", "ultralytics*.utils.tal.*", "ultralytics.*.HungarianMatcher"),
    "ultralytics.*.IterableSimpleNamespace",
    *("ultralytics.nn.text_model.*", "clip.*", "ultralytics.nn.distill_model.FeatureHook"),
)
_FIRST_YOLOV5 = ("models.yolo.*", "models.common.*", "models.experimental.*")


def from_checkpoint(options: onnxport.Options) -> Any:
    path = options.weights
    if path and path.suffix in (".yaml", ".yml"):
        raise InputError(
            f"{path} describes a model, and holds no weights.",
            f"Give a .pt file, or try the model with --random-weights --model {path}",
        )
    saved = onnxport.read_checkpoint(options, find_class=partial(_find_class, path))
    saved = saved if isinstance(saved, dict) else {"model": saved}
    key = options.weights_key or ("ema" if isinstance(saved.get("ema"), nn.Module) else "model")
    model = getattr(saved.get(key), "student_model", saved.get(key))
    if not isinstance(model, tasks.BaseModel):
        raise InputError(
            f"{path} holds no Ultralytics model under the key {key}.",
            "Give the best.pt or last.pt of a training, or a file written by YOLO.save.",
        )
    if saved.get("modelopt"):
        raise InputError(
            f"{path} was trained with quantization, which this plugin cannot restore.",
            "Export the checkpoint from before that, with --precision int8.",
        )
    return as_yolo(model, saved.get("train_args")).model


def from_yaml(name: str) -> Any:
    """Build an untrained model. Like a config of any framework, its YAML may run code."""
    if Path(name).suffix not in (".yaml", ".yml") or "://" in name:
        raise InputError(f"--model {name} is no YAML file.", "Name one such as yolo11n.yaml.")
    if Path(name).is_file():
        onnxport.file_read(Path(name))
    try:
        with contained(), onnxport.without_downloads("Give its backbone the weights null."):
            config = tasks.yaml_model_load(name)
            is_detr = config["head"][-1][2] == "RTDETRDecoder"
            return (
                tasks.RTDETRDetectionModel(config, verbose=False) if is_detr else YOLO(name).model
            )
    except (OSError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"Ultralytics cannot build {name}: {type(error).__name__}: {error}",
            "Name a YAML file of your own, or one that it ships, such as yolo11n.yaml.",
        ) from error


def as_yolo(model: Any, train_args: Any) -> Any:
    """Return what `YOLO(path)` makes of a checkpoint with this model. No file is read."""
    # The head tells the task also where the arguments of training are lost.
    args = {"task": tasks.guess_model_task(model.model[-1])}
    if isinstance(train_args, dict) and "imgsz" in train_args:
        args["imgsz"] = train_args["imgsz"]
    saved = {"model": model, "train_args": args}
    with contained(), patch.object(tasks, "torch_safe_load", lambda name, **_: (saved, name)):
        return YOLO("loaded.pt")


def _find_class(path: Path | None, qualified_name: str) -> type | None:
    module, _, name = qualified_name.rpartition(".")
    if _matches(qualified_name, _FIRST_YOLOV5):
        raise InputError(
            f"{path} comes from the yolov5 repository or a fork, not the ultralytics package.",
            "Export it from that checkout with the generic plugin, or train a YOLOv5u model.",
        )
    if _matches(qualified_name, _NOT_FOR_INFERENCE):
        return object
    if known := _BY_NAME.get(qualified_name.replace("ultralytics.yolo.", "ultralytics.")):
        return known
    if module.startswith("torchvision."):
        transforms = importlib.import_module("torchvision.transforms")
        if module.startswith("torchvision.transforms.") and name in _TRANSFORMS:
            return getattr(transforms, name)
    # Only what is imported already is looked at, since importing runs code.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module)
    return found if is_layer and _matches(found.__module__, _LAYERS + _BACKBONES) else None


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

"""What `YOLO.predict` reads from a model to prepare an image and to answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ultralytics.nn.autobackend import check_class_names
from ultralytics.nn.modules import RTDETRDecoder, YOLOEDetect

import onnxport
from onnxport import InputError, Pixels

_TASKS = ("detect", "segment", "pose", "obb", "classify")
_LEAST_STRIDE = 32
"""`predict` rounds sizes to this even for a model with a smaller stride."""


@dataclass(frozen=True)
class Facts:
    task: str
    labels: list[str]
    channels: int
    stride: int
    size: tuple[int, int]
    """The height and width that an image is fitted into."""
    is_fixed: bool
    """Whether every image is padded to the whole of that size."""
    is_detr: bool
    is_nms_free: bool
    keypoints: list[int]
    transforms: Sequence[Any]
    """For a classifier, those of torchvision that prepare an image."""

    @property
    def gives_rows(self) -> bool:
        """Whether the output has a row for each detection, and so needs no NMS."""
        return self.is_detr or self.is_nms_free

    @property
    def pixels(self) -> Pixels | None:
        if self.channels not in (1, 3):
            return None
        for transform in self.transforms if self.channels == 3 else ():
            if type(transform).__name__ == "Normalize":
                mean, std = ([255 * float(v) for v in vs] for vs in (transform.mean, transform.std))
                return Pixels(mean=mean, std=std, resize="crop")
        return Pixels(std=(255.0,))

    @property
    def value_range(self) -> tuple[float, float] | None:
        pixels = self.pixels or Pixels(std=(255.0,))
        return (0, 1) if set(pixels.mean) == {0} and set(pixels.std) == {255} else None


def of(model: Any, imgsz: Sequence[int], is_fixed: bool) -> Facts:
    head = model.model[-1]
    task = getattr(model, "task", "detect")
    if task not in _TASKS:
        raise InputError(
            f"This model's task is {task}, and the plugin knows {', '.join(_TASKS)}.",
            "Use Ultralytics' own export for it.",
        )
    if isinstance(head, YOLOEDetect) and (hasattr(head, "lrpc") or not hasattr(model, "pe")):
        raise InputError(
            "This YOLOE model has no fixed classes, or is of the prompt-free kind.",
            "Take one with prompts, call set_classes on it, and save it.",
        )
    stride = max(int(model.stride.max()), _LEAST_STRIDE)
    size = _size(imgsz or getattr(model, "args", {}).get("imgsz", 640), stride)
    return Facts(
        task=task,
        labels=_labels(model, head.linear.out_features if task == "classify" else head.nc),
        channels=model.yaml.get("channels", 3),
        stride=stride,
        size=size,
        is_fixed=is_fixed,
        is_detr=isinstance(head, RTDETRDecoder),
        is_nms_free=bool(getattr(model, "end2end", False)),
        keypoints=list(head.kpt_shape) if task == "pose" else [],
        transforms=_transforms(model, size) if task == "classify" else (),
    )


def _size(imgsz: int | Sequence[int], stride: int) -> tuple[int, int]:
    asked = [imgsz] if isinstance(imgsz, int) else list(imgsz)
    sides = [math.ceil(side / stride) * stride for side in asked]
    if sides != asked:
        onnxport.notice(f"The size {asked} was raised to {sides}, a multiple of the stride.")
    return sides[0], sides[-1]


def _labels(model: Any, classes: int) -> list[str]:
    names = check_class_names(model.names) if getattr(model, "names", None) else {}
    return [names.get(index, f"class{index}") for index in range(classes)]


def _transforms(model: Any, size: tuple[int, int]) -> Sequence[Any]:
    """Return the transforms of training if they give this size, and else the default ones."""
    from ultralytics.data.augment import classify_transforms

    own = getattr(getattr(model, "transforms", None), "transforms", None)
    first = getattr(own[0], "size", size) if own else None
    fits = (
        first is not None and ((first, first) if isinstance(first, int) else tuple(first)) == size
    )
    return own if own and fits else classify_transforms(list(size)).transforms

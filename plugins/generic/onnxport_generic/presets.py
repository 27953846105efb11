"""How a model's own library prepares an image for it, and reads its outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from onnxport import Axis, Input, Pixels, Reference

Step = dict[str, Any]
Size = tuple[int, int]
"""A height and a width."""

BATCH = Axis("batch")
_DECODE: Step = {"kind": "decode_image", "depth": "clip"}
"""Pillow's `convert`, with which both libraries read a file."""


class NotRead(Exception):
    """The library's preparation cannot be taken for this model's. The message says why."""


@dataclass(frozen=True)
class Task:
    """What follows the network."""

    steps: Sequence[Step] = ({"kind": "run"},)
    """From the call of the network on."""
    reference: Callable[[nn.Module, Tensor, Size], Reference] | None = None
    """Takes the model, a batch of one prepared image, and the size of the image in its file."""
    labels: Sequence[str] | Mapping[int, str] = ()
    """For `Model.labels`."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """Names for the outputs, if the model's own are clumsy."""


@dataclass(frozen=True)
class Preset:
    source: str
    """Where it was read, such as "timm's pretrained_cfg of resnet18.a1_in1k"."""
    shape: Sequence[int | Axis]
    pixels: Pixels
    geometry: Sequence[Step]
    """The steps between the decoding and the scaling."""
    transform: Callable[[Image.Image], Tensor]
    """The library's own, which the steps are checked against."""
    task: Task
    is_assumed: bool = False
    """Whether the weights are the user's, whose training may have prepared images otherwise."""

    @property
    def input(self) -> Input:
        return Input(self.shape, pixels=self.pixels)

    @property
    def steps(self) -> list[Step]:
        return [_DECODE, *self.geometry, *self.task.steps]

    def reference(self, model: nn.Module, path: Path) -> Reference | None:
        if self.task.reference is None:
            return None
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened).convert("RGB")
        return self.task.reference(model, self.transform(image)[None], (image.height, image.width))


def pixels_of(mean: Sequence[float], std: Sequence[float]) -> Pixels:
    """Describe `Normalize(mean, std)` after `ToTensor`."""
    return Pixels(mean=[round(255 * n, 6) for n in mean], std=[round(255 * n, 6) for n in std])


def noise(size: Size) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))


def trial_copy(model: nn.Module) -> nn.Module:
    """Copy all but the weights, so that a call leaves no state in the model itself."""
    shared = {id(p): p for p in model.parameters() if not nn.parameter.is_lazy(p)}
    try:
        return copy.deepcopy(model, shared).eval()
    except Exception as error:
        raise NotRead("the model cannot be copied for a trial") from error


def try_on(model: nn.Module, batch: Tensor) -> Any:
    try:
        with torch.no_grad():
            return model(batch.clone())
    except Exception as error:
        shape = "x".join(map(str, batch.shape))
        raise NotRead(f"the model does not run on an image of {shape} alone") from error


def is_from(package: str, thing: Any) -> bool:
    """Tell without importing the package, which need not be installed."""
    return str(getattr(thing, "__module__", "")).startswith(f"{package}.")

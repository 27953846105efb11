"""FastReID's own inference on an image file."""

from __future__ import annotations

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

import onnxport
from onnxport_fastreid.framework import old_collections


def infer(model: nn.Module, cfg: Any, path: Path, normalizes: bool) -> onnxport.Reference:
    read_image, build_transforms = _import_transforms()
    image = read_image(str(path), "RGB")
    stages = {"read_image": np.asarray(image)}
    for transform in build_transforms(cfg, is_train=False).transforms:
        image = transform(image)
        stages[type(transform).__name__] = np.asarray(image)

    views = torch.stack([image, image.flip(2)] if cfg.TEST.FLIP.ENABLED else [image])
    # The model normalizes its input in place.
    outputs = model(views.clone())
    output = outputs.mean(0, keepdim=True)
    output = nn.functional.normalize(output) if normalizes else output
    answer: dict[str, Any] = {"outputs": {}}
    stages["model"] = outputs.numpy()
    if cfg.MODEL.HEADS.NAME == "EmbeddingHead":
        answer = {"embedding": output[0].numpy()}
    elif cfg.MODEL.HEADS.NAME == "ClasHead":
        score, index = output[0].softmax(0).max(0)
        answer = {"index": int(index), "score": float(score)}
    return onnxport.Reference(views.numpy(), answer, stages)


def _import_transforms() -> tuple[Any, Any]:
    """FastReID's data package imports names that Python and torch have dropped."""
    name = "torch._six"
    stand_in: Any = SimpleNamespace(string_classes=(str,))
    sys.modules.setdefault(name, stand_in)
    try:
        with old_collections():
            from fastreid.data.data_utils import read_image
            from fastreid.data.transforms import build_transforms
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]
    return read_image, build_transforms

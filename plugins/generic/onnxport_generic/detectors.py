"""Gives torchvision's one-stage detectors a free batch.

They return a list with a dict for each image, and a file has a fixed number of outputs.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn


def is_one_stage_detector(module: nn.Module) -> bool:
    packages = (kind.__module__ for kind in type(module).__mro__)
    is_subclass = any(name.startswith("torchvision.models.detection.") for name in packages)
    # An R-CNN changes the rank of its boxes when it has no proposal, which no Loop can hold.
    return is_subclass and hasattr(module, "transform") and not hasattr(module, "rpn")


class JoinedDetections(nn.Module):
    """Returns the detections of all images one after another, and how many each image has."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        found = [self.detector([image])[0] for image in images]
        joined = {key: torch.cat([own[key] for own in found]) for key in found[0]}
        return joined | {"counts": torch.tensor([own["scores"].shape[0] for own in found])}

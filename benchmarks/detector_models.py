"""torchvision's detectors with small backbones, and random weights with which they find things."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

NAMES = ("ssdlite", "retinanet", "fcos", "faster_rcnn", "mask_rcnn")
_SMALL = {"num_classes": 5, "min_size": 160, "max_size": 266}
_PROPOSALS = 50


def ssdlite() -> nn.Module:
    return detection.ssdlite320_mobilenet_v3_large(num_classes=5, weights_backbone=None)


def retinanet() -> nn.Module:
    return detection.RetinaNet(_pyramid(is_one_stage=True), **_SMALL)


def fcos() -> nn.Module:
    return detection.FCOS(_pyramid(is_one_stage=True), **_SMALL)


def faster_rcnn() -> nn.Module:
    return detection.FasterRCNN(_pyramid(), rpn_post_nms_top_n_test=_PROPOSALS, **_SMALL)


def mask_rcnn() -> nn.Module:
    return detection.MaskRCNN(
        _pyramid(), rpn_post_nms_top_n_test=_PROPOSALS, box_detections_per_img=8, **_SMALL
    )


def made_to_detect(build: Callable[[], nn.Module], images: torch.Tensor) -> nn.Module:
    """With its usual initial weights a detector finds nothing, or gives every box one score."""
    torch.manual_seed(0)
    model = build().eval()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.startswith("backbone"):
            nn.init.kaiming_normal_(layer.weight)
            layer.weight.data *= 0.2 if "bbox" in name else 0.5 if "cls" in name else 1
            if isinstance(model, detection.FCOS) and name.endswith("cls_logits"):
                nn.init.constant_(layer.bias, -3)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model(images)
    return model.eval()


def _pyramid(is_one_stage: bool = False) -> nn.Module:
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    return resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        norm_layer=nn.BatchNorm2d,
        **(levels if is_one_stage else {}),
    )

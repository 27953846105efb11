"""torchvision's detectors on a backbone of two layers, which export in seconds."""

from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

WIDTH, CLASSES = 32, 3
SIZES = {"min_size": 64, "max_size": 96}


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, WIDTH, 4, 4))
    layers.out_channels = WIDTH
    return layers


def ssd():
    layers = backbone()
    layers.out_channels = [WIDTH]
    return detection.ssd.SSD(
        layers, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (64, 64), CLASSES
    )


def retinanet():
    anchors = AnchorGenerator(((24,),), ((0.5, 2.0),))
    return detection.RetinaNet(backbone(), CLASSES, anchor_generator=anchors, **SIZES)


def fcos():
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    return detection.FCOS(backbone(), CLASSES, anchor_generator=anchors, **SIZES)


def _two_stages():
    return SIZES | {
        "rpn_anchor_generator": AnchorGenerator(((24,),), ((0.5, 2.0),)),
        "rpn_post_nms_top_n_test": 8,
        "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2),
        "box_head": TwoMLPHead(4 * WIDTH, WIDTH),
        "box_predictor": FastRCNNPredictor(WIDTH, CLASSES),
        "box_detections_per_img": 4,
    }


def faster_rcnn():
    return detection.FasterRCNN(backbone(), **_two_stages())


def mask_rcnn():
    parts = {"mask_roi_pool": MultiScaleRoIAlign(["0"], 4, 2), "mask_head": nn.Identity()}
    predictor = MaskRCNNPredictor(WIDTH, 8, CLASSES)
    return detection.MaskRCNN(backbone(), mask_predictor=predictor, **parts, **_two_stages())


def keypoint_rcnn():
    parts = {"keypoint_roi_pool": MultiScaleRoIAlign(["0"], 4, 2), "keypoint_head": nn.Identity()}
    predictor = KeypointRCNNPredictor(WIDTH, 2)
    return detection.KeypointRCNN(
        backbone(), keypoint_predictor=predictor, **parts, **_two_stages()
    )

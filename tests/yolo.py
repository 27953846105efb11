"""Small Ultralytics checkpoints that find things, made in a second and without training.

The layers are Ultralytics' own. Their norms are fitted to pictures of shapes, and the head is
scaled so that some candidates of each picture pass the usual threshold.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from onnxport_ultralytics.framework import import_ultralytics

import_ultralytics()

import shapes  # noqa: E402
from ultralytics.nn import tasks  # noqa: E402

SIDE = 96
KINDS = {
    "detect": (tasks.DetectionModel, "Detect", ["nc"]),
    "segment": (tasks.SegmentationModel, "Segment", ["nc", 8, 16]),
    "pose": (tasks.PoseModel, "Pose", ["nc", [2, 3]]),
    "obb": (tasks.OBBModel, "OBB", ["nc", 1]),
    "detr": (tasks.RTDETRDetectionModel, "RTDETRDecoder", ["nc", 32, 30, 2, 2, 1, 32]),
    "classify": (tasks.ClassificationModel, "Classify", ["nc"]),
}


def narrow(kind="detect", channels=3, **settings):
    """Build a model of strides 8 to 32. With `end2end=True`, it has both heads of a YOLO26."""
    build, head, arguments = KINDS[kind]
    backbone = [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 8, 16)]
    backbone += [[-1, 1, "C2f", [16]], [-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]]
    config = {"nc": len(shapes.NAMES), "reg_max": 4, "kpt_shape": [2, 3], **settings}
    config["backbone"] = backbone
    config["head"] = [[-1 if kind == "classify" else [3, 4, 5], 1, head, arguments]]
    torch.manual_seed(0)
    return fitted(build(config, ch=channels, verbose=False))


@torch.no_grad()
def fitted(model):
    """Fit the norms and the scores of an untrained model to pictures of shapes."""
    rng = np.random.default_rng(0)
    pictures = np.stack([shapes.scene(rng, 128, 128)[0] for _ in range(8)])
    images = torch.from_numpy(pictures).permute(0, 3, 1, 2)[:, : model.yaml["channels"]] / 255

    def fit_norm(norm, args):
        # A full fit would make a deep network amplify its rounding errors.
        norm.running_mean.copy_(args[0].mean((0, 2, 3)) / 2)
        norm.running_var.fill_(args[0].square().mean() + 1e-6)

    def fit_scores(layer, args, scores):
        gain = 1 / scores.sub(scores.mean()).std().clamp(min=1e-6)
        shift = -1 - (scores * gain).quantile(0.9)
        layer.weight.mul_(gain)
        layer.bias.mul_(gain).add_(shift)
        return scores * gain + shift

    head, layers = model.model[-1], list(model.eval().modules())
    branches = [*getattr(head, "cv3", []), *getattr(head, "one2one_cv3", [])]
    scoring = [branch[-1] for branch in branches] + list(getattr(head, "dec_score_head", []))
    norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(fit_norm) for norm in norms]
    hooks += [layer.register_forward_hook(fit_scores) for layer in scoring]
    model(images)
    for hook in hooks:
        hook.remove()
    if model.yaml["nc"] == len(shapes.NAMES):
        model.names = dict(enumerate(shapes.NAMES))
    return model


def save(model, path: Path, imgsz=SIDE) -> Path:
    """Save a model as a finished training does: pickled whole, in float16."""
    kinds = [kind for kind, (build, *_) in KINDS.items() if type(model) is build]
    task = kinds[0] if kinds and kinds != ["detr"] else "detect"
    args = {"task": task, "imgsz": imgsz, "data": "/home/someone/private/data.yaml"}
    torch.save({"model": model.half(), "ema": None, "train_args": args}, path)
    return path


def write_pictures(folder: Path, count=4) -> Path:
    """Write pictures of shapes in several sizes, and return their folder."""
    sizes = [(96, 96), (75, 130), (201, 113), (50, 67)]
    return shapes.write_pictures(folder, [sizes[n % len(sizes)] for n in range(count)])

"""torchvision's detectors: their input, their boxes as an answer, and a free batch."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from onnxport import Axis, Pixels, Reference, read_labels
from onnxport_generic.options import Options
from onnxport_generic.presets import NotRead, Preset, Size, Step, Task, is_from, noise, try_on
from onnxport_generic.tasks import labels_for

_THRESHOLD = 0.5
_OTHER_SETTINGS: dict[str, float] = {"threshold": 0.2, "iou": 0.3}
_TYPICAL_SIZE = (240, 320)
_SIDES = (32, 4096)
"""They take in a phone's photograph. Every size is checked, so a wider range takes longer."""
_SIDES_WITH_MASKS = (32, 2048)
"""Each detection has a mask of the image's size in float32, and there may be a hundred."""


def is_detector(module: nn.Module) -> bool:
    """Tell whether it has torchvision's `forward`. Another may take and return anything."""
    return is_from("torchvision.models.detection", module.forward) and hasattr(module, "transform")


def is_one_stage_detector(module: nn.Module) -> bool:
    packages = (kind.__module__ for kind in type(module).__mro__)
    is_subclass = any(name.startswith("torchvision.models.detection.") for name in packages)
    # An R-CNN changes the rank of its boxes when it has no proposal, which no Loop can hold.
    return is_subclass and hasattr(module, "transform") and not hasattr(module, "rpn")


def preset_for(model: Any, options: Options, size: Size | None, known: Sequence[str]) -> Preset:
    """Describe a detector. It resizes and normalizes by itself, so it gets the photograph."""
    from torchvision.transforms.functional import to_tensor

    if not is_from("torchvision", model.transform.forward):
        raise NotRead("the detector's transform is not torchvision's")
    if len(model.transform.image_mean) != 3 or max(model.transform.image_mean) > 1:
        raise NotRead("the detector's image_mean is not that of RGB from 0 to 1")
    # Not a copy: an R-CNN works out its strides from its first image and keeps them. It gets them
    # wrong on a thin strip, so its first is this ordinary one.
    (found,) = try_on(model.eval(), to_tensor(noise(_TYPICAL_SIZE))[None])

    typical = size or _TYPICAL_SIZE
    low, high = _SIDES_WITH_MASKS if "masks" in found else _SIDES
    sides = dict(zip(("height", "width"), typical, strict=True))
    geometry: list[Step] = [] if options.has_free_sides else [{"kind": "resize", **sides}]

    def transform(image: Image.Image) -> Tensor:
        resized = image.resize(typical[::-1], Image.Resampling.BILINEAR) if geometry else image
        return to_tensor(resized)

    axes = [Axis(name, side, min=low, max=high) for name, side in sides.items()]
    return Preset(
        "torchvision's detector",
        (Axis("batch", dynamic=False), 3, *axes),
        Pixels(std=(255.0,)),
        geometry,
        transform,
        _detection(found, _labels(model, options, known)),
    )


def _labels(model: Any, options: Options, known: Sequence[str]) -> list[str]:
    """Name the classes, the background among them."""
    try:
        if hasattr(model, "roi_heads"):
            count = model.roi_heads.box_predictor.cls_score.out_features
        else:
            head = model.head.classification_head
            count = head.num_columns if hasattr(head, "num_columns") else head.num_classes
    except AttributeError:  # The user has replaced the head.
        return list(map(str, read_labels(options.labels))) if options.labels else []
    return labels_for(count, options.labels, known)


def _detection(found: dict[str, Tensor], labels: list[str]) -> Task:
    """Return the task of boxes. `found`, any result of the model, shows its outputs' order."""
    keys = list(found)
    boxes: Step = {"kind": "boxes", "layout": "lists", "form": "corners", "threshold": _THRESHOLD}
    boxes |= {"labels": labels, "boxes_output": keys.index("boxes")}
    boxes |= {"classes_output": keys.index("labels")}
    if "masks" in found:
        boxes["masks_output"] = keys.index("masks")
    if "keypoints" in found:
        boxes["keypoints_output"] = keys.index("keypoints")
        boxes["keypoints"] = list(found["keypoints"].shape[1:])

    def reference(model: nn.Module, batch: Tensor, size: Size) -> Reference:
        detector = model.detector if isinstance(model, JoinedDetections) else model
        (own,) = detector([batch[0].clone()])

        def with_settings(**settings: float) -> Reference:
            answer = _boxes(own, labels, batch.shape[2:], size, **settings)
            other = (_OTHER_SETTINGS, partial(with_settings, **_OTHER_SETTINGS))
            return Reference(batch.numpy(), {"boxes": answer}, variants=[other])

        return with_settings()

    steps = [{"kind": "run", "output": keys.index("scores")}, boxes]
    return Task(steps, reference, metadata={"labels": labels} if labels else {}, outputs=keys)


def _boxes(
    found: dict[str, Tensor],
    labels: list[str],
    given_size: Sequence[int],
    size: Size,
    threshold: float = _THRESHOLD,
    iou: float | None = None,
) -> list[dict[str, Any]]:
    """List the model's detections at `size`, which it made on an image of `given_size`."""
    from torchvision.models.detection.transform import resize_boxes, resize_keypoints
    from torchvision.ops import batched_nms

    rows = torch.nonzero(found["scores"] > threshold)[:, 0]
    if iou is not None:
        rows = rows[batched_nms(*(found[key][rows] for key in ("boxes", "scores", "labels")), iou)]
    indices = found["labels"][rows].tolist()
    columns: dict[str, Any] = {
        "label": [labels[index] if labels else index for index in indices],
        "index": indices,
        "score": found["scores"][rows].tolist(),
        "box": resize_boxes(found["boxes"][rows], given_size, size).tolist(),
    }
    if "keypoints" in found:
        columns["keypoints"] = resize_keypoints(found["keypoints"][rows], given_size, size).tolist()
    if "masks" in found:
        masks = ((found["masks"][row][None] > 0.5).float() for row in rows)
        resized = (functional.interpolate(mask, size, mode="bilinear") for mask in masks)
        columns["mask"] = [(mask[0, 0] > 0.5).numpy() for mask in resized]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class JoinedDetections(nn.Module):
    """Returns the detections of all images one after another, and how many each image has.

    The detector returns a dict for each image, and a file has a fixed number of outputs.
    """

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        found = [self.detector([image])[0] for image in images]
        joined = {key: torch.cat([own[key] for own in found]) for key in found[0]}
        return joined | {"counts": torch.tensor([own["scores"].shape[0] for own in found])}


def second_stages(model: nn.Module) -> list[Any]:
    """Return the heads of the R-CNNs in a model, if they have torchvision's own box coder."""
    heads = (part for part in model.modules() if type(part).__name__ == "RoIHeads")
    return [head for head in heads if is_from("torchvision", type(getattr(head, "box_coder", 0)))]


def decode_without_a_branch(head: Any) -> None:
    """Let the file of an R-CNN take an image in which it has no proposal.

    Its box coder then skips two reshapes, which fail on an empty tensor, and which a trace keeps.
    """
    coder = head.box_coder = copy.copy(head.box_coder)

    def decode(codes: Tensor, proposals: list[Tensor]) -> Tensor:
        boxes = coder.decode_single(codes.flatten(1), torch.cat(proposals))
        return torch.stack([boxes[:, corner::4] for corner in range(4)], dim=2)

    coder.decode = decode

"""The steps of `YOLO.predict` at its defaults, from an image file to the answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxport_ultralytics.facts import Facts

Step = dict[str, Any]
THRESHOLD, IOU, MAX_BOXES = 0.25, 0.7, 300
_GREY = 114


def of(facts: Facts) -> list[Step]:
    color = "grey" if facts.channels == 1 else "rgb"
    decode = {"kind": "decode_image", "library": "opencv", "color": color, "source": "imread"}
    if facts.pixels is None:
        decode = {"kind": "missing", "name": f"reading an image of {facts.channels} channels"}
    run = {"kind": "run"}
    if facts.task == "classify":
        transforms = [step for transform in facts.transforms for step in _transform(transform)]
        return [decode, *transforms, run, {"kind": "classify", "labels": facts.labels}]
    return [decode, *_letterbox(facts), run, _boxes(facts)]


def _letterbox(facts: Facts) -> list[Step]:
    resize = {"kind": "resize", "source": "LetterBox", "library": "opencv", **_sides(facts.size)}
    if facts.is_detr:
        return [resize]
    to = _sides(facts.size) if facts.is_fixed else {"multiple": facts.stride}
    return [
        resize | {"fit": "inside", "rounding": "half_even"},
        {"kind": "pad", "source": "LetterBox", "value": [_GREY], "centred": True, **to},
    ]


def _boxes(facts: Facts) -> Step:
    step: Step = {"kind": "boxes", "labels": facts.labels}
    step |= {"threshold": THRESHOLD, "max_boxes": MAX_BOXES}
    if facts.is_detr:
        return step | {"layout": "rows", "form": "shares"}
    is_oriented = facts.task == "obb"
    return step | {
        "layout": "rows" if facts.is_nms_free else "anchors",
        "form": "corners" if facts.is_nms_free and not is_oriented else "centre",
        "iou": None if facts.is_nms_free else IOU,
        "clip": True,
        "oriented": is_oriented,
        "keypoints": facts.keypoints,
        "masks_output": 1 if facts.task == "segment" else None,
    }


def _transform(transform: Any) -> list[Step]:
    """Translate a classifier's transform. The core scales the values, as `Facts.pixels` says."""
    name = type(transform).__name__
    if name in ("ToTensor", "Normalize"):
        return []
    if name == "CenterCrop" and hasattr(transform, "h"):  # that of Ultralytics 8.0
        resize = {"kind": "resize", "library": "opencv", **_sides((transform.h, transform.w))}
        return [{"kind": "crop_share", "height": 1.0, "width": 1.0}, resize]
    if name == "CenterCrop":
        return [{"kind": "crop", "source": name, "rounding": "half_even", **_sides(transform.size)}]
    if name == "Resize":
        size = [transform.size] if isinstance(transform.size, int) else transform.size
        fit = {"fit": "cover", "rounding": "down"} if len(size) == 1 else {}
        resize = {"kind": "resize", "source": name, "filter": transform.interpolation.value}
        return [resize | fit | _sides(size)]
    return [{"kind": "missing", "name": name}]


def _sides(size: Any) -> Step:
    return {"height": size[0], "width": size[-1]}

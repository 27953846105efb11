"""FastReID's test transforms as steps, and the size that they give."""

from __future__ import annotations

from typing import Any

from onnxport import Axis

_TYPICAL_SIZE = (256, 128)


def spatial_axes(cfg: Any) -> list[Axis]:
    """Without a crop, one number or a 0 in SIZE_TEST leaves the size to each image."""
    size = cfg.INPUT.CROP.SIZE if cfg.INPUT.CROP.ENABLED else cfg.INPUT.SIZE_TEST
    is_free = not cfg.INPUT.CROP.ENABLED and (len(size) == 1 or size[0] <= 0)
    height, width = (size[0], size[-1]) if size[0] > 0 else _TYPICAL_SIZE
    shortest = size[0] if is_free and size[0] > 0 else 1
    return [
        Axis("height", height, min=shortest, dynamic=is_free),
        Axis("width", width, min=shortest, dynamic=is_free),
    ]


def steps_of(cfg: Any, normalizes: bool) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = [
        {"kind": "decode_image", "source": "read_image", "depth": "clip"}
    ]
    if (size := cfg.INPUT.SIZE_TEST)[0] > 0:
        fit = {"fit": "cover", "rounding": "down"} if len(size) == 1 else {}
        steps.append(
            {"kind": "resize", "source": "Resize", "filter": "bicubic", **fit, **_box(size)}
        )
    if cfg.INPUT.CROP.ENABLED:
        box = _box(cfg.INPUT.CROP.SIZE)
        steps.append({"kind": "crop", "source": "CenterCrop", "rounding": "half_even", **box})
    run = {"kind": "run", "source": "model"}
    if cfg.TEST.FLIP.ENABLED:
        steps += [{"kind": "mirror", "source": "TEST.FLIP"}, run, {"kind": "average_rows"}]
        steps += [{"kind": "unit_length"}] if normalizes else []
    else:
        steps.append(run)
    answers = {"EmbeddingHead": ["embedding"], "ClasHead": ["softmax", "classify"]}
    return steps + [{"kind": kind} for kind in answers.get(cfg.MODEL.HEADS.NAME, [])]


def _box(size: Any) -> dict[str, int]:
    return {"height": size[0], "width": size[-1]}

"""The steps that follow from an input's `Pixels`."""

from __future__ import annotations

import math
from typing import Any

from onnxport.building.inputs.plan import Plan, size_of
from onnxport.spec import Input

Entry = dict[str, Any]


def takes_one_image(plan: Plan) -> bool:
    shape = plan.specs[0].shape
    is_in_list = len(shape) == 3 and next(iter(plan.described.inputs)).endswith(".0")
    return len(shape) == 4 or is_in_list


def call_of(spec: Input) -> Entry:
    return {"kind": "run", "has_batch_axis": len(spec.shape) > 3}


def geometry_steps(spec: Input) -> list[Entry]:
    """Return the steps from an image file to RGB at the input's typical size."""
    pixels = spec.pixels
    assert pixels is not None
    sizes = list(map(size_of, spec.shape))
    channels = sizes.pop(pixels.channel_axis)
    size = {"height": sizes[-2], "width": sizes[-1]}
    # There is no framework to follow, so an odd file gives what a person sees in it.
    as_seen = {"alpha": "blend", "depth": "fit", "pages": "refuse"}
    color = "grey" if channels == 1 else "rgb"
    steps: list[Entry] = [{"kind": "decode_image", "color": color, **as_seen}]
    resize = {"kind": "resize", "filter": pixels.interpolation, **size}
    if pixels.resize == "crop":
        # This is how torchvision and timm do it. 224 / 0.875 must not come out below 256.
        larger = {name: math.floor(side / pixels.crop_share + 1e-6) for name, side in size.items()}
        steps.append(resize | larger | {"fit": "cover", "rounding": "down"})
        steps.append({"kind": "crop", "rounding": "half_even", **size})
    elif pixels.resize == "pad":
        mean = list(map(float, pixels.mean))
        steps.append(resize | {"fit": "inside"})
        steps.append({"kind": "pad", "value": mean[::-1] if pixels.bgr else mean, **size})
    else:
        steps.append(resize)
    return steps


def scaling_steps(spec: Input) -> list[Entry]:
    """Return the steps from RGB with the channels last to the input itself."""
    pixels = spec.pixels
    assert pixels is not None
    # The steps keep an axis of rows, also for an image in a list, which has none.
    rank = max(len(spec.shape), 4)
    axis = pixels.channel_axis % len(spec.shape) + rank - len(spec.shape)
    steps: list[Entry] = [{"kind": "reverse", "axis": -1}] if pixels.bgr else []
    if axis != rank - 1:
        steps.append({"kind": "move_axis", "axis": -1, "to": axis})
    if set(pixels.mean) != {0} or set(pixels.std) != {1}:
        mean, std = list(map(float, pixels.mean)), list(map(float, pixels.std))
        steps.append({"kind": "normalize", "mean": mean, "std": std, "axis": axis})
    return steps

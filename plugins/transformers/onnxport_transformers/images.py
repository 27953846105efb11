"""An image processor as an input and steps.

Each processor reads its settings in its own way, so the steps follow from what it is seen to do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import load_image

from onnxport import Axis, Input, Pixels
from onnxport_transformers.part import BATCH, Preparation, Step
from onnxport_transformers.source import Source

Process = Callable[[Image.Image], Any]
_TRIAL_SIZES = ((300, 413), (410, 300), (300, 407))
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
_TYPICAL_SIZE, _SHORTEST_SIDE = (160, 224), 32


def prepare(source: Source, model: Any) -> Preparation:
    # The runner resizes with Pillow, and torchvision's pixels differ from that by a level.
    processor = source.processor("image processor", transformers.AutoImageProcessor, backend="pil")
    is_grey = getattr(model.config, "num_channels", 3) == 1

    def process(image: Image.Image) -> Any:
        return processor(image.convert("L" if is_grey else "RGB"), return_tensors="pt")

    with source.loading("image processor", "Check preprocessor_config.json."):
        pixels = _scaling(process)
        trials = [_Trial.run(process, size, pixels) for size in _TRIAL_SIZES]
    *sides, channels = trials[0].output.shape
    size = dict(getattr(processor, "size", None) or {})
    if trials[0].output.shape != trials[1].output.shape:
        named, most = zip(("height", "width"), _TYPICAL_SIZE, strict=True), size.get("longest_edge")
        sides = [Axis(n, min(s, most or s), min=_SHORTEST_SIDE, max=most) for n, s in named]
    geometry = _geometry(trials, size)
    unknown = [{"kind": "missing", "name": type(processor).__name__}]
    decode = {"kind": "decode_image", "color": "grey" if is_grey else "rgb"}
    return Preparation(
        processor,
        {"pixel_values": Input((BATCH, channels, *sides), pixels=pixels)},
        {"pixel_values": process(Image.new("RGB", (64, 64)))["pixel_values"]},
        [decode, *(unknown if geometry is None else geometry)],
        _read,
        process,
    )


def _read(path: Path) -> Image.Image:
    """`load_image` would clip 16 bits, and leave a palette's transparency for some processors."""
    image: Image.Image = Image.open(path)
    image.info.pop("transparency", None)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    return load_image(image)


def _output(process: Process, image: Image.Image) -> Any:
    return process(image)["pixel_values"][0].permute(1, 2, 0).double().numpy()


def _scaling(process: Process) -> Pixels:
    outputs = (_output(process, Image.new("RGB", (64, 64), c)) for c in ("black", "white", "red"))
    black, white, red = (output[len(output) // 2, output.shape[1] // 2] for output in outputs)
    std = 255 / (white - black)
    mean = -black * std
    return Pixels(
        mean=mean.round(3).tolist(), std=std.round(3).tolist(), bgr=bool(red[0] == black[0])
    )


@dataclass(frozen=True)
class _Trial:
    """What the processor made of one image of noise. Images have their channels last."""

    size: tuple[int, int]
    resized: Any
    filters: list[str | None]
    output: Any

    @classmethod
    def run(cls, process: Process, size: tuple[int, int], pixels: Pixels) -> _Trial:
        noise = np.random.default_rng(0).integers(0, 256, (*size, len(pixels.mean)), np.uint8)
        images, filters, resize = [noise], [], Image.Image.resize

        def watched(image: Image.Image, size: Any, resample: Any = 3, **others: Any) -> Image.Image:
            resized = resize(image, size, resample, **others)
            images.append(np.atleast_3d(np.asarray(resized)))
            filters.append(_FILTERS.get(resample))
            return resized

        with patch.object(Image.Image, "resize", watched):
            output = _output(process, Image.fromarray(noise.squeeze())) * pixels.std + pixels.mean
        return cls(size, images[-1], filters, output[..., ::-1] if pixels.bgr else output)

    def has_short_side(self, short: int, multiple: int = 1) -> bool:
        """Whether the resize kept the aspect, and then rounded each side down."""
        sides = (side * short // min(self.size) for side in self.size)
        return self.resized.shape[:2] == tuple(side - side % multiple for side in sides)

    def is_centre(self, rounding: str) -> bool:
        height, width, _ = self.output.shape
        spare = np.subtract(self.resized.shape[:2], (height, width))
        top, left = map(int, spare // 2 if rounding == "down" else (spare / 2).round())
        centre = self.resized[top : top + height, left : left + width]
        return centre.shape == self.output.shape and np.abs(centre - self.output).max() < 0.1


def _geometry(trials: list[_Trial], size: dict[str, int]) -> list[Step] | None:
    """None unless it is at most one resize, and then at most one crop."""
    first, resizing = trials[0], _resizing(trials, size)
    roundings = [r for r in ("down", "half_even") if all(t.is_centre(r) for t in trials)]
    if resizing is None or not roundings:
        return None
    if all(trial.resized.shape == trial.output.shape for trial in trials):
        return resizing
    height, width, _ = first.output.shape
    crop = {"kind": "crop", "height": height, "width": width, "rounding": roundings[0]}
    return [*resizing, crop] if trials[1].output.shape == first.output.shape else None


def _resizing(trials: list[_Trial], size: dict[str, int]) -> list[Step] | None:
    first = trials[0]
    if len(first.filters) != 1:
        return None if first.filters else []
    height, width, _ = first.resized.shape
    resize: Step = {"kind": "resize", "filter": first.filters[0], "height": height, "width": width}
    if all(trial.resized.shape == first.resized.shape for trial in trials):
        return [resize]
    if not (longest := size.get("longest_edge")):
        covers = all(trial.has_short_side(height) for trial in trials)
        return [resize | {"width": height, "fit": "cover", "rounding": "down"}] if covers else None
    short = size.get("shortest_edge") or height
    for multiple in (1, 16, 32):
        if all(trial.has_short_side(short, multiple) for trial in trials):
            sides = {"short": short, "longest": longest, "multiple": multiple}
            return [{"kind": "resize_short_side", "filter": first.filters[0], **sides}]
    return None

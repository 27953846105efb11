"""An image processor as an input and steps.

Each processor reads its settings in its own way, so the steps follow from what it is seen to do.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import load_image

from onnxport import Axis, Input, Pixels
from onnxport_transformers.part import BATCH, Preparation, Step
from onnxport_transformers.source import Source

_TRIAL_SIZES = ((300, 413), (410, 300), (300, 407))
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
_TYPICAL_SIZE, _SHORTEST_SIDE = (160, 224), 32


def prepare(source: Source, model: Any) -> Preparation:
    # The runner resizes with Pillow, and torchvision's pixels differ from that by a level.
    processor = source.processor("image processor", transformers.AutoImageProcessor, backend="pil")

    def process(image: Image.Image) -> Any:
        return processor(image, return_tensors="pt")

    pixels = _scaling(processor)
    trials = [_Trial.run(processor, size, pixels) for size in _TRIAL_SIZES]
    sides: list[Any] = list(trials[0].output.shape[:2])
    longest = dict(getattr(processor, "size", None) or {}).get("longest_edge")
    if trials[0].output.shape != trials[1].output.shape:
        named = zip(("height", "width"), _TYPICAL_SIZE, strict=True)
        sides = [Axis(n, min(s, longest or s), min=_SHORTEST_SIDE, max=longest) for n, s in named]
    unknown = [{"kind": "missing", "name": type(processor).__name__}]
    return Preparation(
        processor,
        {"pixel_values": Input((BATCH, 3, *sides), pixels=pixels)},
        {"pixel_values": process(Image.new("RGB", (64, 64)))["pixel_values"]},
        [{"kind": "decode_image"}, *(_geometry(trials, longest) or unknown)],
        lambda path: load_image(Image.open(path)),
        process,
    )


def _output(processor: Any, image: Image.Image) -> Any:
    values = processor(image, return_tensors="pt")["pixel_values"][0]
    return values.permute(1, 2, 0).double().numpy()


def _scaling(processor: Any) -> Pixels:
    outputs = (_output(processor, Image.new("RGB", (64, 64), c)) for c in ("black", "white", "red"))
    black, white, red = (output[len(output) // 2, output.shape[1] // 2] for output in outputs)
    std = 255 / (white - black)
    mean = -black * std
    return Pixels(
        mean=mean.round(3).tolist(), std=std.round(3).tolist(), bgr=bool(red[0] == black[0])
    )


@dataclass(frozen=True)
class _Trial:
    """What the processor made of one image of noise. Images are RGB, with the channels last."""

    size: tuple[int, int]
    resized: Any
    filters: list[str | None]
    output: Any

    @classmethod
    def run(cls, processor: Any, size: tuple[int, int], pixels: Pixels) -> _Trial:
        noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        images, filters, resize = [noise], [], Image.Image.resize

        def watched(image: Image.Image, size: Any, resample: Any = 3, **others: Any) -> Image.Image:
            resized = resize(image, size, resample, **others)
            images.append(np.asarray(resized))
            filters.append(_FILTERS.get(resample))
            return resized

        with patch.object(Image.Image, "resize", watched):
            output = _output(processor, Image.fromarray(noise)) * pixels.std + pixels.mean
        return cls(size, images[-1], filters, output[..., ::-1] if pixels.bgr else output)

    @property
    def covers_a_square(self) -> bool:
        short = min(self.resized.shape[:2])
        return self.resized.shape[:2] == tuple(s * short // min(self.size) for s in self.size)

    def is_centre(self, rounding: str) -> bool:
        height, width, _ = self.output.shape
        spare = np.subtract(self.resized.shape[:2], (height, width))
        top, left = map(int, spare // 2 if rounding == "down" else (spare / 2).round())
        centre = self.resized[top : top + height, left : left + width]
        return centre.shape == self.output.shape and np.abs(centre - self.output).max() < 0.1


def _geometry(trials: list[_Trial], longest: int | None) -> list[Step] | None:
    """None unless it is one resize, and then perhaps a crop."""
    first = trials[0]
    roundings = [r for r in ("down", "half_even") if all(t.is_centre(r) for t in trials)]
    if len(first.filters) != 1 or not roundings:
        return None
    height, width, _ = first.resized.shape
    resize: Step = {"kind": "resize", "filter": first.filters[0], "height": height, "width": width}
    if any(trial.resized.shape != first.resized.shape for trial in trials):
        if not all(trial.covers_a_square for trial in trials):
            return None
        resize |= {"width": height, "fit": "cover", "rounding": "down"}
        if longest:
            sides = {"short": height, "longest": longest}
            resize = {"kind": "resize_short_side", "filter": first.filters[0], **sides}
    if all(trial.resized.shape == trial.output.shape for trial in trials):
        return [resize]
    height, width, _ = first.output.shape
    crop = {"kind": "crop", "height": height, "width": width, "rounding": roundings[0]}
    return [resize, crop] if trials[1].output.shape == first.output.shape else None

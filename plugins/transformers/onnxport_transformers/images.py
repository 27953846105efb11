"""An image processor as an input and steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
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
from onnxport_transformers.trials import Trial, choose_steps

Process = Callable[[Image.Image], Any]
_USUAL_SIZES = ((300, 413), (410, 300))
_UNUSUAL_SIZES = ((300, 407), (23, 36), (38, 21), (47, 333), (331, 50), (97, 97), (1101, 1500))
"""They are padded to a crop, meet a longest edge, and round each way."""
_TOLERANCE = 0.01
"""Of an image's 255 levels."""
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
        first, second = (_output(process, _noise(size, is_grey)) for size in _USUAL_SIZES)
    *sides, channels = first.shape
    if first.shape != second.shape:
        named = zip(("height", "width"), _TYPICAL_SIZE, strict=True)
        most = _sizes(processor, "size").get("longest_edge")
        sides = [Axis(n, min(s, most or s), min=_SHORTEST_SIDE, max=most) for n, s in named]
    decode = {"kind": "decode_image", "color": "grey" if is_grey else "rgb", "depth": "clip"}
    candidates = _candidates(processor, process, is_grey) if pixels else ()
    trials = list(_trials(process, pixels, is_grey)) if pixels else []
    return Preparation(
        processor,
        {"pixel_values": Input((BATCH, channels, *sides), pixels=pixels)},
        {"pixel_values": process(Image.new("RGB", (64, 64)))["pixel_values"]},
        choose_steps(processor, decode, candidates, trials, _TOLERANCE),
        _read,
        process,
    )


def _read(path: Path) -> Image.Image:
    return load_image(Image.open(path))


def _noise(size: tuple[int, int], is_grey: bool) -> Image.Image:
    shape = size if is_grey else (*size, 3)
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


def _output(process: Process, image: Image.Image) -> Any:
    """Return what the processor makes of the image, with the channels last."""
    return process(image)["pixel_values"][0].permute(1, 2, 0).double().numpy()


def _sizes(processor: Any, setting: str) -> dict[str, int]:
    sizes = getattr(processor, setting, None) or {}
    return {} if isinstance(sizes, int | list | tuple) else dict(sizes)


def _scaling(process: Process) -> Pixels | None:
    """Read the mean and the deviation off even images. Return None if the scaling is not linear."""
    colours = ("black", "white", "red", "#333333")
    outputs = [_output(process, Image.new("RGB", (64, 64), colour)) for colour in colours]
    # A processor may pad, so a place is taken where the image itself shows.
    contrast = np.abs(outputs[1] - outputs[0]).sum(-1)
    place = np.unravel_index(contrast.argmax(), contrast.shape)
    black, white, red, dark = (output[place] for output in outputs)
    with np.errstate(all="ignore"):
        std = 255 / (white - black)
        if not np.allclose((dark - black) * std, 0x33, atol=_TOLERANCE):
            return None
    mean, std = ([float(f"{value:.6g}") for value in values] for values in (-black * std, std))
    return Pixels(mean=mean, std=std, bgr=bool(red[0] == black[0]))


def _trials(process: Process, pixels: Pixels, is_grey: bool) -> Iterator[Trial]:
    """Yield images of noise, each with the processor's output as it was before the scaling."""
    for size in (*_USUAL_SIZES, *_UNUSUAL_SIZES):
        image = _noise(size, is_grey)
        with suppress(ValueError):  # Some processors round the side of a thin image to nothing.
            levels = _output(process, image)[None] * pixels.std + pixels.mean
            yield np.asarray(image), levels[..., ::-1] if pixels.bgr else levels


def _candidates(processor: Any, process: Process, is_grey: bool) -> Iterator[list[Step]]:
    """Yield each way to resize and crop that could give what the processor does with one image."""
    calls, resize = [], Image.Image.resize

    def watched(image: Image.Image, size: Any, resample: Any = 3, **others: Any) -> Image.Image:
        calls.append({"filter": _FILTERS.get(resample), "height": size[1], "width": size[0]})
        return resize(image, size, resample, **others)

    with patch.object(Image.Image, "resize", watched):
        height, width, _ = _output(process, _noise(_USUAL_SIZES[0], is_grey)).shape
    crop = {"kind": "crop", "height": height, "width": width}
    for resizing in _resizings(processor, calls[-1]) if calls else [[]]:
        yield resizing
        yield [*resizing, crop | {"rounding": "down", "odd_padding": "before"}]
        yield [*resizing, crop | {"rounding": "half_even"}]


def _resizings(processor: Any, seen: dict[str, Any]) -> Iterator[list[Step]]:
    """`seen` has the filter and the size to which a wide image was resized."""
    size, crop = _sizes(processor, "size"), _sizes(processor, "crop_size")
    stretch: Step = {"kind": "resize", **seen}
    yield [stretch]
    yield [stretch | {"width": seen["height"], "fit": "cover", "rounding": "down"}]
    if longest := size.get("longest_edge"):
        sides = {"short": size.get("shortest_edge") or seen["height"], "longest": longest}
        step = {"kind": "resize_short_side", "filter": seen["filter"], **sides}
        yield from ([step | {"multiple": multiple}] for multiple in (1, 16, 32))
    if size.get("height") and crop.get("height"):
        shares = {side: size[side] / crop[side] for side in ("height", "width")}
        yield [{"kind": "crop_share", **shares}, stretch]

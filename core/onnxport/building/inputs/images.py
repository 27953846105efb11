"""Reads an image file as a sample."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxport.building.inputs.pixels import PIXELS_ADVICE, prepared
from onnxport.building.inputs.plan import Plan, size_of
from onnxport.errors import InputError
from onnxport.spec import Array, Pixels

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".gif",
)


def read(path: Path, plan: Plan) -> Array:
    spec = plan.specs[0]
    is_in_list = len(spec.shape) == 3 and next(iter(plan.described.inputs)).endswith(".0")
    if len(plan.specs) > 1 or not (len(spec.shape) == 4 or is_in_list):
        raise InputError(
            f"The sample {path} is an image, and the model takes more than one image.",
            "Give --samples as .npy files, or .npz files with an array for each input.",
        )
    if (pixels := spec.pixels) is None:
        raise InputError(f"The sample {path} is an image, which must be prepared.", PIXELS_ADVICE)
    sizes = list(map(size_of, spec.shape))
    channels = sizes.pop(pixels.channel_axis)
    *batch, height, width = sizes
    image = _resized(_decoded(path, "L" if channels == 1 else "RGB"), (width, height), pixels)
    return prepared(np.asarray(image).reshape(*[1] * len(batch), height, width, -1), spec)


def _decoded(path: Path, mode: str) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
        except Image.DecompressionBombError as error:
            raise ValueError(str(error)) from error
    if image.mode.startswith("I;16"):  # 16 bits, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    return image.convert(mode)


def _resized(image: Image.Image, size: tuple[int, int], pixels: Pixels) -> Image.Image:
    method = Image.Resampling[pixels.interpolation.upper()]
    if pixels.resize == "crop":
        return ImageOps.fit(image, size, method, bleed=(1 - pixels.crop_share) / 2)
    if pixels.resize == "pad":
        mean = np.broadcast_to(pixels.mean, len(image.getbands())).tolist()
        rgb = mean[::-1] if pixels.bgr else mean
        return ImageOps.pad(image, size, method, color=tuple(map(round, rgb)), centering=(0, 0))
    return image.resize(size, method)

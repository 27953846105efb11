"""Parses shapes, dtypes, `--dynamic` and `--pixels` as users type them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxport.errors import InputError, did_you_mean
from onnxport.spec import Axis, Sizes

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_NICKNAMES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "complex": "complex64",
}
_PIXEL_WORDS: dict[str, dict[str, Any]] = {
    "imagenet": {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)},
    "0..255": {"mean": (0.0,), "std": (1.0,)},
    "0..1": {"mean": (0.0,), "std": (255.0,)},
    "-1..1": {"mean": (127.5,), "std": (127.5,)},
    "bgr": {"bgr": True},
    **{word: {"resize": word} for word in ("stretch", "crop", "pad", "letterbox")},
    **{word: {"interpolation": word} for word in ("bilinear", "bicubic")},
}
_DYNAMIC = re.compile(
    r"(?:(?P<input>[^:=,]+):)?(?P<axis>-?\w{1,99}(?:\.\w+)*)"
    r"(?:=(?P<name>[A-Za-z_]\w*(?:\.\w+)*))?"
    r"(?:,(?P<min>\d{0,12})\.\.(?P<max>\d{0,12}))?(?:,multiple=(?P<multiple>[1-9]\d{0,11}))?",
    re.ASCII,
)


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `1x3x224x224`, `1,3,224,224` or `[1, 3, 224, 224]`. `[]` is a scalar."""
    if text.strip() in ("[]", "()"):
        return ()
    parts = re.split(r"\s*[xX,\u00d7]\s*|\s+", text.strip().strip("[]()").strip().rstrip(","))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
        raise InputError(f"{text!r} is not a shape.", "Write positive sizes, like 1x3x224x224.")
    return tuple(map(int, parts))


def parse_dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _NICKNAMES.get(name, name)
    if name not in DTYPES:
        raise InputError(
            f"{text!r} is not a dtype that a tensor can have.",
            f"{did_you_mean(name, DTYPES)}Choose from {', '.join(DTYPES)}.",
        )
    return name


@dataclass(frozen=True)
class Dynamic:
    """One `--dynamic` value."""

    input: str | None
    axis: int | str
    name: str | None
    limits: dict[str, int]


def parse_dynamic(text: str) -> Dynamic:
    match = _DYNAMIC.fullmatch(text.replace(" ", ""))
    if not match:
        raise InputError(
            f"--dynamic {text} cannot be read.",
            "Write [INPUT:]AXIS[=NAME][,MIN..MAX][,multiple=N], like 2=height,32..1024.",
        )
    axis = int(match["axis"]) if match["axis"].lstrip("-").isdigit() else match["axis"]
    limits = {key: int(match[key]) for key in ("min", "max", "multiple") if match[key]}
    return Dynamic(match["input"], axis, match["name"], limits)


def format_dynamic(axis: Axis) -> str:
    multiple = f",multiple={axis.multiple}" if axis.multiple > 1 else ""
    return f"{axis.name},{axis.min}..{axis.max or ''}{multiple}"


def parse_pixels(words: Sequence[str]) -> dict[str, Any]:
    """Return the fields of `Pixels` that `--pixels` sets."""
    fields: dict[str, Any] = {}
    for word in " ".join(words).lower().split():
        fields |= _PIXEL_WORDS.get(word) or _pixel_numbers(word)
    if fields.get("std") and 0 < max(fields["std"]) < 1:
        raise InputError("--pixels takes mean and std out of 255.", "Multiply both by 255.")
    return fields


def _pixel_numbers(word: str) -> dict[str, Any]:
    key, _, text = word.partition("=")
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) in (1, 3) and all(map(math.isfinite, numbers)):
        if key == "mean" or (key == "std" and min(numbers) > 0):
            return {key: numbers}
        if key == "crop" and 0.1 <= numbers[0] <= 1:
            return {"resize": key, "crop_share": numbers[0]}
    raise InputError(
        f"--pixels {word} cannot be read.",
        f"Choose from {', '.join(_PIXEL_WORDS)}, mean=R,G,B, std=R,G,B and crop=0.875.",
    )


def format_sizes(sizes: Sizes, unlike: Sizes | None = None) -> str:
    """Format sizes as "batch=3, height=64", without those that are the same in `unlike`."""
    changed = [name for name in sizes if unlike is None or sizes[name] != unlike[name]]
    return ", ".join(f"{name}={sizes[name]}" for name in changed)

"""Shapes, dtypes and dynamic axes as users type them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from onnxport.errors import InputError, did_you_mean
from onnxport.spec import Axis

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
_DYNAMIC = re.compile(
    r"(?:(?P<input>[^:=,]+):)?(?P<axis>-?\w+)(?:=(?P<name>[A-Za-z_]\w*))?"
    r"(?:,(?P<min>\d*)\.\.(?P<max>\d*))?(?:,multiple=(?P<multiple>[1-9]\d*))?",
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

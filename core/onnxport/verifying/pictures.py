"""Draws image-shaped outputs for the HTML report: the model's, the file's and their difference."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxport.comparing.scale import distance, magnitude
from onnxport.errors import OnnxportError
from onnxport.probing.prober import Probe
from onnxport.result import Picture
from onnxport.runtimes.protocol import InferenceFailed, active
from onnxport.spec import Array
from onnxport.verifying.check import FileCheck

_MAX_PICTURES = 4
_SIDE = 256


def draw_outputs(check: FileCheck, path: Path) -> list[Picture]:
    """Draw the outputs of the file at `path`: the one that was checked, or its approximation."""

    def interest(probe: Probe) -> tuple[bool, bool, bool, float]:
        verdict = check.verdicts[probe]
        return not verdict.passed, bool(probe.sample), probe.is_usual, verdict.error or 0

    if (probe := max(check.verdicts, key=interest, default=None)) is None:
        return []
    try:
        with active(check.runtime, path) as runtime:
            actual = runtime.infer(check.inputs_for(probe))
    except (OnnxportError, InferenceFailed):
        return []
    outputs = zip(check.comparison.names, probe.expected, actual, strict=False)
    images = [
        (n, want, got) for n, want, got in outputs if want.shape == got.shape and _is_image(want)
    ]
    return [_picture(f"{n} on {probe.label}", want, got) for n, want, got in images[:_MAX_PICTURES]]


def _is_image(output: Array) -> bool:
    least = 4 if output.ndim > 3 else 16
    return output.ndim > 2 and output.size > 0 and min(_channels_first(output).shape[-2:]) >= least


def _channels_first(output: Array) -> Array:
    return np.moveaxis(output, 3, 1) if output.ndim == 4 and output.shape[3] in (1, 3) else output


def _picture(title: str, expected: Array, actual: Array) -> Picture:
    """Draw the two-dimensional slice that has the largest difference."""
    expected, actual = _channels_first(expected), _channels_first(actual)
    gap = distance(expected, actual)
    plane = tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)[:-2]))
    wanted, got = (
        np.nan_to_num(a[plane].astype(float), posinf=0, neginf=0) for a in (expected, actual)
    )
    low, high, largest = wanted.min(), wanted.max(), magnitude(gap[plane])
    images = {
        f"the model, {low:.3g} to {high:.3g}": _png(wanted, low, high),
        "the file, on the same scale": _png(got, low, high),
        f"the difference, 0 to {largest:.2g}": _png(gap[plane], 0, largest, is_heat=True),
    }
    return Picture(f"{title}, plane {list(plane)}", images)


def _png(values: Array, low: float, high: float, is_heat: bool = False) -> bytes:
    shares = np.clip((values - low) / (high - low or 1), 0, 1)
    image = Image.fromarray((shares * 255).astype(np.uint8))
    image = ImageOps.contain(image, (_SIDE, _SIDE), Image.Resampling.NEAREST)
    if is_heat:
        image = ImageOps.colorize(image, black="#14102b", mid="#d9432f", white="#fff3a8")
    image.save(stream := io.BytesIO(), "png")
    return stream.getvalue()

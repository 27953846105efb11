"""Draws image-shaped outputs for the HTML report: the model's, the file's and their difference."""

from __future__ import annotations

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnxport._support import context
from onnxport.comparing.scale import distance, magnitude
from onnxport.options import is_html
from onnxport.runtimes.onnx_runtime import Session
from onnxport.spec import Array
from onnxport.verifying.check import Check

_MOST = 4
_SIDE = 256


def draw(check: Check, path: Path) -> None:
    """On the probe that failed, or else a sample, or else the one with the largest error."""
    record, report = context.current(), check.evidence.subject.options.report
    if not record or not report or not is_html(report) or not check.verdicts:
        return
    probe = max(
        check.verdicts,
        key=lambda p: (
            not (v := check.verdicts[p]).passed,
            bool(p.sample),
            not p.extreme,
            v.error or 0,
        ),
    )
    actual: list[Array] = []
    with suppress(Exception):  # a file that does not run has nothing to show
        actual = Session(path, check.runtime).run(check.feed(probe))
    for info, wanted, got in zip(check.evidence.outputs, probe.expected, actual, strict=False):
        if wanted.shape == got.shape and _is_image(wanted) and len(record.pictures) < _MOST:
            record.pictures.append(_picture(f"{info.name} on {probe.label}", wanted, got))


def _is_image(output: Array) -> bool:
    least = 4 if output.ndim > 3 else 16
    return output.ndim > 2 and output.size > 0 and min(_channels_first(output).shape[-2:]) >= least


def _channels_first(output: Array) -> Array:
    return np.moveaxis(output, 3, 1) if output.ndim == 4 and output.shape[3] in (1, 3) else output


def _picture(title: str, expected: Array, actual: Array) -> context.Picture:
    """Of the plane with the largest difference."""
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
    return context.Picture(f"{title}, plane {list(plane)}", images)


def _png(values: Array, low: float, high: float, is_heat: bool = False) -> bytes:
    shares = np.clip((values - low) / (high - low or 1), 0, 1)
    image = Image.fromarray((shares * 255).astype(np.uint8))
    image = ImageOps.contain(image, (_SIDE, _SIDE), Image.Resampling.NEAREST)
    if is_heat:
        image = ImageOps.colorize(image, black="#14102b", mid="#d9432f", white="#fff3a8")
    image.save(stream := io.BytesIO(), "png")
    return stream.getvalue()

"""Writes raw files for a check of the answers, where no real ones are at hand.

They have colour, fine detail, motion and uneven sizes, so that a wrong order, filter, frame or
axis shows.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxport._runner import pipeline
from onnxport.spec import Array

_FRAMES = 45
_TEXTS = (
    "The old bridge over the river in Prague is",
    "translate English to German: Marie Curie's café opens at 9:30, doesn't it?",
    "A short one",
)
MOST_TEXTS = len(_TEXTS) + 1
"""The most texts that are generated, including the pair of `write_pair`."""


def write_raw_files(decoder: Mapping[str, Any], folder: Path) -> bool:
    """Write files for `decoder`, which is the first step. Return False if none can be made."""
    folder.mkdir(parents=True, exist_ok=True)
    kind, channels = decoder["kind"], decoder.get("channels", 3)
    if kind == "read_text":
        for number, text in enumerate(_TEXTS, 1):
            (folder / f"text-{number}.txt").write_text(text, encoding="utf-8")
    elif kind == "decode_audio":
        # Steps that read a sound window by window also get one that needs a second window.
        longer = round(1.2 * decoder.get("window", 0) / decoder["rate"], 1)
        for seconds in filter(None, (1.3, 2.1, longer)):
            write_sound(folder / f"{seconds}.wav", seconds, decoder["rate"])
    elif kind == "decode_video":
        write_video(folder / "clip.avi")
    elif kind == "decode_grid" and (decoder["rank"] == 3 or channels not in (1, 3)):
        write_volume(folder / "scan.nii.gz", (37, 30, 21)[: decoder["rank"]], channels)
    elif kind in ("decode_image", "decode_grid"):
        for name, size in (("wide.png", (63, 203)), ("tall.jpg", (150, 97))):
            Image.fromarray(picture(*size)).convert("L" if channels == 1 else "RGB").save(
                folder / name
            )
    return any(folder.iterdir())


def write_pair(steps: pipeline.Pipeline, folder: Path) -> None:
    """Write a pair of texts, if the steps are a classifier's."""
    if steps.takes_text and steps.steps[-1].kind == "classify":
        (folder / "pair.jsonl").write_text(json.dumps(["Which river is in Prague?", _TEXTS[0]]))


def picture(height: int, width: int, seed: int = 0) -> Array:
    """Return an RGB image of smooth patches of colour with fine noise."""
    rng = np.random.default_rng(seed)
    patches = Image.fromarray(
        rng.integers(0, 216, (height // 12 + 1, width // 12 + 1, 3), np.uint8)
    )
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.BILINEAR))
    return smooth + rng.integers(0, 40, smooth.shape, np.uint8)


def write_video(path: Path, height: int = 72, width: int = 98, frames: int = _FRAMES) -> None:
    cv2, scene = import_module("cv2"), picture(height, width + 3 * frames)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (width, height))
    for frame in range(frames):
        video.write(np.ascontiguousarray(scene[:, 3 * frame : 3 * frame + width]))
    video.release()


def write_sound(path: Path, seconds: float, rate: int) -> None:
    """Write a voice-like hum that rises and swells, over a little noise."""
    times = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (110 * times + 30 * times**2)
    voice = sum(np.sin(n * phase) * np.sin(n * times * 1.7) ** 2 / n for n in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    import_module("soundfile").write(path, 0.3 * voice * np.sin(9 * times) ** 2 + noise, rate)


def write_volume(path: Path, size: tuple[int, ...], channels: int = 1) -> None:
    """Write a NIfTI scan with swapped, reversed and unevenly spaced axes and a border of zeros."""
    rng = np.random.default_rng(0)
    coarse = rng.uniform(-200, 400, (*(length // 5 + 1 for length in size), channels))
    values = coarse[np.ix_(*(np.arange(length) // 5 for length in size))]
    values = (values + rng.normal(0, 30, values.shape)).astype(np.int16)
    values[:2] = 0
    affine = np.array([[0, -1.13, 0, 9], [0.87, 0, 0, -4], [0, 0, 2.31, 1], [0, 0, 0, 1]])
    nibabel = import_module("nibabel")
    nibabel.save(nibabel.Nifti1Image(values.squeeze(), affine), path)

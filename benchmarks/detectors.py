"""Exports torchvision's detectors from the command line, and judges each file on photographs.

usage: detectors.py [NAME...] [--batch]

It exits with 1 if a detector is refused or its file is wrong. docs/figures.md has the method.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import detector_models
import numpy as np
import onnxruntime
import torch
from PIL import Image
from skimage import data

COMMAND = (
    "-m onnxport run --plugin generic --weights weights.pt --input 1x3x200x240 "
    "--dynamic 2=height,128..700 --dynamic 3=width,128..700 --samples photos"
)
SAMPLES = ("astronaut", "coffee", "chelsea")
HELD_OUT = ("rocket", "immunohistochemistry", "hubble_deep_field", "retina")
PHOTOGRAPHS = 20
PIXELS, SCORE, MASK = 0.1, 1e-3, 1e-2
"""How far a box's corner, its score and an element of its mask may be off."""
TIED_SHARE = 0.05
"""The share of the detections that may differ, since near ties change the selection."""


def as_batch(photograph: np.ndarray, height: int, width: int) -> torch.Tensor:
    resized = np.array(Image.fromarray(photograph).resize((width, height)))
    return torch.from_numpy(resized).permute(2, 0, 1)[None].float().div(255).contiguous()


def detections(model: torch.nn.Module, path: Path, batch: int) -> Iterator[tuple[dict, dict]]:
    """Yields the model's and the file's for each image, at sizes that the export never saw."""
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    for first in range(0, PHOTOGRAPHS, batch):
        size = rng.integers(128, 700, 2).tolist()
        names = (HELD_OUT[number % len(HELD_OUT)] for number in range(first, first + batch))
        images = torch.cat([as_batch(getattr(data, name)(), *size) for name in names])
        outputs = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        ends = outputs.pop().cumsum()[:-1] if batch > 1 else []
        by_image = zip(*(np.split(output, ends) for output in outputs), strict=True)
        for wanted, got in zip(model(images), by_image, strict=True):
            yield {k: v.numpy() for k, v in wanted.items()}, dict(zip(wanted, got, strict=True))


def count_matches(model: torch.nn.Module, path: Path, batch: int) -> Counter[str]:
    counts = Counter()
    for wanted, got in detections(model, path, batch):
        counts["detections"] += max(len(wanted["boxes"]), len(got["boxes"]))
        for row in range(len(wanted["boxes"])):
            same = got["labels"] == wanted["labels"][row]
            same &= np.abs(got["boxes"] - wanted["boxes"][row]).max(1, initial=0) <= PIXELS
            same &= np.abs(got["scores"] - wanted["scores"][row]) <= SCORE
            if "masks" in wanted:
                same &= np.abs(got["masks"] - wanted["masks"][row]).max((1, 2, 3)) <= MASK
            counts["matched"] += bool(same.any())
    return counts


def measure(name: str, folder: Path, has_free_batch: bool) -> tuple[bool, str]:
    """Whether the file is right, and the rest of the table's row."""
    photographs = {sample: getattr(data, sample)() for sample in SAMPLES}
    batch = torch.cat([as_batch(photograph, 200, 240) for photograph in photographs.values()])
    model = detector_models.made_to_detect(getattr(detector_models, name), batch)
    torch.save(model.state_dict(), folder / "weights.pt")
    (folder / "photos").mkdir()
    for sample, photograph in photographs.items():
        Image.fromarray(photograph).save(folder / "photos" / f"{sample}.png")

    command = [sys.executable, *COMMAND.split(), "--model", f"{detector_models.__file__}:{name}"]
    command += ["--dynamic", "0=batch,1..8"] if has_free_batch else ["--static"]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return False, f"refused | {seconds:.0f} s |"
    counts = count_matches(model, folder / "model.onnx", 4 if has_free_batch else 1)
    is_right = counts["matched"] > (1 - TIED_SHARE) * counts["detections"]
    return is_right, f"verified | {seconds:.0f} s | {counts['matched']} of {counts['detections']}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(detector_models.NAMES)}")
    parser.add_argument("--batch", action="store_true", help="leave it free, and judge at 4")
    arguments = parser.parse_args()
    names = arguments.names or detector_models.NAMES
    if unknown := set(names) - set(detector_models.NAMES):
        parser.error(f"There is no detector {unknown.pop()}.")
    torch.set_grad_enabled(False)
    print("| Detector | Verdict | Time | Detections that match |\n|---|---|---|---|")
    verdicts = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            is_right, row = measure(name, Path(folder), arguments.batch)
        print(f"| {name} | {row} |", flush=True)
        verdicts.append(is_right)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())

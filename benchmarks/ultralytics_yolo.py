"""Times onnxport beside Ultralytics: the export, and images a second from a file to its boxes.

    python benchmarks/ultralytics_yolo.py best.pt photos/

Each export is a whole command, imports included. The rates are those of the median round, with the
ways taking turns and each model loaded beforehand. Every way has the same threads.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import onnxruntime
import torch

import onnxport_runner
from onnxport_ultralytics.framework import import_ultralytics

THEIR_EXPORT = """
import sys, torch
from onnxport_ultralytics.framework import import_ultralytics
import_ultralytics()
from ultralytics import YOLO, utils
utils.NUM_THREADS = utils.torch_utils.NUM_THREADS = torch.get_num_threads()
YOLO(sys.argv[1]).export(format="onnx", imgsz=int(sys.argv[2]), dynamic=sys.argv[3] == "dynamic")
"""
Way = Callable[[list[str]], int]
"""Answers for each image, and returns the number of boxes."""


def export_all(weights: Path, folder: Path, imgsz: int, threads: int) -> dict[str, Path]:
    """Export with both, at any size and at a fixed one. Print the times, and return the files."""
    files = {}
    for kind in ("dynamic", "static"):
        ours, theirs = folder / f"ours-{kind}.onnx", folder / f"theirs-{kind}.pt"
        shutil.copy(weights, theirs)
        run = ["-m", "onnxport", "run", "--plugin", "ultralytics", "--weights", weights]
        run += ["--imgsz", imgsz, "-o", ours, *["--static"] * (kind == "static")]
        commands = {
            "onnxport": run,
            "onnxport --no-verify": [*run, "--no-verify", "-o", folder / "unverified.onnx"],
            "Ultralytics": ["-c", THEIR_EXPORT, theirs, imgsz, kind],
        }
        for name, command in commands.items():
            start = time.perf_counter()
            with patch.dict("os.environ", OMP_NUM_THREADS=str(threads)):
                done = subprocess.run([sys.executable, *map(str, command)], capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            print(
                f"{f'export, {kind}: {name}':<44}{time.perf_counter() - start:7.1f} s", flush=True
            )
        files |= {f"ours, {kind}": ours, f"theirs, {kind}": theirs.with_suffix(".onnx")}
    return files


def our_runner(path: Path, threads: int) -> Way:
    predictor = onnxport_runner.load(path, threads=threads)
    return lambda images: sum(len(answer["boxes"]) for answer in predictor.many(images))


def their_predict(path: Path, imgsz: int, threads: int, example: str) -> Way:
    from ultralytics import YOLO

    session, settings = onnxruntime.InferenceSession, onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    yolo = YOLO(path)

    def predict(images: list[str]) -> int:
        # A list would be one batch, padded to squares. A folder is read one by one, like this.
        results = (yolo.predict(file, imgsz=imgsz, device="cpu", verbose=False) for file in images)
        return sum(len(result) for (result,) in results)

    # The first call loads the model, and sets the threads to a number of its own.
    with patch("onnxruntime.InferenceSession", lambda file, _, **k: session(file, settings, **k)):
        predict([example])
    torch.set_num_threads(threads)
    return predict


def print_rates(ways: dict[str, Way], images: list[str], rounds: int) -> None:
    """Print each way's rate, also as a multiple of the first one's."""
    seconds, found = {name: [] for name in ways}, {}
    for way in ways.values():
        way(images[:8])
    for _ in range(rounds):
        for name, way in ways.items():
            start = time.perf_counter()
            found[name] = way(images)
            seconds[name].append(time.perf_counter() - start)
    rates = {name: len(images) / statistics.median(times) for name, times in seconds.items()}
    for name, rate in rates.items():
        ratio = rate / next(iter(rates.values()))
        print(f"{name:<44}{rate:7.1f} images/s  {ratio:5.2f}x  {found[name]} boxes")


def main(weights: Path, folder: Path, imgsz: int, threads: int, rounds: int, most: int) -> None:
    import_ultralytics()
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
    images = list(map(str, paths[:most]))
    print(f"{weights.name} at {imgsz} pixels, {len(images)} images, {threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        files = export_all(weights, Path(scratch), imgsz, threads)
        ways = {"predict, .pt": their_predict(weights, imgsz, threads, images[0])}
        for name in ("theirs, static", "theirs, dynamic", "ours, dynamic"):
            ways[f"predict, ONNX: {name}"] = their_predict(files[name], imgsz, threads, images[0])
        ways["onnxport's runner: ours, dynamic"] = our_runner(files["ours, dynamic"], threads)
        print_rates(ways, images, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="a detector's checkpoint that you trust")
    parser.add_argument("folder", type=Path, help="a folder of images")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--most", type=int, default=128, help="the most images to use")
    main(**vars(parser.parse_args()))

"""Converts YOLO11n to int8 and fp16 beside two peers, and judges the files against true labels.

The judge is Ultralytics' validation, on pictures that neither calibration nor the gate has seen.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnxruntime
import shapes

import onnxport
from onnxport._support.this_process import output_sent_to

SIDE, SAMPLES, CALIBRATION, JUDGED, CALLS = 640, 128, 32, 128, 40


def feed_of(picture: Path) -> dict[str, np.ndarray]:
    planes = cv2.imread(str(picture))[None, ..., ::-1].transpose(0, 3, 1, 2)
    return {"images": np.ascontiguousarray(planes, np.float32) / 255}


def by_onnxport(folder: Path, path: Path, **options) -> None:
    """From the checkpoint, with the export, its verification and the gate."""
    files = {"weights": folder / "model.pt", "samples": folder / "samples" / "images"}
    onnxport.run("ultralytics", imgsz=[SIDE], output=path, **files, **options)


def by_onnx_runtime(folder: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_static

    feeds = map(feed_of, sorted((folder / "calibration" / "images").iterdir()))
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    quantize_static(folder / "float32.onnx", path, reader)


def by_ultralytics(folder: Path, path: Path, **options) -> None:
    from ultralytics import YOLO

    options |= {"data": folder / "calibration.yaml"} if options else {}
    shutil.move(YOLO(folder / "model.pt").export(format="onnx", imgsz=SIDE, **options), path)


MAKERS = {
    "float32": by_onnxport,
    "int8": partial(by_onnxport, precision="int8"),
    "fp16": partial(by_onnxport, precision="fp16"),
    "quantize_static": by_onnx_runtime,
    "ultralytics-float32": by_ultralytics,
    "ultralytics-int8": partial(by_ultralytics, quantize=8),
}


def true_map(folder: Path, path: Path) -> float:
    from ultralytics import YOLO

    settings = {"imgsz": SIDE, "batch": 1, "workers": 0, "plots": False, "project": folder}
    return YOLO(path, task="detect").val(data=folder / "judged.yaml", **settings).box.map


def milliseconds(paths: list[Path], feed: dict[str, np.ndarray], threads: int) -> list[float]:
    """Return each file's median time for one picture. They take turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    times = [[] for _ in paths]
    for _ in range(CALLS):
        for session, taken in zip(sessions, times, strict=True):
            started = time.perf_counter()
            session.run(None, feed)
            taken.append(time.perf_counter() - started)
    return [1000 * statistics.median(taken) for taken in times]


def compare(folder: Path, weights: Path | None, makers: list[str]) -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    counts = {"samples": SAMPLES, "calibration": CALIBRATION, "judged": JUDGED}
    for seed, (name, count) in enumerate(counts.items(), 10):
        images = str(shapes.write_pictures(folder / name, [(SIDE, SIDE)] * count, seed=seed))
        data = {"train": images, "val": images, "names": shapes.NAMES}
        (folder / f"{name}.yaml").write_text(json.dumps(data))
    paths, seconds = [folder / f"{maker}.onnx" for maker in makers], []
    with output_sent_to():
        weights = weights or shapes.train("yolo11n.yaml", "detect", folder / "training")
        shutil.copy(weights, folder / "model.pt")
        for maker, path in zip(makers, paths, strict=True):
            started = time.perf_counter()
            MAKERS[maker](folder, path)
            seconds.append(time.perf_counter() - started)
        maps = [true_map(folder, path) for path in paths]
    feed = feed_of(folder / "judged" / "images" / "0000.jpg")
    one, every = (milliseconds(paths, feed, threads) for threads in (1, os.cpu_count()))
    print("| File | True mAP50-95 | ms on one thread | speed | on all | speed | MB | Made in |")
    for n, maker in enumerate(makers):
        times = " | ".join(f"{ms[n]:.1f} | {ms[0] / ms[n]:.2f}" for ms in (one, every))
        size = paths[n].stat().st_size / 1e6
        print(f"| {maker} | {maps[n]:.4f} | {times} | {size:.1f} | {seconds[n]:.0f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="a YOLO11n from shapes.py. Default: train one")
    parser.add_argument("--makers", nargs="+", choices=MAKERS, default=list(MAKERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        makers = list(dict.fromkeys(["float32", *arguments.makers]))
        compare(Path(folder), arguments.weights, makers)


if __name__ == "__main__":
    main()

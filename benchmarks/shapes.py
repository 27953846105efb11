"""Pictures of coloured shapes, and an Ultralytics model that is trained on them.

    python benchmarks/shapes.py yolo11n.yaml detect trained/

Random weights make a detector chaotic. This gives one that really finds things, with no download.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

NAMES = ["disc", "bar", "triangle"]
TRAINING_SIDE = 96


@dataclass(frozen=True)
class Shape:
    kind: int
    outline: np.ndarray
    frame: np.ndarray
    """The four corners of the turned rectangle around it."""


def scene(rng: np.random.Generator, height: int, width: int) -> tuple[np.ndarray, list[Shape]]:
    """Draw shapes of one range of sizes, so that a larger picture has more of them."""
    coarse = rng.integers(30, 130, (height // 32 + 2, width // 32 + 2, 3), np.uint8)
    picture, shapes = cv2.resize(coarse, (width, height)), []
    for _ in range(rng.integers(1, 4) + height * width // 24_000):
        kind, radius, angle = rng.integers(len(NAMES)), rng.uniform(9, 20), rng.uniform(0, np.pi)
        centre = rng.uniform(22, [width - 22, height - 22])
        turns = np.linspace(0, 2 * np.pi, 3 if NAMES[kind] == "triangle" else 24, endpoint=False)
        outline = np.stack([np.cos(turns), np.sin(turns)], 1)
        if NAMES[kind] == "bar":
            outline = np.array([[-1, -0.4], [1, -0.4], [1, 0.4], [-1, 0.4]])
        (left, top), (right, bottom) = outline.min(0), outline.max(0)
        frame = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        turn = radius * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        shapes.append(Shape(int(kind), outline @ turn + centre, frame @ turn + centre))
        color = rng.integers(0, 110, 3)
        color[kind] = rng.integers(170, 256)
        cv2.fillPoly(picture, [np.rint(shapes[-1].outline).astype(np.int32)], color.tolist())
    return np.clip(picture + rng.normal(0, 4, picture.shape), 0, 255).astype(np.uint8), shapes


def label_line(shape: Shape, task: str, size: np.ndarray) -> str:
    """Write a shape as YOLO's annotations do. Its keypoints are its centre and its top."""
    outline = shape.outline / size
    low, high = outline.min(0), outline.max(0)
    box = [*(low + high) / 2, *(high - low)]
    numbers = {
        "detect": box,
        "segment": outline.ravel(),
        "obb": (shape.frame / size).clip(0, 1).ravel(),
        "pose": [*box, *outline.mean(0), 2, *outline[outline[:, 1].argmin()], 2],
    }[task]
    return " ".join([str(shape.kind), *(f"{number:.6f}" for number in numbers)])


def write_pictures(
    folder: Path, sizes: list[tuple[int, int]], task: str = "detect", seed: int = 0
) -> Path:
    """Write a JPEG of each height and width into images/, and its annotations into labels/."""
    rng = np.random.default_rng(seed)
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (height, width) in enumerate(sizes):
        picture, shapes = scene(rng, height, width)
        cv2.imwrite(str(folder / "images" / f"{number:04}.jpg"), picture)
        lines = [label_line(shape, task, np.array([width, height])) for shape in shapes]
        (folder / "labels" / f"{number:04}.txt").write_text("\n".join(lines))
    return folder / "images"


def train(model: str, task: str, folder: Path, epochs: int = 14, start: Path | None = None) -> Path:
    """Train the model that an Ultralytics YAML names, and return its checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    from ultralytics import YOLO

    data, size = folder.absolute() / f"{task}-data", (TRAINING_SIDE, TRAINING_SIDE)
    settings = {
        "train": str(write_pictures(data / "train", [size] * 256, task, seed=1)),
        "val": str(write_pictures(data / "val", [size] * 32, task, seed=2)),
        "names": NAMES,
        "kpt_shape": [2, 3],
    }
    (data / "data.yaml").write_text(json.dumps(settings))
    yolo = YOLO(model, task=task)
    yolo.train(
        data=data / "data.yaml",
        pretrained=str(start) if start else False,
        project=data,
        **{"epochs": epochs, "imgsz": TRAINING_SIDE, "batch": 16, "nbs": 16, "workers": 0},
        **{"optimizer": "AdamW", "lr0": 0.003, "warmup_epochs": 0, "mosaic": 0, "scale": 0.2},
        **{"amp": False, "val": False, "plots": False, "cache": True, "exist_ok": True},
    )
    return Path(shutil.copy(yolo.trainer.last, folder / f"{Path(model).stem}.pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("task", choices=["detect", "segment", "pose", "obb"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--start", type=Path, help="a checkpoint whose backbone to start from")
    print(train(**vars(parser.parse_args())))

"""The CPU time of `onnxport.export` on a small model, beside one unchecked export by torch."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn

import onnxport
from onnxport._support.this_process import output_sent_to

ROUNDS = 9


def cpu_seconds() -> float:
    """With those of child processes, whether they have ended or not."""
    own = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in (own, *own.children(recursive=True)))


def cost_of(export: Callable[[], object]) -> float:
    before = cpu_seconds()
    with output_sent_to():
        export()
    return cpu_seconds() - before


def main() -> None:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, example = nn.Sequential(*layers, nn.Linear(8, 5)).eval(), torch.rand(2, 3, 32, 32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        by_torch = partial(torch.onnx.export, model, (example,), path)
        exports = {
            "onnxport": partial(onnxport.export, model, example, path),
            "dynamo": partial(by_torch, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
            "TorchScript": partial(by_torch, dynamo=False),
        }
        rounds = [[cost_of(export) for export in exports.values()] for _ in range(ROUNDS + 1)]
    print("| Export | CPU time from the second call on |\n|---|---|")
    for name, costs in zip(exports, zip(*rounds[1:], strict=True), strict=True):
        print(f"| {name} | {statistics.median(costs):.2f} s |")


if __name__ == "__main__":
    main()

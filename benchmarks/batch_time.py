"""Times one batch of ten small models beside ten separate runs, interleaved."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from export_time import seconds

NET = """
from torch import nn

def net():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
"""
ZOO = """
defaults: {plugin: generic, options: {model: "net.py:net", input: "images:1x3x64x64"}}
models: [{each: "*.pt", options: {weights: "{path}"}}]
"""
RUN = "-m onnxport run --plugin generic --model net.py:net --input images:1x3x64x64 --weights"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    exec(NET, code := {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.py").write_text(NET)
        (folder / "zoo.yaml").write_text(ZOO)
        for index in range(10):
            torch.save(code["net"]().state_dict(), folder / f"{index}.pt")
        lines = {
            "ten runs": [f"{RUN} {index}.pt" for index in range(10)],
            "one batch": ["-m onnxport batch zoo.yaml --force"],
            "with --jobs 2": ["-m onnxport batch zoo.yaml --force --jobs 2"],
            "all unchanged": ["-m onnxport batch zoo.yaml"],
        }
        times = [
            [sum(seconds(line, folder) for line in way) for way in lines.values()]
            for _ in range(rounds)
        ]
    medians = list(map(statistics.median, zip(*times, strict=True)))
    for way, median in zip(lines, medians, strict=True):
        print(f"| {way} | {median:.1f} s | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    main()

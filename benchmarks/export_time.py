"""Times onnxport beside its baselines, as whole processes, interleaved."""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import subjects
import torch

BASELINE = shlex.quote(str(Path(__file__).with_name("baselines.py").resolve()))
FASTREID = "-m onnxport run --plugin fastreid --config-file r50.yml --weights r50.pth"
TRANSFORMERS = "-m onnxport run --plugin transformers --model"
LANGUAGE_MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
MONAI = (
    "from monai.bundle import onnx_export; onnx_export('network_def', 'baseline.onnx', "
    "'spleen/models/model.pt', 'spleen/configs/metadata.json', 'spleen/configs/inference.json')"
)
# Each row: the work, Python's arguments for it and for its baseline.
ROWS = [
    ("FastReID R50, old recipe", FASTREID, f"{BASELINE} fastreid dynamo"),
    ("FastReID R50, dynamo=False", FASTREID, f"{BASELINE} fastreid torchscript"),
    (
        "Swin-T, verify=True",
        "-m onnxport run --plugin generic --model torchvision.models:swin_t --weights swin.pt "
        "--input images:1x3x224x224",
        f"{BASELINE} swin",
    ),
    ("Spleen UNet", "-m onnxport run --plugin monai --bundle spleen", f'-c "{MONAI}"'),
    *(
        (
            f"{name}, over --no-verify",
            f"{TRANSFORMERS} {name}",
            f"{TRANSFORMERS} {name} --no-verify",
        )
        for name in LANGUAGE_MODELS
    ),
    ("--help", "-m onnxport --help", "-c 'import typer'"),
    ("plugins", "-m onnxport plugins", "-c 'import typer'"),
]


def seconds(arguments: str, folder: Path) -> float:
    with (folder / "log").open("w+") as log:
        started = time.perf_counter()
        command = [sys.executable, *shlex.split(arguments)]
        if subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode:
            sys.exit(f"{arguments} failed:\n{(folder / 'log').read_text()[-2000:]}")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the rows' names")
    arguments = parser.parse_args()
    # MONAI's own export needs parts of TorchScript that the newest torch lacks.
    has_monai_baseline = hasattr(torch.jit, "interface")
    rows = [row for row in ROWS if arguments.only in row[0]]
    rows = [row for row in rows if has_monai_baseline or "UNet" not in row[0]]
    times: dict[str, list[float]] = {line: [] for row in rows for line in row[1:3]}
    with tempfile.TemporaryDirectory() as name:
        subjects.fastreid_r50(Path(name))
        subjects.swin_t(Path(name))
        if has_monai_baseline:
            subjects.spleen_bundle(Path(name))
        for _ in range(arguments.rounds):
            for line, taken in times.items():
                taken.append(seconds(line, Path(name)))
    print("| Work | onnxport | Baseline | Ratio |\n|---|---|---|---|")
    for work, line, baseline in rows:
        ours, theirs = statistics.median(times[line]), statistics.median(times[baseline])
        print(f"| {work} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()

"""The transformers plugin beside optimum-onnx and PyTorch: export time, size and speed.

optimum-onnx needs an older transformers, and so an environment of its own:

    VENV=optimum scripts/setup 'optimum-onnx[onnxruntime]' sentence-transformers
    python benchmarks/transformers_speed.py optimum
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKER = Path(__file__).resolve().with_name("transformers_inference.py")
# Each model, with the task by which optimum knows it.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "feature-extraction",
    "distilbert/distilgpt2": "text-generation-with-past",
    "google-t5/t5-small": "text2text-generation-with-past",
    "openai/whisper-tiny": "automatic-speech-recognition-with-past",
}


def seconds_of(command: list, folder: Path) -> float:
    started = time.perf_counter()
    with (folder / "log").open("w") as log:
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            sys.exit(f"{command} failed:\n{(folder / 'log').read_text()[-2000:]}")
    return time.perf_counter() - started


def megabytes(path: Path) -> float:
    """Of what inference needs. optimum also leaves the two decoders that it has merged."""
    files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
    spare = ("decoder_model.onnx", "decoder_with_past_model.onnx")
    return sum(file.stat().st_size for file in files if file.name not in spare) / 1e6


def compare(model: str, optimum: Path, rounds: int, folder: Path) -> None:
    ours, theirs = folder / "onnxport.onnx", folder / "optimum"
    exports = {
        "onnxport": [sys.executable, "-m", "onnxport", "run", "--plugin", "transformers"],
        "optimum": [optimum / "bin/optimum-cli", "export", "onnx", "--task", MODELS[model], theirs],
    }
    exports["onnxport"] += ["-o", ours]
    times, rates = {tool: [] for tool in exports}, {}
    for _ in range(rounds):
        for tool, command in exports.items():
            times[tool].append(seconds_of([*command, "--model", model], folder))
    ours = ours if ours.exists() else ours.with_suffix("")
    runs = {
        "onnxport": [sys.executable, WORKER, "onnxport", model, ours],
        "optimum": [optimum / "bin/python", WORKER, "optimum", model, theirs],
        "PyTorch": [sys.executable, WORKER, "pytorch", model, model],
    }
    for _ in range(rounds):
        for tool, command in runs.items():
            seconds_of([*command, folder / "rate"], folder)
            rates.setdefault(tool, []).append(json.loads((folder / "rate").read_text()))
    cells = [
        " / ".join(f"{statistics.median(taken):.0f}" for taken in times.values()),
        f"{megabytes(ours):.1f} / {megabytes(theirs):.1f}",
        " / ".join(f"{statistics.median(found):.0f}" for found in rates.values()),
    ]
    print(f"| {model} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimum", type=Path, help="the folder of its environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the models' names")
    arguments = parser.parse_args()
    print("| Model | Export, s | Size, MB | Sentences or tokens a second |\n" + "|---" * 4 + "|")
    for model in (name for name in MODELS if arguments.only in name):
        with tempfile.TemporaryDirectory() as folder:
            compare(model, arguments.optimum.absolute(), arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()

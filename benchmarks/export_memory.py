"""Peak memory of an export, with all child processes, on Linux.

It sums proportional set sizes, so a page that processes share counts once, and a mapped file
counts for as much of it as was read.

By default it measures widened ResNets above the imports, beside the old recipe. With --run it
measures any export of one file as a whole, and shows at which step the memory is held:

    python benchmarks/export_memory.py --weights-mb 328 --run --plugin transformers \\
        --model distilbert/distilgpt2 --precision int8
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import subjects

IMPORTS = "import time, onnx, onnxruntime, torchvision; time.sleep(1)"


def watch(arguments: list[str], log: Path, cwd: str) -> tuple[dict[str, list[int]], int]:
    """Run Python, and return the bytes of each process at the peak of each step, and the exit code.

    A step is the last line of progress, up to its first number.
    """
    peaks: dict[str, list[int]] = {}
    with log.open("w") as stream:
        process = psutil.Popen([sys.executable, *arguments], cwd=cwd, stdout=stream, stderr=stream)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                held = [member.memory_full_info().pss for member in family]
                lines = re.findall(r"^(.*)\.\.\.$", log.read_text(errors="replace"), re.MULTILINE)
                step = re.split(r" \(?\d|:", lines[-1])[0] if lines else "Starting"
                peaks[step] = max(peaks.get(step, []), held, key=sum)
            time.sleep(0.05)
    return peaks, process.returncode


def peak(arguments: list[str], folder: str) -> tuple[int, float]:
    """Return the most bytes seen, and the seconds taken."""
    started, log = time.perf_counter(), Path(folder, "log")
    peaks, code = watch(arguments, log, folder)
    if code:
        sys.exit(f"{arguments} failed:\n{log.read_text()[-2000:]}")
    return max(map(sum, peaks.values())), time.perf_counter() - started


def show_steps(options: list[str], weights_mb: float | None) -> None:
    """Print the peak of each step of `onnxport run`. One that misses its gate counts too."""
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "log"), Path(folder, "report.json")
        files = ["-o", f"{folder}/model.onnx", "--report", str(report)]
        peaks, code = watch(["-m", "onnxport", "run", *options, *files], log, ".")
        result = json.loads(report.read_text()) if report.exists() else {}
        size = (result.get("approximation") or {}).get("float32_bytes") or result.get("size_bytes")
        if not size:
            sys.exit(f"{options} failed:\n{log.read_text()[-2000:]}")
    size = weights_mb * 1e6 if weights_mb else size
    print("| Step | Peak | Times the weights | Each process, in MB |\n|---|---|---|---|")
    for step, held in [*peaks.items(), ("The whole run", max(peaks.values(), key=sum))]:
        each = " + ".join(f"{part / 1e6:.0f}" for part in held)
        print(f"| {step} | {sum(held) / 1e6:.0f} MB | {sum(held) / size:.1f} | {each} |")
    print(f"\nThe weights have {size / 1e6:.0f} MB in float32. The exit code was {code}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", nargs="*", type=int, default=[64, 272], help="of a ResNet-50")
    parser.add_argument("--no-baseline", action="store_true", help="it fails past 2 GB")
    parser.add_argument(
        "--weights-mb",
        type=float,
        help="for --run; by default the float32 file's size, which may hold tied weights twice",
    )
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="the options of `onnxport run`")
    arguments = parser.parse_args()
    if arguments.run:
        return show_steps(arguments.run, arguments.weights_mb)
    print(
        "| Weights | Tool | Peak above imports | Times the weights | Time |\n|---|---|---|---|---|"
    )
    for width in arguments.widths:
        with tempfile.TemporaryDirectory() as folder:
            # Elsewhere, or this process would share torch's pages with the one that is measured.
            write = (
                f"import pathlib, subjects; subjects.wide_resnet(pathlib.Path({folder!r}), {width})"
            )
            subprocess.run(
                [sys.executable, "-c", write], cwd=Path(subjects.__file__).parent, check=True
            )
            size = Path(folder, f"resnet{width}.pt").stat().st_size
            imports, _ = peak(["-c", IMPORTS], folder)
            tools = {
                "onnxport": "-m onnxport run --plugin generic --model torchvision.models:resnet50 "
                f"--arg width_per_group={width} --weights resnet{width}.pt "
                "--input images:1x3x224x224".split(),
                "old recipe": [
                    str(Path(__file__).with_name("baselines.py").resolve()),
                    "resnet",
                    str(width),
                ],
            }
            for tool, line in list(tools.items())[: 1 if arguments.no_baseline else 2]:
                most, seconds = peak(line, folder)
                above = most - imports
                print(
                    f"| {size / 1e6:.0f} MB | {tool} | {above / 1e6:.0f} MB | {above / size:.1f} "
                    f"| {seconds:.0f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

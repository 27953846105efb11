"""Peak memory of an export above its imports, with all child processes, on Linux.

It sums proportional set sizes, so a page that processes share counts once, and a mapped file
counts for as much of it as was read.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import subjects

IMPORTS = "import time, onnx, onnxruntime, torchvision; time.sleep(1)"


def peak(arguments: list[str], folder: str) -> tuple[int, float]:
    """The most bytes seen, and the seconds taken."""
    started, most = time.perf_counter(), 0
    with (Path(folder) / "log").open("w+") as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                most = max(most, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.03)
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{(Path(folder) / 'log').read_text()[-2000:]}")
    return most, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", nargs="*", type=int, default=[64, 272], help="of a ResNet-50")
    parser.add_argument("--no-baseline", action="store_true", help="it fails past 2 GB")
    arguments = parser.parse_args()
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

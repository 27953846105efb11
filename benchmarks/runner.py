"""Times the runner beside each framework's own inference, and weighs both installations.

usage: runner.py [NAME...] [--keep FOLDER]
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

# For each case: the runner's extra, and what the framework's inference needs.
INSTALLS = {
    "fastreid": ("image", "torchvision yacs termcolor tabulate"),
    "crnn": ("text", "mmocr mmdet mmcv-lite torchvision"),
    "dbnet": ("text", "mmocr mmdet mmcv-lite torchvision"),
    "tsm": ("video", "mmaction2 mmcv-lite torchvision"),
    "spleen": ("volume", "monai nibabel"),
}
SIDES = ("runner", "framework")


def answer_all(side: str, name: str) -> None:
    """The child process. It prints the clock after the first answer and after the last."""
    first, *others = sorted(map(str, Path(f"{name}-raw").iterdir()))
    if side == "runner":
        import onnxport_runner

        predict = onnxport_runner.load(f"{name}.onnx")
    else:
        import runner_frameworks

        predict = getattr(runner_frameworks, name)()
    predict(first)
    after_first = time.time()
    for answer in predict.many(others) if side == "runner" else map(predict, others):
        assert not isinstance(answer, Exception), answer
    print(after_first, (time.time() - after_first) / len(others))


def timed(side: str, name: str) -> tuple[float, float]:
    started = time.time()
    command = [sys.executable, __file__, name, "--side", side]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    after_first, per_file = map(float, done.stdout.splitlines()[-1].split())
    return after_first - started, per_file


def megabytes(requirements: list[str]) -> float:
    """Of these distributions and all that they need here, without torch's libraries for a GPU."""
    from packaging.requirements import Requirement

    sizes, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        # The full OpenCV stands in for the headless one, and is larger.
        name = wanted.name.lower().replace("_", "-").removesuffix("-headless")
        if name in sizes or name.startswith(("nvidia", "cuda", "triton")):
            continue
        with contextlib.suppress(metadata.PackageNotFoundError):
            found = metadata.distribution(name)
            files = [file for file in found.files or () if "cuda" not in file.name]
            sizes[name] = sum(file.size or 0 for file in files)
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            needs = map(Requirement, found.requires or ())
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
    return sum(sizes.values()) / 1e6


def export(name: str) -> None:
    import runner_cases

    import onnxport

    raw = Path(f"{name}-raw")
    plugin, options = getattr(runner_cases, name)(raw)
    result = onnxport.run(plugin, samples=min(raw.iterdir()), output=f"{name}.onnx", **options)
    assert result.answers and result.answers.checked, result.answers


def row(name: str, rounds: int) -> str:
    runs = [[timed(side, name) for side in SIDES] for _ in range(rounds)]
    cells = []
    for figure, unit, factor in ((0, "s", 1), (1, "ms", 1000)):
        own, other = (statistics.median(run[side][figure] for run in runs) for side in (0, 1))
        digits = 2 if unit == "s" else 0
        both = " / ".join(f"{seconds * factor:.{digits}f}" for seconds in (own, other))
        cells.append(f"{both} {unit} | {own / other:.2f}")
    extra, framework = INSTALLS[name]
    sizes = (megabytes([f"onnxport-runner[{extra}]"]), megabytes(framework.split()))
    return f"| {name} | {' | '.join(cells)} | {sizes[0]:.0f} / {sizes[1]:.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(INSTALLS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which the exports are reused")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return answer_all(arguments.side, *arguments.names)
    print("| Model | First answer | Ratio | Each further file | Ratio | Installed |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(arguments.keep or folder):
        for name in arguments.names or INSTALLS:
            if not Path(f"{name}.onnx").exists():
                export(name)
            if arguments.rounds:
                print(row(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

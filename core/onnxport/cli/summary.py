"""The closing summary, and errors."""

from __future__ import annotations

import itertools
import json
import traceback

from rich.console import Console
from rich.text import Text

from onnxport.errors import OnnxportError
from onnxport.report import failure_of
from onnxport.result import AxisInfo, Result, TensorInfo


def printable(text: str) -> str:
    """Names come from models and files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def show_result(result: Result, as_json: bool, quiet: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif not quiet:
        verdict = ("Verified", "bold green") if result.verified else ("Not verified", "bold yellow")
        console = Console(soft_wrap=True)
        console.print(Text.assemble(verdict, printable(f" {result.path}")))
        for label, text in _rows(result):
            console.print(Text.assemble((f"  {label:9}", "dim"), printable(text)))


def show_error(error: OnnxportError, as_json: bool, verbose: bool) -> None:
    if verbose:
        traceback.print_exception(error)
    console = Console(stderr=True, soft_wrap=True)
    console.print(Text.assemble(("Error: ", "bold red"), printable(str(error))))
    result = error.result or Result("", failure=failure_of(error))
    for notice in result.notices:
        console.print(Text.assemble(("Note: ", "dim"), printable(notice)))
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))


def _rows(result: Result) -> list[tuple[str, str]]:
    rows = [("input", _tensor(info)) for info in result.inputs]
    rows += [("output", _tensor(info)) for info in result.outputs]
    nodes = f"{result.nodes_after} nodes"
    if result.nodes_before is not None:
        nodes += f" ({result.nodes_before} as exported)"
    rows.append(("file", f"opset {result.opset}, {_size(result.size_bytes or 0)}, {nodes}"))
    if checked := result.verification:
        samples = sum(probe.label.startswith("sample") for probe in checked.probes)
        among = f", {samples} of them samples," if samples else ""
        rows.append(("checked", f"{len(checked.probes)} probes{among} in {checked.runtime}"))
        rows += [("axis", _axis(axis)) for axis in result.axes]
        ties = f"; {checked.ties} ties fell otherwise" if checked.ties else ""
        error = f"{checked.largest_absolute_error:.1e}, or {checked.largest_error:.1e}"
        rows.append(("error", f"at most {error} of how far the input moves the output{ties}"))
        rows += [(name, f"{score:.4f} on the samples") for name, score in checked.agreement.items()]
        rows += [("accepted", f"a value frozen at {line}") for line in checked.accepted_lines]
    if result.repairs:
        rows.append(("repairs", "; ".join(result.repairs)))
    rows += [("note", notice) for notice in result.notices]
    return [*rows, ("time", f"{result.seconds:.1f} s")]


def _tensor(info: TensorInfo) -> str:
    values = f", {info.range[0]:g} to {info.range[1]:g}" if info.range else ""
    return f"{info.name}: {info.dtype} [{', '.join(map(str, info.shape))}]{values}"


def _axis(axis: AxisInfo) -> str:
    limits = f"{axis.min} to {axis.max}" if axis.max else f"from {axis.min}"
    steps = f" in multiples of {axis.multiple}" if axis.multiple > 1 else ""
    rejected = (
        f"; the model rejects {_runs(axis.rejected_by_model)}" if axis.rejected_by_model else ""
    )
    return f"{axis.name} {limits}{steps}, tried at {_runs(axis.verified)}{rejected}"


def _runs(sizes: list[int]) -> str:
    """Consecutive sizes as `1-17`, and no more than a glance takes in."""
    groups = itertools.groupby(enumerate(sizes), lambda item: item[1] - item[0])
    runs = [[size for _, size in group] for _, group in groups]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ", ".join(words if len(words) <= 7 else [*words[:5], "...", words[-1]])


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"

"""A result in words, for the terminal and the HTML report."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace

from onnxport.errors import listing
from onnxport.graph.privacy import WITHHELD
from onnxport.result import (
    AnswerCheck,
    Approximation,
    AxisInfo,
    EndToEnd,
    PathInfo,
    ProbeKind,
    Result,
    StateInfo,
    TargetCheck,
    TensorInfo,
    Verification,
    WholeCheck,
)

VERDICTS = {
    "verified": "Verified",
    "unverified": "Not verified",
    "approximation": "Approximation",
    "rejected": "Rejected",
}
_MOST_ALIKE = 6
_FASTER = 1.1
"""A smaller gain is within the noise of a short timing."""


def printable(text: str) -> str:
    """Escape control characters, since names come from models and files."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Escape control characters and line breaks, with which a name could fake a summary line."""
    return printable(text).replace("\n", "\\n")


def summary_of(result: Result) -> str:
    """Return the summary as the command prints it, or what failed."""
    lines = [f"{VERDICTS[result.status]} {result.path or ''}".strip()]
    if result.failure:
        lines += filter(None, (result.failure.message, result.failure.fix))
    return printable(
        "\n".join([*lines, *(f"  {label:9}{text}" for label, text in rows_of(result))])
    )


def rows_of(result: Result) -> list[tuple[str, str]]:
    """Return the lines of a run's summary, each as a label and a text."""
    rows = [] if result.parts else _file_rows(result)
    for name, part in result.parts.items():
        rows += [("part", one_line(name)), *_file_rows(part)]
    rows += [("note", notice) for notice in result.notices]
    return [*rows, ("time", f"{result.seconds:.1f} s")]


def tensor_rows(label: str, infos: list[TensorInfo]) -> list[tuple[str, str]]:
    """Return a row for each tensor. Numbered ones that are alike, as in a cache, share one."""

    def kind(info: TensorInfo) -> tuple[object, ...]:
        return re.split(r"\d", info.name)[0], info.dtype, info.shape, info.range

    rows = []
    for _, alike in itertools.groupby(infos, kind):
        group = list(alike)
        if len(group) > _MOST_ALIKE:
            group = [replace(group[0], name=f"{group[0].name} to {group[-1].name}")]
        rows += [(label, tensor_text(info)) for info in group]
    return rows


def state_rows(state: list[StateInfo]) -> list[tuple[str, str]]:
    if not state:
        return []
    pairs = listing((f"{pair.output} as {pair.input}" for pair in state), limit=4)
    start = "the record's values" if any(pair.data for pair in state) else "zeros"
    held = dict.fromkeys(dim for pair in state for dim in pair.shape if isinstance(dim, str))
    same = f", and keep the size of {listing(held)}" if held else ""
    return [("state", one_line(f"start with {start}; then feed {pairs}{same}"))]


def _file_rows(result: Result) -> list[tuple[str, str]]:
    whole = result.end_to_end
    rows = tensor_rows("input", result.inputs) + optional_rows(
        whole.optional_inputs if whole else {}
    )
    rows += tensor_rows("output", result.outputs)
    rows += state_rows(result.state)
    nodes = f"{result.nodes_after} nodes"
    if result.nodes_before is not None:
        nodes += f" ({result.nodes_before} as exported)"
    if result.opset:
        size = f"{size_text(result.size_bytes)}, " if result.size_bytes else ""
        rows.append(("file", f"opset {result.opset}, {size}{nodes}"))
    rows += end_to_end_rows(whole, result.axes) if whole else []
    if result.verification:
        axes = whole.network_axes if whole else result.axes
        rows += verification_rows(result.verification, axes, result.approximation)
    if result.answers:
        rows.append(("answers", answers_text(result.answers, result.approximation)))
    rows += target_rows(result.targets, result.approximation)
    if result.repairs:
        rows.append(("repairs", "; ".join(result.repairs)))
    return rows


def optional_rows(defaults: dict[str, float]) -> list[tuple[str, str]]:
    words = listing(f"{name} ({value:.10g})" for name, value in defaults.items())
    return [("optional", one_line(words))] if defaults else []


def end_to_end_rows(whole: EndToEnd, axes: list[AxisInfo]) -> list[tuple[str, str]]:
    """Describe the checks of the whole file, and say that the later rows are about its network."""
    rows = [("whole", one_line(_whole_text(check))) for check in whole.checks]
    rows += [("axis", axis_text(axis)) for axis in axes if axis.verified]
    takes = listing(map(tensor_text, whole.network_inputs))
    called = ", in a Loop over the batch" if whole.in_turns else ""
    return [*rows, ("network", f"takes {takes}{called}. The checks below are of it alone")]


def _whole_text(check: WholeCheck) -> str:
    where = f"{check.target}: " if check.target else ""
    if not check.images:
        return f"{where}not run; the graph meets {check.runtime}"
    boxes = "" if check.detections is None else f", with {check.detections} boxes"
    pixels = "within one grey level" if check.grey_levels else "exact"
    copy = "; other thresholds on a copy that requires them" if where and boxes else ""
    return (
        f"{where}gives the steps' answers to {check.images} images{boxes}, in {check.runtime}; "
        f"resizing is {pixels}{copy}"
    )


def verification_rows(
    checked: Verification, axes: list[AxisInfo], approximation: Approximation | None
) -> list[tuple[str, str]]:
    samples = sum(probe.kind is ProbeKind.SAMPLE for probe in checked.probes)
    among = f", {samples} of them samples," if samples else ""
    exact = "the float32 graph, on " if approximation else ""
    count = "1 probe" if len(checked.probes) == 1 else f"{len(checked.probes)} probes"
    rows = [("checked", f"{exact}{count}{among} in {checked.runtime}")]
    rows += [("axis", axis_text(axis)) for axis in axes if axis.verified]
    relative = f"relative {checked.largest_error:.1e}, limit {checked.tolerance:g}"
    if checked.largest_error > checked.tolerance:
        relative += " plus the model's own rounding"
    ties = f"; {checked.ties} tied values were ordered differently" if checked.ties else ""
    aside = f"; {checked.set_aside} ill-conditioned values set aside" if checked.set_aside else ""
    rows.append(("error", f"max {checked.largest_absolute_error:.1e} ({relative}){ties}{aside}"))
    if calls := [sequence.calls for sequence in checked.sequences]:
        error = max(sequence.error for sequence in checked.sequences)
        runs = f"{len(calls)} sequences of up to {max(calls)}, on the file's own state"
        whose = "the float32 graph, in " if approximation else ""
        rows.append(("calls", f"{whose}{runs} (relative error {error:.1e})"))
    rows += [("paths", _paths_text(checked.paths))] if checked.paths else []
    rows += [("accepted", f"a value frozen at {line}") for line in checked.accepted_lines]
    if approximation and approximation.trials:
        return rows + _approximation_rows(approximation)
    return rows + [(name, f"{x:.4f} on the samples") for name, x in checked.agreement.items()]


def answers_text(check: AnswerCheck, approximation: Approximation | None) -> str:
    if not check.checked:
        return one_line(f"not checked: {check.not_checked}")
    among = f" of {check.raw_files}" if check.checked < check.raw_files else ""
    files = "raw file" if check.raw_files == 1 else "raw files"
    ties = f"; on {check.tied}, up to {check.tied_share:.2%} differs by ties" if check.tied else ""
    exact = "the float32 graph's, " if approximation else ""
    claim = f"{exact}checked against the framework's own on {check.checked}{among} {files}{ties}"
    claim += f", over {check.tokens} generated tokens" if check.tokens else ""
    return one_line(". ".join([claim, *(text.removesuffix(".") for text in check.caveats)]))


def target_rows(
    checks: list[TargetCheck], approximation: Approximation | None
) -> list[tuple[str, str]]:
    return [("target", one_line(_target_text(check, approximation))) for check in checks]


def _target_text(check: TargetCheck, approximation: Approximation | None) -> str:
    if check.verdict == "failed":
        return f"{check.target}: failed in {check.runtime}: {check.reason}"
    if check.verdict == "not run":
        return f"{check.target}: not run, as {check.reason}; the graph meets {check.runtime}"
    exact = "the float32 graph " if approximation else ""
    text = f"{check.target}: {exact}verified in {check.runtime}, on {check.probes} probes"
    text += f" (relative error {check.largest_error or 0:.1e})"
    if check.reason:
        text += f"; {check.reason}"
    if check.undecided:
        text += f"; on {check.undecided} more, the model's own rounding is too large to tell"
    if check.default_precision:
        error = check.default_precision_error
        outcome = "it fails" if error is None else f"that error is {error:.1e}"
        text += f"; at its default of {check.default_precision}, {outcome}"
    if check.gate:
        weakest = min(check.gate, key=lambda score: score.margin)
        text += f"; the gate gave {weakest}"
    if check.speed:
        text += f"; {_speed_text(check.speed)}"
    return text


def _paths_text(paths: list[PathInfo]) -> str:
    only_forced = [" and ".join(path.decisions) for path in paths if not path.taken_by]
    if not only_forced:
        return f"{len(paths)}, each taken by some probe"
    where = listing((f"({decisions})" for decisions in only_forced), limit=3)
    return one_line(f"{len(paths)}; no probe takes {where}, so that was checked by forcing it")


def _approximation_rows(found: Approximation) -> list[tuple[str, str]]:
    last, parts = found.trials[-1], [found.quantization, "symmetric" if found.symmetric else None]
    parts += [last.setting if found.quantization else None]
    parts += [f"{len(last.float_layers)} of {found.layers} layers kept in {found.kept_in}"]
    parts += [f"{len(found.out_of_range)} nodes out of its range" if found.out_of_range else None]
    parts += [f"{len(found.positions)} nodes that compute positions" if found.positions else None]
    kind = "generated inputs" if found.generated_samples else "held-out samples"
    rows = [(found.precision, ", ".join(filter(None, parts)))]
    size = f"{last.size_bytes / found.float32_bytes:.2f} of float32's size"
    size += f" ({size_text(found.float32_bytes)})"
    rows.append(("gain", f"{size}; {_speed_text(last.speed)}" if last.speed else size))
    for score in last.scores:
        over = "" if score.part else f", over {found.held_out_samples} {kind}"
        over = f", over {score.raw_files} held-out files" if score.raw_files else over
        if score.float32 is not None:
            over = f", over {score.raw_files} held-out examples; float32 has {score.float32:.4f}"
        spread = "; 95% interval {:.3f} to {:.3f}".format(*score.interval) if score.interval else ""
        required = f"{score.required:.4g}" if score.float32 else f"{score.required:g}"
        limit = f"; at most {required}" if score.at_most else f"; {required} required"
        if score.required or score.at_most:
            rows.append(("gate", one_line(f"{score}{over}{limit}{spread}")))
        if score.worst is not None:
            sample = "" if score.worst_sample in ("", WITHHELD) else f" ({score.worst_sample})"
            worst = f"{score.measure} {score.worst:.4f} on the worst sample{sample}"
            rows.append(("worst", one_line(worst)))
        if score.same_neighbour is not None:
            share = f"{score.same_neighbour:.1%} of the {kind}"
            rows.append(("nearest", f"{share} keep their nearest neighbour"))
    spans = [f"{name} {s[0]} to {s[-1]}" for name, s in found.compared_sizes.items() if s]
    if spans:
        rows.append(("sizes", one_line(f"the gate compared values at {', '.join(spans)}")))
    return rows


def _speed_text(speed: float) -> str:
    if speed < _FASTER:
        return f"no faster here ({speed:.2f} times float32's speed)"
    return f"{speed:.1f} times as fast as float32 here"


def tensor_text(info: TensorInfo) -> str:
    values = f", {info.range[0]:g} to {info.range[1]:g}" if info.range else ""
    return one_line(f"{info.name}: {info.dtype} [{', '.join(map(str, info.shape))}]{values}")


def axis_text(axis: AxisInfo) -> str:
    limits = f"{axis.min} to {axis.max}" if axis.max else f"from {axis.min}"
    steps = f" in multiples of {axis.multiple}" if axis.multiple > 1 else ""
    rejected = (
        f"; the model rejects {_runs(axis.rejected_by_model)}" if axis.rejected_by_model else ""
    )
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in axis.analysed]
    analysed = f"; analysed at {', '.join(spans)}" if spans else ""
    return f"{axis.name} {limits}{steps}, tried at {_runs(axis.verified)}{analysed}{rejected}"


def _runs(sizes: list[int]) -> str:
    """Write consecutive sizes as `1-17`, and shorten a long list."""
    groups = itertools.groupby(enumerate(sizes), lambda item: item[1] - item[0])
    runs = [[size for _, size in group] for _, group in groups]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ", ".join(words if len(words) <= 7 else [*words[:5], "...", words[-1]])


def size_text(count: int) -> str:
    if count >= 10**9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"

"""What a run found. `Result.to_dict()` is the format of `--report` and `--json`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: list[int | str]
    range: tuple[float, float] | None = None


@dataclass(frozen=True)
class AxisInfo:
    """The range of sizes that the file is verified for, and how the sizes in it were checked."""

    name: str
    min: int
    max: int | None
    multiple: int
    verified: list[int]
    """The sizes at which the file was run."""
    rejected_by_model: list[int]
    analysed: list[tuple[int, int]] = field(default_factory=list)
    """The first and last of each run of sizes at which its rounding or shapes were checked."""


class ProbeKind(StrEnum):
    VALUES = "values"
    """Random values at the example's size."""
    SIZE = "size"
    """Random values at another size."""
    SAMPLE = "sample"
    """A real input from the user."""
    EXTREME = "extreme"
    """Values far larger than usual, on which only gross errors count."""
    SPECIAL = "special"
    """Values that real data has and noise lacks, such as zeros, ties and padding."""


@dataclass(frozen=True)
class ProbeInfo:
    label: str
    sizes: dict[str, int]
    error: float | None
    """The largest error, as a fraction of how much the output varies across inputs.

    None if the outputs could not be compared.
    """
    passed: bool
    kind: ProbeKind = ProbeKind.VALUES


@dataclass(frozen=True)
class PathInfo:
    """One path through the branches that became If nodes, and how it was checked."""

    decisions: list[str]
    """The outcome of each branch on the path, such as "net.py:12 is true"."""
    taken_by: int
    """How many of the probes take it by themselves."""
    forced_on: int
    """On how many further inputs it was forced, in both the model and the file."""


@dataclass(frozen=True)
class StateInfo:
    """An input that takes what an output gave on the call before."""

    input: str
    output: str
    shape: list[int | str]
    """Of the first call's array. A name counts as 1: from the second call on, that axis has the
    size of the other inputs' axis of this name, which must then stay the same."""
    data: str = ""
    """Its little-endian bytes in base64. Empty for zeros."""


@dataclass(frozen=True)
class SequenceInfo:
    """Consecutive calls on which the file, fed its own state, agreed with the stateful model."""

    label: str
    calls: int
    error: float


@dataclass
class Verification:
    runtime: str
    tolerance: float
    probes: list[ProbeInfo] = field(default_factory=list)
    largest_error: float = 0.0
    largest_absolute_error: float = 0.0
    ties: int = 0
    agreement: dict[str, float] = field(default_factory=dict)
    """How well the file agrees with the model on the samples, in the task's own measure."""
    constant_outputs: list[str] = field(default_factory=list)
    unused_inputs: list[str] = field(default_factory=list)
    accepted_lines: list[str] = field(default_factory=list)
    set_aside: int = 0
    """How many elements were left out because rounding alone changes them in the model too."""
    caveats: list[str] = field(default_factory=list)
    """Each check that was weaker than usual or could not be made."""
    paths: list[PathInfo] = field(default_factory=list)
    sequences: list[SequenceInfo] = field(default_factory=list)


@dataclass(frozen=True)
class AnswerCheck:
    """How the answers of a file's steps were held to the framework's own inference."""

    checked: int = 0
    """On how many raw files the tensors and the answers agreed."""
    raw_files: int = 0
    tied: int = 0
    """On how many of those the answers differ by no more than rounding explains."""
    tied_share: float = 0.0
    """The largest share of one answer, such as of a mask's elements, that differs in that way."""
    caveats: list[str] = field(default_factory=list)
    """Each way in which the check says less than it seems to."""
    not_checked: str = ""
    """Why no answer was checked, if none was."""
    tokens: int = 0
    """How many generated tokens were compared."""


@dataclass(frozen=True)
class Score:
    output: str
    measure: str
    value: float
    required: float
    part: str = ""
    """What the figure is about, if not the whole output: some channels, or "the example"."""
    worst: float | None = None
    """The same figure on the sample that did worst."""
    worst_sample: str = ""
    same_neighbour: float | None = None
    """For embeddings, the share of samples whose nearest neighbour among the others stays."""
    raw_files: int | None = None
    """The number of raw files, if the figure is about the answers to whole files."""
    at_most: bool = False
    """Whether `required` is an upper limit, as for a perplexity."""
    interval: list[float] | None = None
    """The ends of the 95% interval of `value`, where that is known."""
    float32: float | None = None
    """The float32 file's figure, for a metric on labelled data. The interval is paired with it."""

    @property
    def margin(self) -> float:
        """How far the value is better than what is required. It is negative for a miss."""
        return self.required - self.value if self.at_most else self.value - self.required

    def __str__(self) -> str:
        part = f" ({self.part})" if self.part else ""
        return f"{self.measure} {self.value:.4f} on {self.output}{part}"


@dataclass(frozen=True)
class TargetCheck:
    """How the file did on one `--target`. With fp16 or int8, only `gate` is about that file."""

    target: str
    runtime: str
    """The runtime's name, version and device."""
    verdict: Literal["verified", "approximation", "not run", "failed"]
    """"not run" means that only the graph's operators and types were checked."""
    reason: str = ""
    """Why it failed or was not run, or else what was not checked."""
    probes: int = 0
    undecided: int = 0
    """On how many further probes the model's own rounding was too large to tell."""
    largest_error: float | None = None
    default_precision: str = ""
    """What the runtime computes in unless it is told otherwise, if that is not float32."""
    default_precision_error: float | None = None
    """The largest relative error at that precision. None if it fails there."""
    gate: list[Score] = field(default_factory=list)
    """The figures of the fp16 or int8 file on this target."""
    speed: float | None = None
    """The time of the float32 file on this target, over that of the fp16 or int8 file."""


@dataclass(frozen=True)
class Trial:
    setting: str
    float_layers: list[str]
    size_bytes: int
    scores: list[Score]
    passed: bool
    problem: str = ""
    speed: float | None = None
    """The time of the float32 file over this one's. It varies, so a file's record leaves it out."""
    is_held_out: bool = True
    """Whether the scores are from the held-out samples, and not from those that choose."""

    @property
    def weakest(self) -> Score:
        return min(self.scores, key=lambda score: score.margin)


@dataclass(frozen=True)
class Approximation:
    """How a file below float32 was found. If the run succeeded, it is the last trial."""

    precision: str
    quantization: str | None
    symmetric: bool
    runtime: str
    calibration_samples: int
    held_out_samples: int
    generated_samples: bool
    layers: int
    out_of_range: list[str]
    """The nodes that stay in float32 because fp16 cannot hold their values."""
    float32_bytes: int
    trials: list[Trial]
    positions: list[str] = field(default_factory=list)
    """The nodes that stay in float32 because they compute positions or indices."""
    compared_sizes: dict[str, list[int]] = field(default_factory=dict)
    """For each dynamic axis, the sizes at which the gate compared values."""
    passing_agreement: float | None = None
    """If no trial passed, a `--min-agreement` with which one was run again and did."""
    kept_in: str = "float32"
    """What the `float_layers` of each trial are held in. For int4 that is int8."""
    choosing_samples: int = 0
    """How many samples chose among the trials. With 0, the held-out ones did."""


@dataclass(frozen=True)
class WholeCheck:
    """How an end-to-end file agreed, in one runtime, with the steps around its network."""

    runtime: str
    images: int
    detections: int | None
    """How many were compared. None if the model is no detector."""
    grey_levels: int
    """By how much a resized pixel differed from the steps' own, at most. It is 0 or 1."""
    target: str = ""


@dataclass(frozen=True)
class EndToEnd:
    """A file that holds its steps. All other checks of the result are about the network in it."""

    network_inputs: list[TensorInfo]
    network_axes: list[AxisInfo]
    optional_inputs: dict[str, float]
    """With their defaults."""
    in_turns: bool
    """Whether the network is called in a Loop, and not on the whole batch."""
    checks: list[WholeCheck]


@dataclass(frozen=True)
class LayerError:
    name: str
    error: float | None
    """The error over the layer's largest value. None if the file has no tensor of its shape."""
    diverges: bool


@dataclass
class Failure:
    kind: str
    message: str
    fix: str
    stage: str | None = None
    safe_dynamic: list[str] = field(default_factory=list)
    inputs_file: Path | None = None
    layers: list[LayerError] = field(default_factory=list)


@dataclass(repr=False)
class Result:
    """What a run or a verification found. It prints as the summary."""

    plugin: str
    path: Path | None = None
    verified: bool = False
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    axes: list[AxisInfo] = field(default_factory=list)
    opset: int | None = None
    exporter: str | None = None
    repairs: list[str] = field(default_factory=list)
    size_bytes: int | None = None
    nodes_before: int | None = None
    nodes_after: int | None = None
    verification: Verification | None = None
    approximation: Approximation | None = None
    """Set for fp16 and int8. `verified` is then false, and `verification` is about float32."""
    notices: list[str] = field(default_factory=list)
    failure: Failure | None = None
    seconds: float = 0.0
    answers: AnswerCheck | None = None
    """The check against the framework's own inference. None for a file that records no steps."""
    targets: list[TargetCheck] = field(default_factory=list)
    parts: dict[str, Result] = field(default_factory=dict)
    """For a model of several, the result of each. `path` is then their folder."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options as the user gave them. The file's record withholds most of their text."""
    weights: dict[str, Any] = field(default_factory=dict)
    """Where the weights came from. The file's record withholds the names."""
    state: list[StateInfo] = field(default_factory=list)
    end_to_end: EndToEnd | None = None

    @property
    def status(self) -> str:
        if self.failure:
            return "rejected"
        if any(part.approximation for part in self.parts.values()):
            return "approximation"
        return (
            "approximation" if self.approximation else "verified" if self.verified else "unverified"
        )

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps({"format": FORMAT_VERSION, **asdict(self)}, default=str))

    def __repr__(self) -> str:
        from onnxport.report.text import summary_of

        return summary_of(self)

    def _repr_html_(self) -> str:
        from onnxport.report.page import render

        return render(self, (), is_page=False)


@dataclass(frozen=True)
class Picture:
    """For the HTML report: one output on one probe, as PNG files by their captions."""

    title: str
    images: dict[str, bytes]

"""What `onnxport eval` found, as values, as JSON, as a table and as a page."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.cells import cell_len

from onnxport.report.text import one_line, size_text

FORMAT_VERSION = 1
Interval = tuple[float, float]


@dataclass(frozen=True)
class ClassChange:
    name: str
    examples: int
    first: float
    value: float


@dataclass(frozen=True)
class Change:
    """An input that a file answers otherwise than the first does."""

    name: str
    truth: str
    first: str
    answer: str
    text: str = ""
    pictures: Sequence[bytes] = field(default=(), repr=False)
    """As JPEG: the input, or the input with each of the two answers."""


@dataclass(frozen=True)
class FileScore:
    """One file's figures. The differences, classes and changes are from the first file."""

    name: str
    metrics: Mapping[str, float]
    intervals: Mapping[str, Interval]
    size_bytes: int
    network_ms: float
    """The mean time of the network for one input."""
    total_ms: float
    """The same with the steps, such as decoding."""
    failures: int
    differences: Mapping[str, float] = field(default_factory=dict)
    difference_intervals: Mapping[str, Interval] = field(default_factory=dict)
    better: int = 0
    worse: int = 0
    """How many answers are worse than the first file's."""
    classes: Sequence[ClassChange] = ()
    """Those that lost most."""
    changes: Sequence[Change] = ()
    """Those that lost most."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The figures of some files on one set of labelled data. Intervals are 95%."""

    data: str
    description: str
    examples: int
    metric: str
    """The name of the task's usual one."""
    files: Sequence[FileScore]
    notices: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. A figure that is not finite is None."""
        found = {"format": FORMAT_VERSION, **asdict(self)}
        for change in (change for file in found["files"] for change in file["changes"]):
            del change["pictures"]
        return dict(json.loads(json.dumps(found), parse_constant=lambda _: None))

    def table(self) -> list[list[str]]:
        """Return a header and a row for each file, with the usual metric first."""
        name, others = self.metric, [name for name in self.files[0].metrics if name != self.metric]
        compared = ["difference", "95% interval"] if len(self.files) > 1 else []
        rows = [["", name, "95% interval", *compared, *others, "size", "ms/input"]]
        for file in self.files:
            difference = [""] * len(compared)
            if name in file.differences:
                interval = _interval(file.difference_intervals[name], "+")
                difference = [_figure(file.differences[name], "+"), interval]
            own = [
                one_line(file.name),
                _figure(file.metrics[name]),
                _interval(file.intervals[name]),
            ]
            rest = [_figure(file.metrics[other]) for other in others]
            rows.append(
                [*own, *difference, *rest, size_text(file.size_bytes), f"{file.network_ms:.2f}"]
            )
        return rows

    def __repr__(self) -> str:
        rows = self.table()
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = [one_line(f"{self.data}: {self.description}")]
        for name, *cells in rows:
            figures = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
            lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *figures]))
        return "\n".join([*lines, *(f"Note: {one_line(notice)}" for notice in self.notices)])

    def _repr_html_(self) -> str:
        return self.html(is_page=False)

    def html(self, is_page: bool = True) -> str:
        """Return the report, which needs no other file and no script."""
        from onnxport.report.templates import filled

        filters: dict[str, Any] = {"figure": _figure, "interval": _interval}
        return filled("evaluating/page.html", filters, found=self, is_page=is_page)


def _figure(value: float, sign: str = "") -> str:
    return "-" if math.isnan(value) else format(value, sign + (".4f" if abs(value) < 10 else ".2f"))


def _interval(ends: Interval, sign: str = "") -> str:
    return " to ".join(_figure(end, sign) for end in ends)

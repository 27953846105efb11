"""The report as one HTML page that needs no other file and no script, with its charts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from onnxport.report import text
from onnxport.report.templates import filled
from onnxport.result import Approximation, LayerError, Picture, Result

_LOWEST_POWER = -8
"""The error axis is logarithmic, from 1e-8 to 1."""
_LOWEST_SCORE = -1.0
"""R² has no lower bound. A worse score is drawn here, so that the ticks stay short."""
_NAME_CELLS = 64


def render(result: Result, pictures: Sequence[Picture], is_page: bool = True) -> str:
    """Return the report as a page, or as an element for another page such as a notebook."""
    layers, found = result.failure.layers if result.failure else [], result.approximation
    rows = text.rows_of(result)
    return filled(
        "report/page.html",
        {"size": text.size_text},
        result=result,
        verdict=text.VERDICTS[result.status],
        rows=[row for row in rows if row[0] not in ("input", "output")],
        by_layer=_chart_by_layer(layers) if layers else None,
        by_size=_chart_by_size(found) if found and found.trials else None,
        by_speed=_chart_by_speed(found) if found and found.trials else None,
        pictures=pictures,
        is_page=is_page,
    )


@dataclass(frozen=True)
class Mark:
    """A point of a chart. Positions are fractions of the plot, from 0 to 1."""

    x: float
    y: float
    label: str
    is_bad: bool


@dataclass(frozen=True)
class Callout:
    """A label above the plot, with a line down to its mark. There it can cover nothing."""

    mark: Mark
    text: str

    @property
    def cells(self) -> int:
        """The width of the text in a monospace font, in characters."""
        return cell_len(self.text)


@dataclass(frozen=True)
class Chart:
    marks: list[Mark]
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    callout: Callout | None
    limit: tuple[float, str] | None = None


def _chart_by_layer(layers: Sequence[LayerError]) -> Chart:
    """Chart the error of each layer, with a callout on the first that diverges."""

    def x_of(index: int) -> float:
        return (index + 0.5) / len(layers)

    def y_of(power: float) -> float:
        return 1 - power / _LOWEST_POWER

    marks, callout = [], None
    for index, layer in enumerate(layers):
        error = 1 if layer.error is None else min(max(layer.error, 10**_LOWEST_POWER), 1)
        figure = "no matching tensor in the file" if layer.error is None else f"{layer.error:.1e}"
        mark = Mark(x_of(index), y_of(math.log10(error)), f"{layer.name}: {figure}", layer.diverges)
        marks.append(mark)
        if layer.diverges and callout is None:
            callout = Callout(mark, f"{_shortened(layer.name)}: {figure}")
    ticks = range(0, len(layers), math.ceil(len(layers) / 10))
    return Chart(
        marks,
        "layers, in the order in which they finish",
        "relative error",
        [(x_of(index), str(index + 1)) for index in ticks],
        [(y_of(power), f"1e{power}" if power else "1") for power in range(_LOWEST_POWER, 1, 2)],
        callout,
    )


def _shortened(name: str) -> str:
    """Cut the middle out of a long name. Its end is what tells a layer from its neighbours."""
    name, half = text.one_line(name), _NAME_CELLS // 2
    if cell_len(name) <= _NAME_CELLS:
        return name
    return f"{set_cell_size(name, half)}…{set_cell_size(name[::-1], half - 1)[::-1]}"


def _chart_by_size(found: Approximation) -> Chart:
    places = [min(trial.size_bytes / found.float32_bytes, 1) for trial in found.trials]
    ticks = [(quarter / 4, f"{quarter / 4:.0%}") for quarter in range(5)]
    return _trade_off(found, places, "size, relative to the float32 file", ticks)


def _chart_by_speed(found: Approximation) -> Chart:
    """Chart agreement against speed. A trial on which the runtime failed is drawn at 0."""
    speeds = [trial.speed or 0 for trial in found.trials]
    step = math.ceil(max(*speeds, 1) / 2) / 2
    ticks = [(quarter / 4, f"{quarter * step:g}") for quarter in range(5)]
    places = [speed / (4 * step) for speed in speeds]
    return _trade_off(found, places, "speed, relative to the float32 file", ticks)


def _trade_off(
    found: Approximation, places: list[float], x_title: str, x_ticks: list[tuple[float, str]]
) -> Chart:
    """Chart each trial at its place, against the score on which the last trial did worst."""
    # Read backwards, so that the first of each kind stays. That is the one about a whole output.
    each = [{(s.output, s.measure): s for s in trial.scores[::-1]} for trial in found.trials]
    # The samples that choose may call for another measure than the held-out ones.
    last, lacking = each[-1], {key: sum(key not in own for own in each) for key in each[-1]}
    key = min(reversed(last), key=lambda key: (lacking[key], last[key].at_most, last[key].margin))
    score, values = last[key], {n: own[key].value for n, own in enumerate(each) if key in own}
    # The axis ends at 1 and starts 15% below the lowest value. Its length is a multiple of 0.004,
    # so that the quarters have three decimals.
    lowest = max(min(*values.values(), score.required), _LOWEST_SCORE)
    low = 1 - max(math.ceil((1 - lowest) * 1.15 * 250), 1) / 250

    def y_of(value: float) -> float:
        return (max(value, lowest) - low) / (1 - low)

    marks = [
        Mark(
            places[n],
            y_of(value),
            f"{value:.4f} with {len(found.trials[n].float_layers)} layers in {found.kept_in}",
            not found.trials[n].passed,
        )
        for n, value in values.items()
    ]
    return Chart(
        marks,
        x_title,
        score.measure,
        x_ticks,
        [(quarter / 4, f"{low + (1 - low) * quarter / 4:.3f}") for quarter in range(5)],
        Callout(marks[-1], marks[-1].label) if found.trials[-1].passed else None,
        (y_of(score.required), f"gate {score.required:g}"),
    )

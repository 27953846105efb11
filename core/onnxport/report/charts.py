"""Where the marks and ticks of the report's charts go, as shares of the plot from 0 to 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxport.result import Approximation, LayerError

_FLOOR = -8


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str
    is_bad: bool
    is_named: bool = False


@dataclass(frozen=True)
class Chart:
    marks: list[Mark]
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    limit: tuple[float, str] | None = None


def by_layer(layers: Sequence[LayerError]) -> Chart:
    first = next((layer for layer in layers if layer.diverges), None)

    def across(index: int) -> float:
        return (index + 0.5) / len(layers)

    marks = []
    for index, layer in enumerate(layers):
        error = 1 if layer.error is None else min(max(layer.error, 10**_FLOOR), 1)
        figure = "nothing like it in the file" if layer.error is None else f"{layer.error:.1e}"
        label, height = f"{layer.name}: {figure}", 1 - math.log10(error) / _FLOOR
        marks.append(Mark(across(index), height, label, layer.diverges, layer is first))
    return Chart(
        marks,
        "layers, in the order in which they finish",
        "error, as a share of the layer's values",
        [(across(i), str(i + 1)) for i in range(0, len(layers), -(-len(layers) // 10))],
        [(1 - power / _FLOOR, f"1e{power}" if power else "1") for power in range(_FLOOR, 1, 2)],
    )


def trade_off(found: Approximation) -> Chart:
    """By the score that held the last trial back most."""
    last = found.trials[-1]
    which, score = last.scores.index(last.weakest), last.weakest
    values = [trial.scores[which].value for trial in found.trials]
    low = 1 - max(math.ceil((1 - min(*values, score.required)) * 1.15 * 250), 1) / 250

    def height(value: float) -> float:
        return (value - low) / (1 - low)

    marks = [
        Mark(
            min(trial.size_bytes / found.float32_bytes, 1),
            height(value),
            f"{value:.4f} with {len(trial.float_layers)} layers in float32",
            not trial.passed,
            trial.passed,
        )
        for trial, value in zip(found.trials, values, strict=True)
    ]
    return Chart(
        marks,
        "size, as a share of the float32 file",
        score.measure,
        [(quarter / 4, f"{quarter / 4:.0%}") for quarter in range(5)],
        [(quarter / 4, f"{low + (1 - low) * quarter / 4:.3f}") for quarter in range(5)],
        (height(score.required), f"gate {score.required:g}"),
    )

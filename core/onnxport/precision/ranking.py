"""Ranks settings and layers by their error, and so orders the files that the search tries."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxport._support import context
from onnxport.precision.choices import Choices
from onnxport.precision.float_layers import Layer, growing_choices, nodes_of, spread
from onnxport.precision.source import Setting
from onnxport.precision.trials import TrialRun, TrialRunner
from onnxport.probing.prober import Probe

_RANKING_PROBES = 8
_MAX_SHARE_IN_FLOAT = 0.75
_WORTH_A_SLOWER_SETTING = 2
"""It must have so many times less loss. Otherwise layers in float32 gain as much, for less time."""


def candidates(
    runner: TrialRunner, choices: Choices, first: TrialRun, steps: int
) -> Iterator[tuple[Setting, list[Layer]]]:
    """Yield each setting to try after the first, with ever more layers that stay in float32.

    Settings and layers are ranked on the calibration samples, never on the held-out ones.
    """
    count, setting, settings = len(choices.layers), first.setting, choices.settings
    if steps and (slower := choices.slower_settings()):
        other = best_setting(runner, slower, [])
        losses = [runner.loss(each, frozenset(), 2 * _RANKING_PROBES) for each in (setting, other)]
        if losses[0] > _WORTH_A_SLOWER_SETTING * losses[1]:
            setting, settings, steps = other, slower, steps - 1
            yield setting, []
    if not (steps and (most := int(_MAX_SHARE_IN_FLOAT * count))):
        return
    losses = _losses(runner, setting, first.failed_probe, choices)
    growing = growing_choices(choices.blocks, losses, most)
    # The error of the worst layers hides what a setting does to the others, so choose again.
    # Most layers must stay converted for that, or those that a setting harms are left out too.
    few = min(math.ceil(count / 8) + 1, math.ceil(count / 3))
    hidden = max((kept for kept in growing if len(kept) <= few), key=len, default=[])
    best = best_setting(runner, settings, hidden)
    yield from ((best, kept) for kept in spread(growing, steps))


def best_setting(runner: TrialRunner, settings: list[Setting], kept: list[Layer]) -> Setting:
    """Return the fastest setting whose loss is within a tenth of the lowest."""
    losses = []
    for number, setting in enumerate(settings if len(settings) > 1 else (), 1):
        context.progress(f"Trying {setting.label} ({number} of {len(settings)})")
        losses.append(runner.loss(setting, nodes_of(kept), 2 * _RANKING_PROBES))
    good = (s for s, loss in zip(settings, losses, strict=False) if loss <= 1.1 * min(losses))
    return next(good, settings[0])


def _losses(
    runner: TrialRunner, setting: Setting, failed_probe: Probe | None, choices: Choices
) -> list[float]:
    """Return for each block the loss when it alone is converted."""
    every, losses = nodes_of(choices.layers), []
    for number, block in enumerate(choices.blocks, 1):
        context.progress(f"Ranking the layers by their error ({number} of {len(choices.blocks)})")
        kept = every - nodes_of(block.layers)
        losses.append(runner.loss(setting, kept, _RANKING_PROBES, failed_probe))
    return losses

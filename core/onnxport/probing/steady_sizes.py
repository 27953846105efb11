"""Finds the few sizes at which a number that seems constant comes out otherwise.

`int(height * (640 / height))` is 640 at most heights, and 639 at scattered others. A trace freezes
the 640, so the graph has no arithmetic left that `size_analysis` could look at. Instead the model
runs on shapes alone at each size, and the sizes at which a usually steady shape changes are probed.
"""

from __future__ import annotations

import itertools
import random

from onnxport._support import context
from onnxport._torch.fake import CannotFake
from onnxport.building.inputs.plan import multiples_between
from onnxport.probing.shape_runs import ShapeRun, ShapeRunner
from onnxport.probing.sizes import SizeSurvey

_OPERATOR_BUDGET = 10_000
"""For one axis, which is a few seconds."""
_MAX_PROBES = 3
_OPEN_END = 4
"""An axis without an upper bound is gone through up to this many times the example."""


def probe_unsteady_sizes(runner: ShapeRunner, survey: SizeSurvey, name: str) -> None:
    axis, base = survey.axes[name], survey.base
    last = axis.max or _OPEN_END * base[name]
    sizes = multiples_between(axis.min, last, survey.multiple_of(name))
    # The budget may not last for all sizes, and the first few alone would be a poor sample.
    shuffled = random.Random(0).sample(sizes, min(len(sizes), _OPERATOR_BUDGET))
    context.progress(f"Checking the model's shapes at every size of {name}")
    try:
        example = runner.at(base)
        usual_lengths = _lengths(example)
        checked = shuffled[: _OPERATOR_BUDGET // max(len(example.inner_shapes), 1)]
    except CannotFake:
        checked = []
    changed_at: dict[int, list[int]] = {}
    for size in checked:
        try:
            run = runner.at(base | {name: size})
        except Exception:  # The model rejects this size.
            continue
        for place, (one, other) in enumerate(itertools.zip_longest(usual_lengths, _lengths(run))):
            if one != other:
                changed_at.setdefault(place, []).append(size)
    # A length that changes at most sizes simply follows the axis.
    rare = [min(found) for found in changed_at.values() if len(found) < len(checked) / 2]
    for size in sorted(set(rare))[:_MAX_PROBES]:
        survey.probes.at(base | {name: size})
    if len(checked) < len(sizes):
        context.caveat(
            f"The model rounds a float that it computes from sizes. That was checked at "
            f"{len(checked)} of {len(sizes)} sizes of {name}."
        )


def _lengths(run: ShapeRun) -> list[int]:
    return [length for shape in run.inner_shapes for length in shape]

"""Works out which axes to narrow for a file that is wrong at some sizes, if narrowing can help.

Each axis is searched alone first. The ranges that this gives are then tried together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxport.building.inputs.syntax import format_sizes
from onnxport.probing.baseline import Baseline
from onnxport.spec import Axis
from onnxport.verifying.explain.safe_box import BoxSearch
from onnxport.verifying.explain.safe_range import AxisSearch
from onnxport.verifying.explain.size_trials import SizeTrials


@dataclass(frozen=True)
class SizeFault:
    narrowed: Sequence[Axis] = ()
    """The axes that need narrowing, each to a range around its traced size."""
    unexplained: Sequence[str] = ()
    """The axes for which no range can be trusted."""
    text: str = ""
    """What was seen on those."""


def find_size_fault(trials: SizeTrials, baseline: Baseline) -> SizeFault:
    # A model may take only multiples of its stride, and the sizes between would be wasted runs.
    strides = {info.name: info.multiple for info in baseline.axis_infos()}
    declared = baseline.survey.axes
    axes = {name: replace(axis, multiple=strides[name]) for name, axis in declared.items()}
    narrowed = dict(axes)
    for name, axis in axes.items():
        search = AxisSearch(trials, baseline, name)
        if all(search.outcomes().values()):
            continue
        if (safe := search.safe_range(axis)) is None:
            return SizeFault(unexplained=[name], text=search.describe())
        narrowed[name] = safe

    box = BoxSearch(trials, baseline.survey.base)
    if len(axes) > 1 and (wrong := box.wrong_sizes_in(narrowed)):
        # Each axis is right alone, as with a limit on the area. The box must then shrink.
        smaller = box.without(wrong, narrowed, axes)
        if smaller is None or box.wrong_sizes_in(smaller):
            moved = [name for name in axes if wrong[name] != baseline.survey.base[name]]
            where = format_sizes(wrong, unlike=baseline.survey.base)
            text = f"The wrong sizes are scattered, such as {where}. No range leaves them all out."
            return SizeFault(unexplained=moved, text=text)
        narrowed = smaller
    return SizeFault([axis for name, axis in narrowed.items() if axis != axes[name]])

"""Probes the declared ends of each axis, and finds where the model stops if that is earlier.

An end is run like any other size where that is affordable. To learn what it costs, the model first
runs on shapes alone. If it costs too much, those shapes are what the file is held to.
"""

from __future__ import annotations

from contextlib import suppress

from onnxport._support import context
from onnxport._torch.fake import CannotFake
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.errors import brief
from onnxport.probing.assumptions.analysis import Analyser
from onnxport.probing.budget import Priority
from onnxport.probing.prober import Prober, find_boundary
from onnxport.spec import Sizes

_SHARES_OF_AN_END = (4, 16, 64, 256, 1024)


def add_range_ends(prober: Prober, analyser: Analyser) -> None:
    ends = {}
    for name, axis in prober.axes.items():
        _notice_rejected_start(prober, name)
        if axis.max is None:
            continue
        step = prober.multiple_of(name)
        declared = axis.max // step * step
        context.progress(f"Probing the model at {name}={declared}")
        if corner := _corner_of_a_shared_limit(prober, name, declared):
            _add_end(prober, corner)
            _add_sizes_towards(prober, corner, name)
            continue
        ends[name] = _last_accepted(prober, name, declared, step)
        if ends[name] < declared:
            prober.end_axis_at(name, ends[name])
            reason = _rejection(prober, prober.base | {name: ends[name] + step})
            context.notice(
                f"The model itself stops at {name}={ends[name]}, so the recorded range ends "
                f"there and not at {axis.max}. Past it: {reason}"
            )
        _add_end(prober, prober.base | {name: ends[name]})
    if len(ends) > 1:
        _add_end(prober, prober.base | ends)


def _notice_rejected_start(prober: Prober, name: str) -> None:
    """Say so if the model rejects a declared start. One of 1 is the default, and claims little."""
    axis = prober.axes[name]
    start, smallest = nearest_allowed(axis, axis.min), prober.sizes_tried(name)[0]
    reason = prober.why_rejected(prober.base | {name: start})
    if axis.min != 1 and reason and start < smallest:
        context.notice(
            f"The model itself rejects {name}={start}, so the recorded range starts at "
            f"{smallest}: {reason}"
        )


def _corner_of_a_shared_limit(prober: Prober, name: str, end: int) -> Sizes | None:
    """Return the sizes at which this axis is at its end and the other lengths at their start.

    A cache, whose axis starts at 0, and the new tokens may count against one limit. Then each
    reaches its end only there. Return None for any other model.
    """
    lengths = {other: prober.axes[other] for other in prober.non_batch_axes}
    if name not in lengths or len(lengths) < 2 or all(axis.min for axis in lengths.values()):
        return None
    starts = {other: prober.sizes_tried(other)[0] for other in lengths}
    corner = prober.base | starts | {name: end}
    return None if _rejection(prober, corner) else corner


def _add_sizes_towards(prober: Prober, corner: Sizes, name: str) -> None:
    """Add the largest affordable size, since a few tokens say little of a range of thousands."""
    axis = prober.axes[name]
    for size in (nearest_allowed(axis, corner[name] / share) for share in _SHARES_OF_AN_END):
        if size <= prober.sizes_tried(name)[-1]:
            return
        with suppress(Exception):
            if prober.shapes_at(corner | {name: size}).cost <= Priority.BOUND.limit / 2:
                prober.at(corner | {name: size})


def _last_accepted(prober: Prober, name: str, end: int, step: int) -> int:
    """Find the largest size by bisection, which assumes that a model takes all up to some limit."""

    def accepts(steps: int) -> bool:
        return not _rejection(prober, prober.base | {name: steps * step})

    if accepts(end // step):
        return end
    largest_tried = max(size for size in prober.sizes_tried(name) if size <= end)
    return find_boundary(largest_tried // step, end // step, accepts)[0] * step


def _rejection(prober: Prober, sizes: Sizes) -> str:
    """Return the model's error at these sizes, or "" if it takes them or that cannot be told."""
    if not prober.affords(sizes, Priority.LIKELY):
        try:
            prober.shapes_at(sizes)
            return ""
        except CannotFake:
            if not prober.affords(sizes, Priority.REQUIRED):
                return ""
        except Exception as error:
            return brief(error, 160)
    return "" if prober.at(sizes) else prober.why_rejected(sizes)


def _add_end(prober: Prober, sizes: Sizes) -> None:
    """Add a probe at these sizes, or else their shapes."""
    if prober.affords(sizes, Priority.LIKELY) and prober.at(sizes):
        return
    try:
        run = prober.shapes_at(sizes)
    except CannotFake:
        if prober.affords(sizes, Priority.REQUIRED):
            prober.at(sizes)
        return
    except Exception:  # The model rejects these sizes.
        return
    is_run = run.cost <= Priority.BOUND.limit and prober.at(sizes)
    if not (is_run or prober.why_rejected(sizes)):
        prober.unrun_ends.append(run)

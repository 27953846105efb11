"""The mask of one detection as nodes, by the arithmetic of the runner's `detecting.masks`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxport.end_to_end.lowering import Batch
from onnxport.end_to_end.writer import count_of, padded
from onnxport.graph.builder import END, INT64, Expr


@dataclass(frozen=True)
class Patch:
    """The part of a mask outside which it is empty, in the pixels of the network's input."""

    values: Expr
    """0 and 1, in float32."""
    corner: Expr
    """Its left and its top."""


def from_prototypes(prototypes: Expr, row: Expr, size: Expr) -> Patch:
    """`row` is [1, values]: the box's corners, and the weight of each prototype."""
    graph, box = row.builder, row.sliced(1, 0, 4).reshaped(2, 2)
    box = box.where(box > 0, 0).at_most(size.to("f4")).op("Ceil").to(INT64)
    start, end = (box.sliced(0, n, n + 1).squeezed(0) for n in (0, 1))
    summed = row.sliced(1, 4, END) @ prototypes.reshaped(0, -1)
    values = summed.reshaped(prototypes.shape().sliced(0, 1, 3))
    for axis in (1, 0):
        first, length, fine = (_along(pair, axis) for pair in (start, end - start, size))
        cells = (graph.counting(length.at_least(1)) + first).to("f4")
        positions = (cells + 0.5) * (values.size(axis).to("f4") / fine.to("f4")) - 0.5
        values = _read_linear(values, axis, positions) * (length > 0).to("f4")
    return Patch((values > 0).to("f4"), start)


def from_plane(is_set: Expr) -> Patch:
    graph, values = is_set.builder, is_set.to("f4")
    starts = [graph.add("ArgMax", [values.highest(n).reshaped(-1)], INT64, axis=0) for n in (0, 1)]
    return Patch(values.sliced(1, starts[0], END).sliced(0, starts[1], END), graph.joined(starts))


def in_the_image(patch: Patch, batch: Batch) -> Expr:
    """Return the whole mask in the pixels of the image, as bytes."""
    values, before, after = padded(patch.values, [1, 1], [1, 1]), [], []
    shift = batch.offset - patch.corner.to("f4") + 1
    for axis in (0, 1):
        length, scale = _along(batch.original_size, axis), _along(batch.scale, axis)
        centres = (length.builder.counting(length).to("f4") + 0.5) * scale - 0.5
        last_cell = (length.to("f4") * scale).op("Round") - 1
        positions = centres.at_least(0).at_most(last_cell) + _along(shift, axis)
        first = count_of(positions < 0, 0).at_most(length - 1)
        end = count_of(positions < (values.size(axis) - 1).to("f4"), 0).at_least(first + 1)
        values = _read_linear(values, axis, positions.sliced(0, first, end))
        before.append(first)
        after.append(length - end)
    return padded((values > 0.5).to(np.uint8), before, after)


def _along(pair: Expr, axis: int) -> Expr:
    """Return the y of a pair for the first axis, and its x for the second."""
    return pair.sliced(0, 1 - axis, 2 - axis)


def _read_linear(values: Expr, axis: int, positions: Expr) -> Expr:
    last = values.size(axis) - 1
    positions = positions.at_least(0).at_most(last.to("f4"))
    below = positions.op("Floor")
    share = positions - below if axis else (positions - below).unsqueezed(1)
    low, high = (values.taken(axis, (below.to(INT64) + n).at_most(last)) for n in (0, 1))
    return low + (high - low) * share

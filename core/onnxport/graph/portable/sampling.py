"""Rules for the operators that read between a tensor's elements: GridSample and DeformConv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, attributes_of
from onnxport.graph.rules import Rule, each_node


def _samples_a_volume(facts: Facts, node: ir.Node) -> bool:
    return 5 in map(facts.rank, node.inputs) and "cubic" not in attributes_of(node).get("mode", "")


def _grid_sample(builder: Builder, node: ir.Node) -> Expr:
    settings, volume, grid = attributes_of(node), builder.input(0), builder.input(1)
    mode, padding = settings.get("mode", "linear"), settings.get("padding_mode", "zeros")
    is_aligned = bool(settings.get("align_corners", 0))
    sizes, points = [volume.size(axis) for axis in (2, 3, 4)], grid.reshaped(0, 1, -1, 3)
    places = []
    for axis, size in enumerate(sizes):
        # The grid lists the last axis first.
        unit, length = points.sliced(3, 2 - axis, 3 - axis).squeezed(3) + 1, size.to(grid.dtype)
        place = unit / 2 * (length - 1) if is_aligned else (unit * length - 1) / 2
        if padding == "reflection":
            place = _reflected(place, length - 1) if is_aligned else _reflected(place + 0.5, length)
            place = place if is_aligned else place - 0.5
        places.append(place if padding == "zeros" else place.at_least(0).at_most(length - 1))
    values = _read(volume.reshaped(0, 0, -1), sizes, places, mode == "nearest")
    return values.reshaped(0, 0, grid.shape().sliced(0, 1, 4))


def _reflected(place: Expr, span: Expr) -> Expr:
    """Fold a coordinate into the range from 0 to `span`."""
    period = span.at_least(1) * 2
    return (place - (place / period).op("Round") * period).op("Abs")


def _deform_conv(builder: Builder, node: ir.Node) -> Expr | None:
    """Read the image at each moved tap, and add the taps up with a convolution of size 1."""
    settings, (image, weight, offsets) = attributes_of(node), map(builder.input, range(3))
    shape = builder.facts.shape(weight.value) or []
    if len(shape) != 4 or None in shape:
        return None
    outputs, inputs, *kernel = (size or 0 for size in shape)
    groups, taps = settings.get("offset_group", 1), math.prod(kernel)
    strides, dilations = (settings.get(name, [1, 1]) for name in ("strides", "dilations"))
    rows, columns = offsets.size(2), offsets.size(3)
    # Each group of offsets is treated as a further image of the batch.
    moves, places = offsets.reshaped(-1, taps, 2, rows, columns), []
    for axis, (count, tap) in enumerate(zip((rows, columns), np.indices(kernel), strict=True)):
        first = tap.reshape(taps, 1, 1) * dilations[axis] - settings.get("pads", [0, 0])[axis]
        steps = (builder.counting(count) * strides[axis]).unsqueezed(1 - axis)
        unmoved = (builder.constant(first) + steps).to(image.dtype)
        places.append((moves.sliced(2, axis, axis + 1).squeezed(2) + unmoved).reshaped(0, 1, -1))
    sizes, channels = [image.size(2), image.size(3)], inputs * settings.get("group", 1)
    read = _read(image.reshaped(-1, channels // groups, sizes[0] * sizes[1]), sizes, places, False)
    if mask := builder.optional_input(4):
        read = read * mask.reshaped(-1, 1, rows * columns * taps)
    bias = [found] if (found := builder.optional_input(3)) else []
    return read.reshaped(-1, channels * taps, rows, columns).op(
        "Conv",
        weight.reshaped(outputs, inputs * taps, 1, 1),
        *bias,
        kernel_shape=[1, 1],
        group=settings.get("group", 1),
    )


def _read(flat: Expr, sizes: Sequence[Expr], places: Sequence[Expr], is_nearest: bool) -> Expr:
    """Interpolate at the places, with zeros outside, and return [batch, channels, points].

    `flat` is [batch, channels, elements], and each axis has its `places` as [batch, 1, points].
    """
    builder, terms = flat.builder, []
    shape = builder.joined([flat.size(0), flat.size(1), places[0].size(2)])
    choices = [_neighbours(*pair, is_nearest) for pair in zip(places, sizes, strict=True)]
    for (index, weight), *others in itertools.product(*choices):
        for (position, share), size in zip(others, sizes[1:], strict=True):
            index, weight = index * size + position, weight * share
        found = flat.op("GatherElements", index.op("Expand", shape), axis=2)
        terms.append(found * weight.to(flat.dtype))
    return reduce(add, terms)


def _neighbours(place: Expr, size: Expr, is_nearest: bool) -> list[tuple[Expr, Expr]]:
    """Return the index and the weight of each element beside a place. One outside weighs 0."""
    low = place.op("Round" if is_nearest else "Floor")
    one = place.builder.constant(1, place.dtype)
    weighted = [(low, one)] if is_nearest else [(low, low + 1 - place), (low + 1, place - low)]
    found = []
    for position, weight in weighted:
        inside = position.at_least(0).at_most(size.to(place.dtype) - 1)
        found.append((inside.to("int64"), weight.where((inside - position).op("Abs") < 0.5, 0)))
    return found


GRID_AS_GATHERS = Rule(
    "wrote a 5D GridSample as gathers", {"GridSample"}, each_node(_grid_sample), _samples_a_volume
)
DEFORMED_AS_GATHERS = Rule("wrote DeformConv as gathers", {"DeformConv"}, each_node(_deform_conv))

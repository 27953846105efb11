"""Measures a graph on the calibration samples, and foretells the values that it must hold.

In early layers a channel has about the same peak on every sample, so the samples tell its range. In
deep layers a channel answers to few things, and one that was quiet on all samples may be the
loudest on the next input. So the more the peaks vary between samples, the less a channel's own peak
is trusted over that of the whole tensor, and the more room is left above it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import constant, input_of, inputs_of, name_of, readers_of
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.rounding import Moments
from onnxport.precision.source import Source, observe
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Array, Feed

View = tuple[ir.Value, int | None]
"""A tensor and its axis of channels, counted from the end. None takes it as a whole."""
Bounds = dict[View, Array]
"""For each view, [2, channels]: the lowest and the highest value that each channel must hold."""

ACTIVATIONS = ("Relu", "Clip")
"""Runtimes leave these to the conversion that follows, so its range must end where they cut."""
_PATCHES = 3072
"""So many of each layer's input vectors are taken, over all samples."""
_QUIET = 0.02
"""Peaks below this share of the tensor's largest count as equal."""
_UNLIKE_SAMPLES = 3
"""Samples may be crops of only this many scenes, whose luck makes the channels seem to differ."""
_SILENT_SHARE = 0.3
"""Where peaks cannot be trusted, a silent channel is taken to reach this share of the largest."""
_HEADROOM = 0.5
"""The room above the largest value, if the logarithms of the peaks have a variance of 1 or more."""
_SHUT = -6.5
"""Below this a sigmoid in 8 bits is 0, and so is its SiLU."""


@dataclass
class Calibration:
    ends: dict[View, list[Array]] = field(default_factory=dict)
    """For each sample, [2, channels]: the lowest and highest value of each. They span 0."""
    elements: dict[ir.Value, int] = field(default_factory=dict)
    """The size of each tensor on the last sample."""
    moments: dict[ir.Node, Moments] = field(default_factory=dict)
    row_peaks: dict[ir.Node, list[Array]] = field(default_factory=dict)
    """The highest value of each vector that went into the moments."""

    def add(self, view: View, values: Array, other: Array | None = None) -> None:
        """`other` is added to the values before a ReLU.

        Where the sum is cut off, a summand need only go as low as the other goes high. The branch
        of a residual block often goes far lower, which would waste most of its steps.
        """
        tensor, axis = view
        others = tuple(n for n in range(-values.ndim, 0) if n != axis)
        is_trimmed = other is not None and other.shape == values.shape
        needed = np.maximum(values, -other) if other is not None and is_trimmed else values
        ends = np.stack([needed.min(others, initial=0), values.max(others, initial=0)])
        if not np.isfinite(ends).all():
            # A mask may hold infinities, which int8 saturates.
            return self.add(view, np.nan_to_num(values, nan=0, posinf=0, neginf=0))
        self.ends.setdefault(view, []).append(ends.reshape(2, -1))
        self.elements[tensor] = values.size


def calibrate(
    source: Source,
    views: Collection[View],
    layers: Collection[Weighted],
    feeds: Sequence[Feed],
    runtime: Runtime,
    nodes: Sequence[ir.Node] = (),
) -> Calibration:
    """Measure the views, and the inputs of the layers, in one pass over the feeds.

    `nodes` are to compute in int8 with fixed ranges.
    """
    found, rng = Calibration(), np.random.default_rng(0)
    summands, activated = _summands_before_relu(nodes), _before_activations(nodes, views)
    views = [view for view in views if view not in activated]
    for layer in layers:
        columns = layer.channels // layer.groups * layer.taps
        found.moments[layer.node] = Moments(layer.groups, columns)
    count, names = math.ceil(_PATCHES / len(feeds)), {name_of(value) for value, _ in views}
    for arrays in observe(source, names, feeds, runtime, "Calibrating"):
        for view in views:
            found.add(view, arrays[name_of(view[0])], arrays.get(summands.get(view[0], "")))
        for layer in layers:
            if (rows := layer.patches(arrays[name_of(layer.input)], count, rng)) is not None:
                found.moments[layer.node].add(rows)
                found.row_peaks.setdefault(layer.node, []).append(rows.max(1))
    for view, result in activated.items():
        found.ends[view], found.elements[view[0]] = found.ends[result], found.elements[result[0]]
    return found


def _summands_before_relu(nodes: Sequence[ir.Node]) -> dict[ir.Value, str]:
    """Return the tensors that are only added to another before a ReLU, with the other's name."""
    found = {}
    for node in nodes:
        if node.op_type == "Add" and goes_only_to_relu(node.outputs[0]):
            for value, other in itertools.permutations(inputs_of(node)):
                if only_reader(value) is node:
                    found[value] = name_of(other)
    return found


def _before_activations(nodes: Sequence[ir.Node], views: Collection[View]) -> dict[View, View]:
    """Return the views that only a ReLU reads, with that of its result.

    What it cuts off needs no room, so they need not be measured.
    """
    found, by_value = dict[View, View](), {view[0]: view for view in views}
    for node in reversed(nodes):
        read, made = by_value[inputs_of(node)[0]], by_value[node.outputs[0]]
        if node.op_type in ACTIVATIONS and only_reader(read[0]) is node and read[1] == made[1]:
            found[read] = found.get(made, made)
    return found


def expected_bounds(seen: Calibration, nodes: Sequence[ir.Node]) -> Bounds:
    """Return the bounds for inputs that calibration has not seen. `nodes` compute in int8."""
    bounds = {}
    for view, ends in seen.ends.items():
        lows, highs = np.stack(ends, 1)
        bounds[view] = np.stack([-_widened(-lows), _widened(highs)])
    views, activated = {view[0]: view for view in bounds}, _before_activations(nodes, bounds)
    for node in reversed(nodes):
        read, made = inputs_of(node)[0], node.outputs[0]
        output = bounds[views[made]]
        if node.op_type == "Clip" and (cap := constant(input_of(node, 2))) is not None:
            np.minimum(output, cap.clip(0), out=output)
        if views[read] in activated:
            bounds[views[read]] = output
        if product := silu_of(node):
            output[1] = 1
            if {*readers_of(read)} == {node, product} and not read.is_graph_output():
                bounds[views[read]] = np.maximum(bounds[views[read]], _SHUT)
    return bounds


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that needs a value, if there is just one and it is in the same graph."""
    readers = readers_of(value)
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].graph is value.graph else None


def goes_only_to_relu(value: ir.Value) -> bool:
    """Tell whether a ReLU alone reads a tensor, which is then only rounded behind that."""
    return (reader := only_reader(value)) is not None and reader.op_type == "Relu"


def silu_of(sigmoid: ir.Node) -> ir.Node | None:
    """Return the Mul of `x * sigmoid(x)`, if this node is the Sigmoid of one."""
    product = only_reader(sigmoid.outputs[0]) if sigmoid.op_type == "Sigmoid" else None
    is_silu = product and product.op_type == "Mul" and sigmoid.inputs[0] in product.inputs
    return product if is_silu else None


def _widened(peaks: Array) -> Array:
    """Foretell each channel's peak on one side of 0, from `peaks` of [samples, channels]."""
    if not (top := peaks.max()):
        return peaks.max(0)
    logs = _logarithms(peaks)
    of_samples = logs.var(0).mean()
    of_channels = max(logs.mean(0).var() - of_samples / _UNLIKE_SAMPLES, 0)
    trust = of_channels / (of_channels + of_samples + 1e-12)
    shares = np.maximum(peaks.max(0) / top, _SILENT_SHARE * (1 - trust))
    return top * shares**trust * (1 + _HEADROOM * min(of_samples, 1))


def unsteadiness(ends: Sequence[Array]) -> float:
    """Tell from 0 to 1 how much the highest values of a view's channels vary between samples."""
    peaks = np.stack(ends)[:, 1]
    return min(float(_logarithms(peaks).var(0).mean()), 1) if peaks.max() else 0.0


def _logarithms(peaks: Array) -> Array:
    logs: Array = np.log(np.maximum(peaks / peaks.max(), _QUIET))
    return logs - logs.mean(1, keepdims=True)

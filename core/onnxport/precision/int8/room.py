"""Widens the ranges in which a coarser step costs next to nothing.

In deep layers, most of the error on unseen inputs comes from a few peaks that are cut off. There
most values behind a ReLU are 0, which is exact at any step, so the rounding of the others is
drowned by that of the next layer's output.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import name_of
from onnxport.precision.int8.calibration import Calibration, only_reader, unsteadiness
from onnxport.precision.int8.weighted import Weighted

_AFFORDED = 0.5
"""The error that may be added to the next layer's output, as a share of that of its rounding."""
_MOST_ROOM = 2.0
"""A range grows by at most so many times its size, if its peaks are wholly unsteady."""


def add_spare_room(
    ranges: dict[str, tuple[float, float]],
    layers: Mapping[ir.Node, Weighted],
    nodes: Sequence[ir.Node],
    seen: Calibration,
) -> None:
    """Widen the result of each ReLU that one convolution reads. The graph must be equalized."""
    for node in reversed(nodes):
        value = node.outputs[0]
        reader = only_reader(value) if node.op_type == "Relu" else None
        layer = layers.get(reader) if reader else None
        if not (layer and layer.is_convolution and (moments := seen.moments[layer.node]).count):
            continue
        density = 1 - moments.zeros / (moments.count * moments.groups * moments.columns)
        gain = float(np.square(layer.matrices()).sum(2).mean())
        low, high = ranges[name_of(value)]
        own, drowning = density * gain * high**2, np.ptp(ranges[name_of(layer.node.outputs[0])])
        if own and (ends := seen.ends.get((value, layer.channel_axis))):
            afforded = math.sqrt(1 + _AFFORDED * drowning**2 / own)
            ranges[name_of(value)] = low, high * min(afforded, 1 + _MOST_ROOM * unsteadiness(ends))

"""One pass over the calibration samples, which measures all that static int8 needs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

from onnxport._support import context
from onnxport._support.dtypes import as_real
from onnxport.graph import interface, store
from onnxport.precision.int8.moments import Moments
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.source import Source
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array, Feed

_PATCHES = 3072
"""For each layer, over all samples."""

View = tuple[str, int | None]
"""A tensor's name and its axis of channels, counted from the end. None takes it as a whole."""


@dataclass
class Calibration:
    ends: dict[View, list[Array]] = field(default_factory=dict)
    """For each sample, [2, channels]: the lowest and highest value of each. They span 0."""
    elements: dict[str, int] = field(default_factory=dict)
    """By tensor, on the last sample."""
    moments: dict[str, Moments] = field(default_factory=dict)
    """By node."""

    def add(self, view: View, values: Array) -> None:
        name, axis = view
        others = tuple(n for n in range(-values.ndim, 0) if n != axis)
        ends = np.stack([values.min(others, initial=0), values.max(others, initial=0)])
        if not np.isfinite(ends).all():
            # A mask may hold infinities, which int8 saturates.
            return self.add(view, np.nan_to_num(values, nan=0, posinf=0, neginf=0))
        self.ends.setdefault(view, []).append(ends.reshape(2, -1))
        self.elements[name] = values.size


def calibrate(
    source: Source,
    views: Collection[View],
    layers: Collection[Weighted],
    feeds: Sequence[Feed],
    runtime: Runtime,
) -> Calibration:
    model, found, rng = source.copy(weights=False), Calibration(), np.random.default_rng(0)
    inputs = [info.name for info in interface.inputs_of(model)]
    made = sorted({name for name, _ in views} - set(inputs))
    del model.graph.output[:]
    for name in made:
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    for layer in layers:
        columns = layer.channels // layer.groups * layer.taps
        found.moments[layer.node.name] = Moments(layer.groups, columns)
    count = math.ceil(_PATCHES / len(feeds))
    with active(runtime, store.save(model, source.folder / "observed.onnx")):
        for number, feed in enumerate(feeds, 1):
            if number % 16 == 1:
                context.progress(f"Calibrating ({number} of {len(feeds)})")
            arrays = list(map(as_real, feed))
            values = dict(zip([*inputs, *made], [*arrays, *runtime.infer(arrays)], strict=True))
            for view in views:
                found.add(view, values[view[0]])
            for layer in layers:
                if (rows := layer.patches(values[layer.node.input[0]], count, rng)) is not None:
                    found.moments[layer.node.name].add(rows)
    return found

"""The values that each channel must be able to hold, on inputs that calibration has not seen.

In early layers a channel has about the same peak on every sample, so the samples tell its range. In
deep layers a channel answers to few things, and one that was quiet on all samples may be the
loudest on the next input. So the more the peaks vary between samples, the less a channel's own peak
is trusted over that of the whole tensor, and the more room is left above it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxport.graph.facts import GraphFacts, input_of
from onnxport.precision.int8.calibration import Calibration, View
from onnxport.spec import Array

Bounds = dict[View, Array]
"""[2, channels]: the lowest and the highest value of each."""
_QUIET = 0.02
"""Peaks below this share of the tensor's largest count as equal."""
_UNLIKE_SAMPLES = 3
"""Samples may be crops of only this many scenes, whose luck makes the channels seem to differ."""
_SILENT_SHARE = 0.3
"""Where peaks cannot be trusted, a silent channel is taken to reach this share of the largest."""
_HEADROOM = 0.5
"""The room above the largest value, if the logarithms of the peaks have a variance of 1 or more."""


def expected_bounds(
    seen: Calibration, nodes: Sequence[onnx.NodeProto], facts: GraphFacts
) -> Bounds:
    """`nodes` are those that compute in int8."""
    bounds = {}
    for view, ends in seen.ends.items():
        lows, highs = np.stack(ends, 1)
        bounds[view] = np.stack([-_widened(-lows), _widened(highs)])
    views = {view[0]: view for view in bounds}
    for node in reversed(nodes):
        output = bounds[views[node.output[0]]]
        if node.op_type == "Clip" and (cap := facts.constant(input_of(node, 2))) is not None:
            np.minimum(output, cap.clip(0), out=output)
        if not _is_read_only_by(node, node.input[0], facts):
            continue
        if node.op_type in ("Relu", "Clip") and views[node.input[0]][1] == views[node.output[0]][1]:
            # What the activation cuts off anyway needs no room.
            bounds[views[node.input[0]]] = output
    for node in nodes:
        if node.op_type == "Add" and _is_rectified(node, facts):
            _trim_summands(node, [bounds[views[name]] for name in node.input], facts)
    return bounds


def _widened(peaks: Array) -> Array:
    """`peaks` is [samples, channels]: how far each channel went on one side of 0."""
    if not (top := peaks.max()):
        return peaks.max(0)
    logs = np.log(np.maximum(peaks / top, _QUIET))
    logs -= logs.mean(1, keepdims=True)
    of_samples = logs.var(0).mean()
    of_channels = max(logs.mean(0).var() - of_samples / _UNLIKE_SAMPLES, 0)
    trust = of_channels / (of_channels + of_samples + 1e-12)
    shares = np.maximum(peaks.max(0) / top, _SILENT_SHARE * (1 - trust))
    return top * shares**trust * (1 + _HEADROOM * min(of_samples, 1))


def _trim_summands(node: onnx.NodeProto, summands: list[Array], facts: GraphFacts) -> None:
    """Before a ReLU, a summand need not go lower than the other one can make up for.

    The branch of a residual block often goes far lower, which would waste most of its steps.
    """
    for name, own, other in zip(node.input, summands, summands[::-1], strict=True):
        if _is_read_only_by(node, name, facts):
            np.maximum(own[0], -other[1] if own.shape == other.shape else -other.max(), out=own[0])


def _is_rectified(node: onnx.NodeProto, facts: GraphFacts) -> bool:
    readers = facts.readers.get(node.output[0], [])
    return any(r.op_type == "Relu" and _is_read_only_by(r, node.output[0], facts) for r in readers)


def _is_read_only_by(node: onnx.NodeProto, name: str, facts: GraphFacts) -> bool:
    return name not in facts.outputs and [r.name for r in facts.readers[name]] == [node.name]

"""Measures the inputs of the matrix products on samples, to make dynamic int8 more exact.

One step serves a whole input, and in a Transformer a few channels are ten times as large as the
rest. Dividing those by a scale, and multiplying their weights by it, makes the step finer and that
of the weights coarser, as in SmoothQuant (Xiao et al., 2022). Both errors can be foretold, so each
input gets the scales for which their sum is least.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import (
    Facts,
    inputs_of,
    is_stored,
    name_of,
    producer_of,
    readers_of,
    reads_values,
)
from onnxport.precision.int8.calibration import calibrate, only_reader
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.rounding import Moments
from onnxport.precision.source import Source
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Array, Feed

_QUANTILES = (0.5, 0.95)
"""Channels with a peak below such a quantile keep their size. A quiet one may be loud elsewhere."""
_POWERS = (0.35, 0.6, 0.8, 1.0)
_LEFT_BY_ROUNDING = 0.5
"""The share of the weights' error that compensated rounding leaves."""
_WORTH_A_MULTIPLICATION = 1.5
"""The error must fall so many times, unless a normalization can apply the scales for nothing."""
_FEWEST_FEEDS, _ENOUGH_VALUES = 16, 2**21
"""Large inputs have many tokens each, so a few of them show the channels."""


@dataclass(frozen=True)
class Measured:
    """What is known of the input of a matrix product."""

    layer: Weighted
    moments: Moments
    scales: Array
    """What each channel is to be divided by."""


def measure_products(
    source: Source, nodes: Collection[ir.Node], feeds: Sequence[Feed], runtime: Runtime
) -> dict[str, Measured]:
    """Measure those of the nodes whose input can take scales, and return them by their names."""
    if not feeds or not (readers := _by_input(source, nodes)):
        return {}
    size = max(sum(array.size for array in feeds[0]), 1)
    count = min(max(_ENOUGH_VALUES // size, _FEWEST_FEEDS), len(feeds))
    spread = [feeds[n] for n in np.linspace(0, len(feeds) - 1, count).astype(int)]
    firsts = [layers[0] for layers in readers.values()]
    seen = calibrate(source, [(value, -1) for value in readers], firsts, spread, runtime)
    found = {}
    for value, layers in readers.items():
        if (moments := seen.moments[layers[0].node]).count:
            is_free = scaling_norm(value, [layer.node for layer in layers]) is not None
            ends = np.stack(seen.ends[value, -1])
            scales = _best_scales(layers, ends, moments, 1 if is_free else _WORTH_A_MULTIPLICATION)
            found |= {name_of(layer.node): Measured(layer, moments, scales) for layer in layers}
    return found


def scaling_norm(value: ir.Value, products: Collection[ir.Node]) -> ir.Node | None:
    """Return the normalization that makes a value, if its weights can scale it for these alone."""
    norm = producer_of(value, "LayerNormalization")
    if norm is None or value is not norm.outputs[0] or value.is_graph_output():
        return None
    is_theirs = all(node in products or not reads_values(node) for node in readers_of(value))
    return norm if is_theirs and all(map(is_stored, inputs_of(norm)[1:])) else None


def _by_input(source: Source, nodes: Collection[ir.Node]) -> dict[ir.Value, list[Weighted]]:
    """Group the products by their input. They share its integers, so all or none take scales."""
    facts, groups = Facts(source.model), dict[ir.Value, list[Weighted | None]]()
    rows = {node.outputs[0] for node in nodes if node.op_type == "Gather"}
    for node in nodes:
        if node.op_type in ("Gemm", "MatMul"):
            data, weight = inputs_of(node)[:2]
            # Shared weights are stored once, and the rows of a table are integers already.
            is_own = only_reader(weight) is node and data not in rows
            groups.setdefault(data, []).append(Weighted.of(node, facts) if is_own else None)
    return {value: list(filter(None, group)) for value, group in groups.items() if all(group)}


def _best_scales(
    layers: Sequence[Weighted], ends: Array, moments: Moments, least_gain: float
) -> Array:
    """Choose the scales of one input. `ends` is [samples, 2, channels]."""
    weights = np.abs(np.concatenate([layer.matrices()[0] for layer in layers]))
    gains, squares = np.square(weights).sum(0, dtype=np.float64), moments.mean_squares().ravel()

    def error(scales: Array) -> float:
        spans = np.ptp(ends / scales, axis=(1, 2)).astype(np.float64)
        of_inputs = np.square(spans / 255).mean() * (gains @ np.square(scales))
        steps = (weights * scales).max(1).astype(np.float64) / 127
        of_weights = np.square(steps).sum() * (squares / np.square(scales)).sum()
        return float(of_inputs + _LEFT_BY_ROUNDING * of_weights)

    peaks = np.abs(ends).max((0, 1))
    plain = np.ones_like(peaks)
    floors = [floor for floor in np.quantile(peaks, _QUANTILES).astype(np.float32) if floor > 0]
    tried = [np.maximum(peaks / f, 1) ** power for f, power in itertools.product(floors, _POWERS)]
    best = min(tried, key=error, default=plain)
    return best if error(best) * least_gain < error(plain) else plain

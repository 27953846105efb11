"""Measures the inputs of the matrix products on samples, to make dynamic int8 more exact.

One step serves a whole input, and in a Transformer a few channels are ten times as large as the
rest. Dividing those by a scale, and multiplying their weights by it, makes the step finer and that
of the weights coarser, as in SmoothQuant (Xiao et al., 2022). Behind a GELU it is a few tokens that
stand out, and there each row is divided by its own peak. All these errors can be foretold, so each
input gets the scaling for which their sum is least.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import (
    Facts,
    constant,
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
_POWERS = (0.35, 0.5)
"""Higher ones do better on the samples, and worse on other inputs."""
_LEFT_BY_ROUNDING = 0.5
"""The share of the weights' error that compensated rounding leaves."""
_ROW_FLOORS = (1, 2, 4, 8)
"""In times the lowest value. A row that is divided by less would stretch the negative side."""
_ROW_OPERATORS = frozenset({"ReduceMax", "Max", "Reciprocal"})
_WORTH_A_MULTIPLICATION = 2
"""The error must fall so many times, unless a normalization can apply the scales for nothing."""
_WORTH_SCALING_ROWS = 1.3
"""This is lower, since that gain does not rest on other inputs being like the samples."""
_FEWEST_FEEDS, _ENOUGH_VALUES = 16, 2**21
"""Large inputs have many tokens each, so a few of them show the channels."""


@dataclass(frozen=True)
class Measured:
    """What is known of the input of a matrix product."""

    layer: Weighted
    moments: Moments
    scales: Array
    """What each channel is to be divided by."""
    row_floor: float | None
    """If given, each row is divided by its highest value, or by this if that is more."""


def measure_products(
    source: Source,
    nodes: Collection[ir.Node],
    feeds: Sequence[Feed],
    runtime: Runtime,
    forbidden: Collection[str] = (),
) -> dict[str, Measured]:
    """Measure those of the nodes whose input can take scales, and return them by their names."""
    if not feeds or not (readers := _by_input(source, nodes)):
        return {}
    size = max(sum(array.size for array in feeds[0]), 1)
    count = min(max(_ENOUGH_VALUES // size, _FEWEST_FEEDS), len(feeds))
    spread = [feeds[n] for n in np.linspace(0, len(feeds) - 1, count).astype(int)]
    firsts = [layers[0] for layers in readers.values()]
    seen = calibrate(source, [(value, -1) for value in readers], firsts, spread, runtime)
    found: dict[str, Measured] = {}
    for value, layers in readers.items():
        if not (moments := seen.moments[layers[0].node]).count:
            continue
        errors = _Errors.of(layers, np.stack(seen.ends[value, -1]), moments)
        is_free = scaling_norm(value, [layer.node for layer in layers]) is not None
        may_scale_rows = _ROW_OPERATORS.isdisjoint(forbidden) and _is_bounded_below(value)
        peaks = seen.row_peaks[layers[0].node] if may_scale_rows else []
        scaling = _best_scaling(errors, peaks, is_free)
        found |= {name_of(layer.node): Measured(layer, moments, *scaling) for layer in layers}
    return found


def scaling_norm(value: ir.Value, products: Collection[ir.Node]) -> ir.Node | None:
    """Return the normalization that makes a value, if its weights can scale it for these alone."""
    norm = producer_of(value, "LayerNormalization")
    if norm is None or value is not norm.outputs[0] or value.is_graph_output():
        return None
    is_theirs = all(node in products or not reads_values(node) for node in readers_of(value))
    return norm if is_theirs and all(map(is_stored, inputs_of(norm)[1:])) else None


def _is_bounded_below(value: ir.Value) -> bool:
    """Tell whether a value is the result of a ReLU, a GELU or a SiLU.

    Anything else may go lower on other inputs than on the samples, and dividing a row by its
    highest value would stretch that side.
    """
    if reshape := producer_of(value, "Reshape"):
        return _is_bounded_below(inputs_of(reshape)[0])
    if producer_of(value, "Relu", "Gelu"):
        return True
    factors = _factors_of(value)
    for own, gate in itertools.permutations(factors, 2) if len(factors) == 2 else ():
        shift = producer_of(gate, "Add")
        curves = [producer_of(each, "Erf", "Tanh") for each in (shift.inputs if shift else ())]
        curve = producer_of(gate, "Sigmoid") or next(filter(None, curves), None)
        if curve and _is_function_of(inputs_of(curve)[0], own):
            return True
    return False


def _factors_of(value: ir.Value) -> list[ir.Value]:
    """Return the values whose product this is, but for positive constants."""
    if (number := constant(value)) is not None and (number > 0).all():
        return []
    product = producer_of(value, "Mul")
    return [f for each in inputs_of(product) for f in _factors_of(each)] if product else [value]


def _is_function_of(value: ir.Value, source: ir.Value) -> bool:
    """Tell whether a value is a polynomial of `source` alone."""
    if value is source or constant(value) is not None:
        return True
    node = producer_of(value, "Add", "Mul", "Div", "Pow")
    return node is not None and all(_is_function_of(each, source) for each in inputs_of(node))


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


@dataclass(frozen=True)
class _Errors:
    """Foretells the squared error that rounding brings to the outputs of one input's products."""

    weights: Array
    """The magnitudes, as [outputs, channels]."""
    gains: Array
    """For each channel, the sum of its squared weights."""
    ends: Array
    """[samples, 2, channels]."""
    squares: Array
    """The mean square of each channel."""

    @classmethod
    def of(cls, layers: Sequence[Weighted], ends: Array, moments: Moments) -> _Errors:
        weights = np.abs(np.concatenate([layer.matrices()[0] for layer in layers]))
        gains = np.square(weights).sum(0, dtype=np.float64)
        return cls(weights, gains, ends, moments.mean_squares().ravel())

    def with_scales(self, scales: Array, spans: Array | None = None) -> float:
        """`spans` has the range that 255 steps must cover, for each sample or each row."""
        spans = np.ptp(self.ends / scales, axis=(1, 2)) if spans is None else spans
        of_inputs = np.square(spans / 255, dtype=np.float64).mean() * (self.gains @ scales**2)
        steps = (self.weights * scales).max(1).astype(np.float64) / 127
        of_weights = np.square(steps).sum() * (self.squares / scales**2).sum()
        return float(of_inputs + _LEFT_BY_ROUNDING * of_weights)


def _best_scaling(
    errors: _Errors, row_peaks: Sequence[Array], is_free: bool
) -> tuple[Array, float | None]:
    """Return the scales of the channels, which may be free of cost, and the floor of the rows."""
    peaks, depth = np.abs(errors.ends).max((0, 1)), float(-errors.ends.min())
    plain = np.ones_like(peaks)
    tried: list[tuple[float, Array, float | None]] = [(errors.with_scales(plain), plain, None)]
    for quiet, power in itertools.product(np.quantile(peaks, _QUANTILES).tolist(), _POWERS):
        if quiet:
            scales = np.maximum(peaks / quiet, 1) ** power
            cost = 1 if is_free else _WORTH_A_MULTIPLICATION
            tried.append((cost * errors.with_scales(scales), scales, None))
    for times in _ROW_FLOORS if row_peaks and peaks.any() else ():
        floor = times * max(depth, float(peaks.max()) / 255)
        spans = np.maximum(np.concatenate(row_peaks), floor) * (1 + depth / floor)
        tried.append((_WORTH_SCALING_ROWS * errors.with_scales(plain, spans), plain, floor))
    return min(tried, key=lambda each: each[0])[1:]

"""Chooses the scale of each channel.

int8 has one step for a whole tensor, so a channel with small values gets few steps. Dividing each
channel by its largest value would give all of them the whole range. But any larger value in real
use would then be cut off, and the weights that undo the scale would grow uneven. So only the
channel that matters most to the next layer fills the range, and the others get more room the less
they matter.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnxport.graph.facts import GraphFacts
from onnxport.precision.int8.bounds import Bounds
from onnxport.precision.int8.channel_flow import ChannelFlow
from onnxport.precision.int8.weighted import Weighted
from onnxport.spec import Array

_ROOM = 0.15
"""A channel fills the share of the range that is its importance to this power."""
_LEAST_IMPORTANCE = 0.03
"""A channel that is nearly silent on the samples may not be on other inputs."""
_WORTH_A_MULTIPLICATION = 0.6
"""At a mean scale above this, the gain does not pay for a further node."""
_TINY = 1e-20


def channel_scales(
    flow: ChannelFlow, layers: Collection[Weighted], bounds: Bounds, facts: GraphFacts
) -> Array:
    """For each id of the flow, a scale of at most 1. No tensor's largest value grows by them."""
    shares, gains = np.zeros(flow.count), np.zeros(flow.count)
    for name, channels in flow.scaled_tensors():
        largest = np.abs(bounds[name, channels.axis]).max(0)
        np.maximum.at(shares, channels.ids, largest / max(largest.max(), _TINY))
    for layer in layers:
        ids = flow.read_by(layer).ids
        np.maximum.at(gains, ids, _gains(layer, shares[ids], facts))
    gains[gains == 0] = 1
    importance = np.maximum(shares * gains, _LEAST_IMPORTANCE)
    scales = np.minimum(importance ** (1 - _ROOM) / gains, 1)
    for channels in flow.at_borders():
        if scales[channels.ids].mean() > _WORTH_A_MULTIPLICATION:
            scales[channels.ids] = 1
    return scales.astype(np.float32)


def _gains(layer: Weighted, shares: Array, facts: GraphFacts) -> Array:
    """How much each input channel moves the layer's outputs. Times its share, that is at most 1."""
    squares = np.square(layer.matrices(facts), dtype=np.float64)
    # Each output counts alike, whatever its own scale.
    squares /= (squares * layer.per_column(shares**2)).sum(2, keepdims=True) + _TINY
    gains = np.sqrt(squares.mean(1).reshape(layer.channels, -1).sum(1))
    most = (gains * shares).max()
    return gains / most if most else np.zeros_like(gains)

"""Chooses the layers that stay in float32, by the accuracy that they gain for the time they cost.

A float layer among int8 ones costs its own time, and that of converting and transposing the tensors
on both sides. So neighbours are cheaper together than apart. The costs are counted and not timed,
so that the same command gives the same file.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxport.graph.queries import name_of
from onnxport.precision.source import WEIGHTED_OPS

_MAX_LAYERS = 64
"""Ranking layers by sensitivity takes a conversion for each, so a deeper model's are grouped."""
_PRICES = 200
"""So many exchange rates between loss and time are tried."""
_LARGEST_LOSS = 1e6


@dataclass(frozen=True)
class Layer:
    """An operator with weights, and the operators without weights that follow it."""

    name: str
    nodes: frozenset[str]


@dataclass(frozen=True)
class Block:
    """Neighbouring layers, which are ranked and kept together."""

    layers: tuple[Layer, ...]
    cost: float = 1.0
    """The time that it takes longer in float32."""
    border: float = 0.0
    """The time of the conversions, if it and the block before it differ in precision."""


def split_into_layers(nodes: Sequence[ir.Node], at_most: int = _MAX_LAYERS) -> list[Layer]:
    """Split the nodes into runs, each named after a node with weights."""
    if not nodes:
        return []
    heavy = [index for index, node in enumerate(nodes) if node.op_type in WEIGHTED_OPS] or [0]
    starts = heavy[:: math.ceil(len(heavy) / at_most)]
    bounds = itertools.pairwise([0, *starts[1:], len(nodes)])
    return [
        Layer(name_of(nodes[start]), frozenset(map(name_of, nodes[low:high])))
        for start, (low, high) in zip(starts, bounds, strict=True)
    ]


def nodes_of(layers: Sequence[Layer]) -> frozenset[str]:
    return frozenset().union(*(layer.nodes for layer in layers))


def each_alone(layers: Sequence[Layer]) -> list[Block]:
    return [Block((layer,)) for layer in layers]


def growing_choices(
    blocks: Sequence[Block], losses: Sequence[float], most_layers: int
) -> list[list[Layer]]:
    """Return choices of float layers, each slower and more exact than the one before.

    Each is the best for its time. `losses` has the loss of each block when it alone is converted.
    Such losses roughly add up.
    """
    gains = np.clip(losses, 0, _LARGEST_LOSS) + 1e-12
    rates = gains / [block.cost for block in blocks]
    lowest = gains.min() / sum(block.cost + block.border for block in blocks)
    # Just below each block's own rate it is worth keeping, unless its borders cost too much.
    prices = {*np.geomspace(lowest, rates.max(), _PRICES), *(rates * (1 - 1e-9))}
    # The cheapest choices may leap past the limit, so those that ignore the borders fill the gaps.
    apart = [replace(block, border=0) for block in blocks]
    candidates = {_cheapest(each, gains / price) for price in prices for each in (blocks, apart)}
    choices, best_gain = [], 0.0
    for choice in sorted(candidates, key=lambda choice: (_time_of(blocks, choice), choice)):
        layers = [layer for number in choice for layer in blocks[number].layers]
        if len(layers) <= most_layers and (gain := gains[list(choice)].sum()) > best_gain:
            choices.append(layers)
            best_gain = gain
    return choices


def _time_of(blocks: Sequence[Block], choice: tuple[int, ...]) -> float:
    borders = (n for n in range(1, len(blocks)) if (n in choice) != (n - 1 in choice))
    return sum(blocks[n].cost for n in choice) + sum(blocks[n].border for n in borders)


def _cheapest(blocks: Sequence[Block], penalties: Sequence[float]) -> tuple[int, ...]:
    """Choose the float blocks so that their time, plus the penalties of the others, is lowest."""
    # For the blocks so far: the best total if the last one is converted, and if it is not.
    converted: tuple[float, tuple[int, ...]] = (0.0, ())
    in_float = converted
    for number, (block, penalty) in enumerate(zip(blocks, penalties, strict=True)):
        into_converted = min(converted, (in_float[0] + block.border, in_float[1]))
        into_float = min(in_float, (converted[0] + block.border, converted[1]))
        converted = into_converted[0] + penalty, into_converted[1]
        in_float = into_float[0] + block.cost, (*into_float[1], number)
    return min(converted, in_float)[1]


def spread(choices: list[list[Layer]], count: int) -> list[list[Layer]]:
    """Pick at most `count` choices, most of them small, since a few layers cause most error."""
    if len(choices) <= count:
        return choices
    picks = (math.ceil(len(choices) * (step / count) ** 2) for step in range(1, count + 1))
    return [choices[pick - 1] for pick, _ in itertools.groupby(picks)]

"""Groups the layers of static int8 into blocks, and counts what each would cost in float32."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import onnx

from onnxport.graph.dataflow import inputs_read
from onnxport.precision.int8.weighted import Weighted
from onnxport.precision.islands import Block
from onnxport.precision.source import Layer

_MOST_BLOCKS = 20
"""Ranking takes a conversion and several runs for each."""
_PRODUCTS_PER_WEIGHT = 8
"""Reading a weight from memory takes as long as this many multiplications."""
_PRODUCTS_PER_CONVERSION = 60
"""So many take as long as converting and transposing one element."""


def blocks_of(
    graph: onnx.GraphProto,
    layers: Sequence[Layer],
    weighted: Mapping[str, Weighted],
    elements: Mapping[str, int],
) -> list[Block]:
    """A block starts where few tensors are alive, as between two residual blocks."""
    positions = {node.name: number for number, node in enumerate(graph.node)}
    alive = [_alive_before(graph, positions[layer.name], elements) for layer in layers]
    counts = [math.inf, *map(len, alive[1:]), math.inf]
    starts = [0, *(n for n in range(1, len(layers)) if counts[n] <= min(counts[n - 1 : n + 2]))]
    starts = starts[:: math.ceil(len(starts) / _MOST_BLOCKS)]
    blocks = []
    for start, end in itertools.pairwise([*starts, len(layers)]):
        own = [weighted[n] for layer in layers[start:end] for n in layer.nodes & weighted.keys()]
        cost = sum(_products(layer, elements) for layer in own)
        # The graph's input is float32, so a float block at the start needs no conversion.
        border = _PRODUCTS_PER_CONVERSION * sum(alive[start]) if start else 0
        blocks.append(Block(tuple(layers[start:end]), max(cost, 1), border))
    return blocks


def _alive_before(graph: onnx.GraphProto, position: int, elements: Mapping[str, int]) -> list[int]:
    """The size of each measured tensor that is made before a node, and read from there on."""
    made = {name for node in graph.node[:position] for name in node.output}
    read = {name for node in graph.node[position:] for name in inputs_read(node)}
    return [elements[name] for name in made & read & elements.keys()]


def _products(layer: Weighted, elements: Mapping[str, int]) -> int:
    if layer.node.op_type == "Conv":
        places = elements[layer.node.output[0]] // layer.outputs
    else:
        places = elements[layer.node.input[0]] // layer.channels
    return math.prod(layer.shape) * (places + _PRODUCTS_PER_WEIGHT)

"""Gives one range to the tensors between which int8 values are only moved.

With equal steps on both sides, a runtime copies the integers. Otherwise it rounds each a second
time, which is slower and less exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxport.graph.queries import inputs_of, name_of, producer_of
from onnxport.precision.int8.calibration import ACTIVATIONS, only_reader

PICKING = ("MaxPool", "Split", "Resize")
_WIDEST = 2
"""To join a Concat, a tensor that other nodes read too may get so many times its own range."""


@dataclass(frozen=True)
class _Group:
    names: frozenset[str]
    low: float
    high: float
    widest: float
    """The widest range that all members bear. 0 if it must stay as it is."""


def shared_ranges(
    nodes: Sequence[ir.Node], ranges: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    """Return the range of each tensor by its name, given the nodes that compute in int8."""
    groups: dict[str, _Group] = {}

    def group_of(value: ir.Value) -> _Group:
        (low, high), reader = ranges[name := name_of(value)], only_reader(value)
        # One that only a Concat reads gets the steps of that in any case.
        widest = math.inf if reader and reader.op_type == "Concat" else _WIDEST * (high - low)
        alone = _Group(
            frozenset([name]), low, high, 0 if producer_of(value, *ACTIVATIONS) else widest
        )
        return groups.get(name, alone)

    def join(names: frozenset[str], low: float, high: float, widest: float) -> None:
        groups.update(dict.fromkeys(names, _Group(names, low, high, widest)))

    for node in nodes:
        if node.op_type in PICKING:
            read = group_of(inputs_of(node)[0])
            join(read.names | {*map(name_of, node.outputs)}, read.low, read.high, read.widest)
        for value in inputs_of(node) if node.op_type == "Concat" else ():
            part, whole = group_of(value), group_of(node.outputs[0])
            low, high = min(part.low, whole.low), max(part.high, whole.high)
            if high - low <= (widest := min(part.widest, whole.widest)):
                join(part.names | whole.names, low, high, widest)
    return {**ranges, **{name: (group.low, group.high) for name, group in groups.items()}}

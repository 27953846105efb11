"""What the model's own output holds in each channel: at each index of each fixed axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport._support.array_store import LazyList
from onnxport.comparing.measures import finite_float64, mean_output
from onnxport.spec import Array

_ALL_WHOLE_FROM = 2**23
"""Every float32 of this size is a whole number, whatever it stands for."""


@dataclass
class ChannelStats:
    """Each array has one entry for each index of `axis`."""

    axis: int
    total: Array
    squared_deviation: Array
    """From the mean over the samples, so that a fixed offset of a position does not count."""
    low: Array
    high: Array
    nonzero: Array
    fractions: Array
    """The number of values that are not whole."""
    count: int = 0
    samples: int = 0

    @classmethod
    def empty(cls, axis: int, width: int) -> ChannelStats:
        total, deviation, nonzero, fractions = np.zeros((4, width))
        low, high = np.full(width, np.inf), np.full(width, -np.inf)
        return cls(axis, total, deviation, low, high, nonzero, fractions)

    def add(self, values: Array, squared_deviation: Array, is_fraction: Array) -> None:
        others = other_axes(values, self.axis)
        self.total += values.sum(others)
        self.squared_deviation += squared_deviation.sum(others)
        self.low = np.minimum(self.low, values.min(others))
        self.high = np.maximum(self.high, values.max(others))
        self.nonzero += (values != 0).sum(others)
        self.fractions += is_fraction.sum(others)
        self.count += values.size // len(self.total)
        self.samples += 1

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def spread(self) -> Array:
        return np.sqrt(self.squared_deviation / self.count)

    @property
    def magnitude(self) -> Array:
        return np.maximum(-self.low, self.high)

    @property
    def is_whole(self) -> Array:
        """A channel that is always 0, or always 1, is more likely dead or saturated."""
        says_something = (self.low < self.high) | (self.magnitude > 1)
        return (self.fractions == 0) & says_something & (self.magnitude < _ALL_WHOLE_FROM)


def other_axes(values: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(values.ndim) if other != axis)


def channel_stats(outputs: Sequence[Array], shape: Sequence[int | str]) -> list[ChannelStats]:
    """`outputs` come from different samples, and `shape` is the one that the file declares.

    Axes count from a new first axis of size 1, whose only channel is the output as a whole.
    """
    stacked = LazyList(outputs, lambda output: output[None])
    shapes = [values.shape for values in stacked if values.size]
    if not shapes or any(len(seen) != len(shape) + 1 for seen in shapes):
        return []
    found = [ChannelStats.empty(0, 1)]
    for axis, size in enumerate(shape, 1):
        if isinstance(size, int) and size > 1 and all(seen[axis] == size for seen in shapes):
            found.append(ChannelStats.empty(axis, size))
    if len(found) == 1 and len(set(shapes)) == 1 and len(shape) == 1 and shapes[0][1] > 1:
        # The columns of a flattened table are told apart element by element.
        found.append(ChannelStats.empty(1, shapes[0][1]))
    mean = mean_output(stacked)
    for values in (finite_float64(output) for output in stacked if output.size):
        squared_deviation, is_fraction = np.square(values - mean), values != np.rint(values)
        for stats in found:
            stats.add(values, squared_deviation, is_fraction)
    return found

"""Sorts the channels of an output into groups that share a scale.

One figure over a whole output is decided by its largest numbers: beside pixel coordinates, scores
can be noise without moving it. A figure for each channel has the opposite fault. Among a thousand
classes some never occur, and in an embedding some units are seldom on. They vary by next to
nothing, so any rounding ruins them by their own measure, and nobody would notice.

So the channels are sorted by how much they vary, and a new group starts where that drops sharply.
A channel that is merely quiet on these samples never starts one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport._support.arrays import LazyList
from onnxport.comparing.measures import finite_float64, mean_output
from onnxport.spec import Array

_WIDE = 32
"""From this many channels on, an axis is a vector of like things more often than a record."""
_DROP = 4
"""The fall in scale that starts a new group."""
_WIDE_SPAN = 16
"""On a wide axis, scales that fall gradually start a new group only after this factor."""
_FEW_VALUES = 8
_DROP_WITH_FEW_VALUES = 50
"""From so few values, two channels of one scale often seem to differ by a factor of ten."""
_FINEST_SCALE = 0.01
"""As a fraction of a channel's mean. fp16 itself rounds by a twentieth of this."""
_UNDERFLOW = 1e-6
_EDGE = 8
"""A few columns of another kind are joined to the start or the end of a wide vector."""
_ALL_WHOLE_FROM = 2**23
"""Every float32 of this size is a whole number, whatever it stands for."""


@dataclass
class ChannelStats:
    """What the model's output holds at each index of `axis`. Each array has an entry for each."""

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
        """Tell which channels hold whole numbers. One that is always 0 or 1 is just saturated."""
        says_something = (self.low < self.high) | (self.magnitude > 1)
        return (self.fractions == 0) & says_something & (self.magnitude < _ALL_WHOLE_FROM)


def other_axes(values: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(values.ndim) if other != axis)


def channel_stats(outputs: Sequence[Array], shape: Sequence[int | str]) -> list[ChannelStats]:
    """Measure the channels along each fixed axis of an output.

    `outputs` come from different samples, and `shape` is the one that the file declares.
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


@dataclass(frozen=True)
class ChannelGroups:
    """The channels along one axis. Each array has one entry for each of them."""

    axis: int
    groups: list[Array]
    """The indices in each group, without those of whole numbers."""
    whole: Array
    """The indices of the channels that hold only whole numbers."""
    is_binary: Array
    mean: Array
    variance: Array
    """What a channel adds to the variance of its group."""
    own_variance: Array
    """What its error is compared with when it is judged alone."""
    values_per_sample: float = 0
    """The mean number of values that one sample has in each channel."""


def group_channels(stats: ChannelStats) -> ChannelGroups:
    spread = np.maximum(stats.spread, _FINEST_SCALE * np.abs(stats.mean))
    scale = _with_rare_classes_raised(stats, spread)
    is_quiet = _is_quiet(stats, scale)
    groups = _split_by_scale(stats, scale, is_quiet)
    is_wide_or_rough = len(scale) >= _WIDE or stats.count < _FEW_VALUES
    own_scale = scale.copy()
    for group in groups:
        active = group[~is_quiet[group]]
        typical = np.median(scale[active]) if len(active) else scale[group].max()
        raised = group if is_wide_or_rough else group[is_quiet[group]]
        own_scale[raised] = np.maximum(scale[raised], typical)
    return ChannelGroups(
        stats.axis,
        groups,
        np.flatnonzero(stats.is_whole),
        (stats.low >= 0) & (stats.high <= 1),
        stats.mean,
        np.square(spread),
        np.square(own_scale),
        stats.count / stats.samples,
    )


def _with_rare_classes_raised(stats: ChannelStats, spread: Array) -> Array:
    """Give the score of a class that the samples hardly show the scale of one that they do."""
    is_score = (stats.low >= 0) & (stats.high <= 1) & ~stats.is_whole
    if not is_score.any():
        return spread
    if is_score.all() and abs(stats.mean.sum() - 1) < 1e-3:
        return np.full_like(spread, spread.max())  # A softmax.
    # A score rests near zero and rises now and then, so its spread exceeds its mean.
    rests = is_score & (stats.mean < stats.spread)
    occurs = rests & (stats.high > 0.25)
    is_rare = rests | (is_score & (stats.high < 0.01) & (len(spread) >= _WIDE or occurs.any()))
    return np.where(is_rare, spread[occurs if occurs.any() else is_score].max(), spread)


def _is_quiet(stats: ChannelStats, scale: Array) -> Array:
    """Tell which channels are constant, seldom on, or pruned to nearly nothing."""
    loudest = scale.argmax()
    is_seldom_on = stats.nonzero < 0.25 * stats.nonzero[loudest]
    # Scores that a threshold has zeroed are seldom on too, and they matter.
    is_seldom_on &= (stats.high < 0.25) | (stats.high > 1)
    is_pruned = stats.magnitude < _UNDERFLOW * min(stats.magnitude[loudest] * 100, 1)
    return (stats.low == stats.high) | is_seldom_on | is_pruned


def _split_by_scale(stats: ChannelStats, scale: Array, is_quiet: Array) -> list[Array]:
    width = len(scale)
    drop = _DROP if stats.count >= _FEW_VALUES else _DROP_WITH_FEW_VALUES
    span = max(drop, _WIDE_SPAN) if width >= _WIDE else drop
    order = np.argsort(-scale, kind="stable")
    groups: list[list[int]] = []
    top = previous = 0.0
    for index in order[~stats.is_whole[order]]:
        has_fallen = scale[index] * drop < previous or scale[index] * span < top
        if not groups or (has_fallen and not is_quiet[index]):
            groups.append([])
            top = previous = scale[index]
        if not is_quiet[index]:
            previous = scale[index]
        groups[-1].append(index)

    merged: list[Array] = []
    for group in map(np.array, groups):
        if merged and _are_stragglers(group[~is_quiet[group]], width):
            group = np.concatenate([merged.pop(), group])
        merged.append(np.sort(group))
    return merged


def _are_stragglers(indices: Array, width: int) -> bool:
    """Tell whether these are the few faintest units of a wide vector, scattered by chance."""
    if width < _WIDE or len(indices) > width / 10:
        return False
    is_at_an_end = indices.max() < _EDGE or indices.min() >= width - _EDGE
    is_regular = len(indices) > 2 and len(set(np.diff(np.sort(indices)))) == 1
    return not (is_at_an_end or is_regular)

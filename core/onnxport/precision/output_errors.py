"""A file's errors in the parts of one output: groups of channels, single ones and whole numbers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from onnxport._support.arrays import LazyList, is_float, numpy_dtype
from onnxport.comparing.measures import Pair, finite_float64
from onnxport.comparing.scale import distance
from onnxport.precision.channel_groups import (
    ChannelGroups,
    channel_stats,
    group_channels,
    other_axes,
)
from onnxport.probing.prober import Probe
from onnxport.result import TensorInfo
from onnxport.runtimes.protocol import OutputsByInput
from onnxport.spec import Array

_MAX_WHOLE_COLUMNS = 8
"""Up to this many channels of whole numbers are judged singly. More are one map or one list."""


class Part(Enum):
    GROUPS = "each group of channels that share a scale"
    MINOR_GROUPS = "the same without the group that varies most, which a task's measure sees"
    CHANNELS = "each single channel"
    WHOLE_NUMBERS = "each channel of whole numbers"


@dataclass(frozen=True)
class PartError:
    error: float
    """The share of unequal values for whole numbers, and otherwise 1 - r2."""
    where: str


@dataclass
class _Sums:
    """Sums over the values of each channel along one axis."""

    channels: ChannelGroups
    squared_error: Array
    squared_offset: Array
    """The distance of the model's values from their mean on the samples."""
    squared_values: Array
    unequal: Array
    compared: Array
    count: int = 0


@dataclass(frozen=True)
class OutputLayout:
    """The channels of one output, as the model's answers on the samples show them."""

    axes: list[ChannelGroups]
    """The first is the output as a whole. See `channel_stats`."""
    rank: int

    @classmethod
    def of(cls, outputs: Sequence[Array], info: TensorInfo) -> OutputLayout:
        axes = [group_channels(stats) for stats in channel_stats(outputs, info.shape)]
        if axes and not is_float(numpy_dtype(info.dtype)):
            axes = [_as_whole_numbers(axes[0])]
        return cls(axes, len(info.shape))

    def has(self, part: Part) -> bool:
        return any(len(_index_sets(part, channels)) for channels in self.axes)

    def errors(self, pairs: Iterable[Pair]) -> OutputErrors:
        sums = [_Sums(channels, *np.zeros((5, len(channels.mean)))) for channels in self.axes]
        for pair in pairs:
            if pair.expected.size and pair.expected.ndim == self.rank:
                _add(sums, pair)
        return OutputErrors([found for found in sums if found.count])


@dataclass(frozen=True)
class OutputErrors:
    sums: list[_Sums]

    def worst(self, part: Part) -> PartError:
        worst = PartError(0.0, "")
        for sums in self.sums:
            sets = _index_sets(part, sums.channels)
            errors = _errors(part, sums, sets)
            if len(errors) and (not worst.where or errors.max() > worst.error):
                where = _described(sets[int(errors.argmax())], sums.channels)
                worst = PartError(float(errors.max()), where)
        return worst

    def unequal_whole_numbers(self) -> int:
        counts = (sums.unequal[sums.channels.whole].sum() for sums in self.sums)
        return int(max(counts, default=0))

    def at_any_size(self) -> PartError:
        """Return the worst error of the whole or of a group, for inputs unlike the samples in size.

        A sum over a longer axis, or a mean over a shorter one, strays further than it did on the
        samples, and so does its error. Then that distance takes the place of the variance.

        An output may also stay near zero over most of a long axis. Those values must not dilute an
        error in the rest, so the scale exceeds that of one sample only as far as the values do.
        """
        found = [PartError(0.0, "")]
        for sums in self.sums:
            for group in sums.channels.groups:
                variance = sums.channels.variance[group].sum()
                scale = max(variance * sums.count, sums.squared_offset[group].sum())
                of_a_sample = variance * sums.channels.values_per_sample
                scale = min(scale, max(of_a_sample, sums.squared_values[group].sum()))
                error = _ratio(sums.squared_error[group].sum(), scale)
                found.append(PartError(float(error), _described(group, sums.channels)))
        return max(found, key=lambda part: part.error)


Layouts = Mapping[int, OutputLayout]
"""By its position, each output that is compared value by value."""


def layouts_of(
    probes: Sequence[Probe], outputs: Sequence[TensorInfo], left_out: Collection[int] = ()
) -> Layouts:
    def layout(index: int) -> OutputLayout:
        answers = LazyList(probes, lambda probe: probe.expected[index])
        return OutputLayout.of(answers, outputs[index])

    return {index: layout(index) for index in range(len(outputs)) if index not in left_out}


def comparable(
    probes: Sequence[Probe], answers: OutputsByInput, index: int
) -> tuple[list[Probe], Sequence[Pair]]:
    """Pair one output of the model with the file's, on the probes where they can be compared."""
    usable = [
        (probe, answer)
        for probe, answer in zip(probes, answers, strict=True)
        if answer is not None and can_be_compared(probe.expected[index], answer[index])
    ]
    pairs = LazyList(usable, lambda both: Pair(both[0].expected[index], both[1][index]))
    return [probe for probe, _ in usable], pairs


def can_be_compared(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    return not (is_float(expected.dtype) and (np.isfinite(expected) > np.isfinite(actual)).any())


def _as_whole_numbers(whole_output: ChannelGroups) -> ChannelGroups:
    """Describe an integer output, which is compared value by value, zeros included."""
    zero = np.zeros(1)
    return ChannelGroups(whole_output.axis, [], np.array([0]), np.array([True]), zero, zero, zero)


def _add(all_sums: list[_Sums], pair: Pair) -> None:
    values = finite_float64(pair.expected[None])
    gap = distance(pair.expected[None], pair.actual[None]).astype(np.float64)
    squared_error = np.square(gap)
    for sums in all_sums:
        channels = sums.channels
        axis, width = channels.axis, len(channels.mean)
        if values.shape[axis] != width:
            continue
        others, count = other_axes(values, axis), values.size // width
        sums.count += count
        sums.squared_error += squared_error.sum(others)
        sums.squared_offset += np.square(values - np.expand_dims(channels.mean, others)).sum(others)
        sums.squared_values += np.square(values).sum(others)
        if len(channels.whole):
            sums.unequal += (gap != 0).sum(others)
            # Rows of zeros that only fill a list of detections must not outvote the real ones.
            in_use = ((values != 0) | (gap != 0)).sum(others)
            sums.compared += np.where(channels.is_binary, count, in_use)


def _index_sets(part: Part, channels: ChannelGroups) -> Sequence[Array] | Array:
    """Return the sets of channels that each get a figure of their own."""
    groups, whole = channels.groups, channels.whole
    if part is Part.WHOLE_NUMBERS:
        return whole[:, None] if len(whole) <= _MAX_WHOLE_COLUMNS else [whole]
    if not channels.axis or not groups:
        return []
    if part is Part.CHANNELS:
        return np.concatenate(groups)[:, None]
    if len(whole):
        return groups
    if part is Part.GROUPS:
        return groups if len(groups) > 1 else []
    return sorted(groups, key=lambda group: channels.variance[group].sum())[:-1]


def _errors(part: Part, sums: _Sums, sets: Sequence[Array] | Array) -> Array:
    if part is Part.WHOLE_NUMBERS:
        errors, scales = sums.unequal, sums.compared
    else:
        channels = sums.channels
        variance = channels.own_variance if part is Part.CHANNELS else channels.variance
        errors, scales = sums.squared_error, variance * sums.count
    if isinstance(sets, np.ndarray):
        return _ratio(errors[sets].sum(1), scales[sets].sum(1))
    return np.array([_ratio(errors[indices].sum(), scales[indices].sum()) for indices in sets])


def _ratio(error: Array | float, scale: Array | float) -> Array:
    """Divide errors by their scales. Where there is none, the whole output's figure decides."""
    with np.errstate(all="ignore"):
        return np.where(np.greater(scale, 0), np.divide(error, scale), 0.0)


def _described(indices: Array, channels: ChannelGroups) -> str:
    if len(indices) == len(channels.mean):
        return ""
    runs = list(_runs(indices))
    shown = ", ".join(runs if len(runs) <= 4 else [*runs[:3], "..."])
    return f"{'channel' if len(indices) == 1 else 'channels'} {shown} of axis {channels.axis - 1}"


def _runs(indices: Array) -> Iterator[str]:
    for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
        yield f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])

"""Seeded values for the inputs at any size: plain noise, or values like the user's example.

The verification draws all of an input from one range, which exercises every operator. That is no
test of fp16 or int8, whose error depends on how the sizes of the values compare: beside a column
of incomes, int8 rounds a column of ratios to zero. So the gate's inputs follow each column.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from onnxport._support.arrays import is_float, numpy_dtype
from onnxport.building.inputs.plan import Plan
from onnxport.errors import InputError, brief
from onnxport.spec import Array, Axis, Feed, Input, Sizes

_DEFAULT_INTEGERS = (0, 9)
ENOUGH_ROWS = 8
"""From this many different rows on, an example shows how its values are distributed."""
_LEAST_SPREAD = 0.1
"""A value that was seen only once is taken to vary by at least this share of itself."""
_CHANCE_GAP = 2.5
"""The Kolmogorov-Smirnov statistic, which true noise exceeds once in 100,000 times."""
_FEWEST_FOR_NOISE = 128
"""Fewer values cannot be told from noise: a short row of real measurements would pass for it."""


def draw(plan: Plan, sizes: Sizes, seed: tuple[int, ...], gain: float = 1.0) -> Feed:
    """Return seeded random inputs at these sizes.

    `gain` scales the floats that have no declared range.
    """
    rng = np.random.default_rng(seed)
    independent = [
        np.asarray(_random_values(spec, shape, rng, gain)).astype(numpy_dtype(spec.dtype))
        for spec, shape in zip(plan.specs, plan.shapes(sizes), strict=True)
    ]
    return made_consistent(plan, independent, rng)


def made_consistent(plan: Plan, feed: Feed, rng: np.random.Generator) -> Feed:
    """Return the inputs after the plugin's sampler, if it has one."""
    drawn = dict(zip(plan.described.inputs, feed, strict=True))
    if sampler := plan.described.sampler:
        try:
            for name, values in sampler(dict(drawn), rng).items():
                if np.shape(values) != drawn[name].shape:
                    raise ValueError(f"{name} must have the shape {drawn[name].shape}")
                drawn[name] = np.array(values, drawn[name].dtype, order="C")
        except Exception as error:
            raise InputError(f"The sampler of the inputs failed: {brief(error)}") from error
    return tuple(drawn.values())


def takes_gain(spec: Input) -> bool:
    """Return whether the input holds floats without a range, which `gain` scales."""
    return is_float(numpy_dtype(spec.dtype)) and spec.range is None and not spec.padding_mask


def _random_values(
    spec: Input, shape: tuple[int, ...], rng: np.random.Generator, gain: float = 1.0
) -> Array:
    if 0 in shape:
        return np.zeros(shape)
    if spec.padding_mask:
        return _padding_mask(shape, rng)
    if spec.dtype == "bool":
        return rng.random(shape) < 0.5
    if spec.dtype.startswith("complex"):
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    if "int" in spec.dtype and not (spec.pixels and spec.range):
        low, high = spec.range or _DEFAULT_INTEGERS
        limits = np.iinfo(spec.dtype)
        if not limits.min <= low <= high <= limits.max:
            raise InputError(f"The range {low:g}..{high:g} does not fit {spec.dtype}.")
        return rng.integers(int(low), int(high), shape, endpoint=True, dtype=np.dtype(spec.dtype))
    # Pooling averages pure noise away, so every input would give nearly the same output. Mixing in
    # a coarse grid of random patches makes the outputs differ.
    share = rng.uniform(0.2, 0.8)  # of the patches
    coarse = tuple(min(size, 4) for size in shape)
    if spec.range is None:
        noise = rng.standard_normal(shape, np.float32) * (1 - share) ** 0.5
        return gain * (noise + _upsampled(rng.standard_normal(coarse), shape) * share**0.5)
    low, high = spec.range
    mixed = (
        rng.random(shape, np.float32) * (1 - share) + _upsampled(rng.random(coarse), shape) * share
    )
    # The mix rarely comes near 0 or 1. Widening and clipping it reaches both ends of the range.
    return np.clip(low + (high - low) * (1.2 * mixed - 0.1), low, high)


def _upsampled(coarse: Array, shape: tuple[int, ...]) -> Array:
    """Upsample to `shape` by nearest neighbour, along every axis."""
    coarse = np.asarray(coarse, np.float32)
    for axis, size in enumerate(shape):
        coarse = coarse.take(np.arange(size) * coarse.shape[axis] // size, axis)
    return coarse


def _padding_mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
    if lengths.size > 1:
        # As in a real batch, which is padded to its longest row.
        lengths.flat[rng.integers(lengths.size)] = shape[-1]
    return np.arange(shape[-1]) < lengths


def example_feed(plan: Plan, seed: int) -> Feed | None:
    """Return the example, with noise for any input that was only described. None without one."""
    if not (tensors := _tensors(plan)):
        return None
    drawn = zip(plan.described.inputs, draw(plan, {}, (seed, 0)), strict=True)
    return tuple(tensors.get(name, noise) for name, noise in drawn)


def is_placeholder(plan: Plan) -> bool:
    """Tell whether the example holds only zeros, ones, or what `rand` and `randn` give."""
    return all(map(_is_filler, plan.tensors.values()))


def drawing_like_example(plan: Plan) -> Callable[[Sizes, tuple[int, ...]], Feed]:
    """Return a function like `draw`, whose values follow the example column by column."""
    specs = plan.described.inputs
    followed = {name: _Columns.of(array, specs[name]) for name, array in _tensors(plan).items()}

    def draw_like(sizes: Sizes, seed: tuple[int, ...]) -> Feed:
        rng, feed = np.random.default_rng(seed), []
        for name, usual in zip(specs, draw(plan, sizes, seed), strict=True):
            columns = followed.get(name)
            feed.append(columns.draw(usual.shape, rng).astype(usual.dtype) if columns else usual)
        return made_consistent(plan, feed, rng)

    return draw_like


def _tensors(plan: Plan) -> dict[str, Array]:
    """Return the example's tensors in the form that the file takes."""
    return {
        name: _as_bytes(array, plan.converted[name]) if name in plan.converted else array
        for name, array in plan.tensors.items()
    }


def _as_bytes(images: Array, spec: Input) -> Array:
    """Undo the preparation of images, for a file that takes uint8 RGB with the channels last."""
    assert spec.pixels is not None
    pixels = np.moveaxis(images, spec.pixels.channel_axis, -1) * spec.pixels.std + spec.pixels.mean
    ordered = pixels[..., ::-1] if spec.pixels.bgr else pixels
    return np.nan_to_num(ordered).round().clip(0, 255).astype(np.uint8)


def _is_filler(array: Array) -> bool:
    if not array.size or not array.any() or (array == 1).all():
        return True
    if array.size < _FEWEST_FOR_NOISE:
        return False
    values = np.sort(array.real.astype(np.float64), axis=None)
    low, high = values[0], values[-1]
    shares = [values / end for end in (1, 255) if 0 <= low <= high <= end and high > end / 255]
    if -6 < low < 0 < high < 6:
        shares.append(_normal_share(values))
    even = (np.arange(len(values)) + 0.5) / len(values)
    # Whole pixel values stand up to a step away from an even spread.
    allowed = _CHANCE_GAP / len(values) ** 0.5 + 1 / 255
    return any(np.abs(share - even).max() < allowed for share in shares)


def _normal_share(values: Array) -> Array:
    """Return the share of a standard normal distribution that lies below each value."""
    return torch.special.ndtr(torch.from_numpy(np.asarray(values, np.float64))).numpy()


@dataclass(frozen=True)
class _Columns:
    """The values that one input of the example holds in each feature or channel."""

    axis: int | None
    """None if all values form one column."""
    rows: Array
    """The different rows, as [row, column]."""
    ordered: Array
    """All rows, with each column sorted by itself."""
    range: tuple[float, float] | None

    @classmethod
    def of(cls, example: Array, spec: Input) -> _Columns | None:
        """Return None where the example says no more than its description does."""
        kind = numpy_dtype(spec.dtype).kind
        if spec.padding_mask or kind in "bc" or not example.any() or (example == 1).all():
            return None
        values = np.nan_to_num(example.astype(np.float64), posinf=0, neginf=0)
        axis = _column_axis(values, spec)
        table = _table(values, axis)
        rows = np.unique(table, axis=0)
        is_list_of_ids = kind in "iu" and axis is None
        if is_list_of_ids or (len(rows) == 1 and _is_filler(example)):
            return None
        return cls(axis, rows, np.sort(table, axis=0), spec.range)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        noise = np.asarray(_random_values(Input(shape), shape, rng))
        table = _table(noise, self.axis)
        drawn = self._like_many(table) if len(self.rows) >= ENOUGH_ROWS else self._like_few(table)
        # Flags come together from one row, so that a one-hot group keeps its single 1.
        is_flag = np.isin(self.ordered, (0, 1)).all(0)
        flags = self.rows[:, is_flag]
        drawn[:, is_flag] = flags[rng.integers(len(flags), size=len(drawn))]
        if self.axis is None:
            return drawn.reshape(shape)
        moved = drawn.reshape(np.moveaxis(noise, self.axis, -1).shape)
        return np.ascontiguousarray(np.moveaxis(moved, -1, self.axis))

    @property
    def _is_whole(self) -> Array:
        return (self.rows == self.rows.round()).all(0)

    def _like_many(self, noise: Array) -> Array:
        """Give each column the example's distribution. Whole numbers take only values it has."""
        count = len(self.ordered)
        share = _normal_share(noise)
        places = np.where(self._is_whole, np.floor(share * count), share * (count - 1))
        below = np.minimum(places.astype(int), count - 1)
        low, high = (
            np.take_along_axis(self.ordered, index, 0)
            for index in (below, np.minimum(below + 1, count - 1))
        )
        return low + (high - low) * (places - below)

    def _like_few(self, noise: Array) -> Array:
        """Scatter values around each column's mean, with the signs that the example has."""
        low, high = self.ordered[0], self.ordered[-1]
        if len(self.rows) > 1:
            spread = self.rows.std(0, ddof=1)
        else:
            # A large value varies little, or its variation would hide the loss of the small ones.
            size = np.abs(self.rows[0])
            spread = np.clip(np.median(size[size > 0]), _LEAST_SPREAD * size, size)
        drawn = self.rows.mean(0) + spread * noise
        drawn = np.where(low >= 0, np.abs(drawn), np.where(high <= 0, -np.abs(drawn), drawn))
        # A whole number may be an index, and then a larger one could lie outside its table.
        whole = np.minimum(drawn, 2 * high - drawn).round().clip(np.minimum(low, 0), None)
        drawn = np.where(self._is_whole, whole, drawn)
        return drawn.clip(*self.range) if self.range else drawn


def _table(values: Array, axis: int | None) -> Array:
    if axis is None:
        return values.reshape(-1, 1)
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _column_axis(values: Array, spec: Input) -> int | None:
    """Return the fixed axis along which the values differ most, or the last of equal ones."""
    fixed = [
        axis
        for axis, dim in enumerate(spec.shape)
        if values.shape[axis] > 1
        and not (isinstance(dim, Axis) and (dim.dynamic or dim.name.startswith("batch")))
    ]
    if len(fixed) < 2:
        return fixed[0] if fixed else None
    # Columns may differ in their mean, in their size, or by orders of magnitude.
    sizes = np.abs(values)
    views = values, sizes, np.log(sizes + 1e-9 * sizes.max())
    return max(fixed[::-1], key=lambda axis: sum(_explained(_table(v, axis)) for v in views))


def _explained(table: Array) -> float:
    """Return the share of the variance that lies between the columns, beyond chance."""
    total = table.var(ddof=1)
    return float(1 - table.var(0, ddof=1).mean() / total) if total else 0.0

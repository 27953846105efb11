"""Scales the values of a grid of [1, channels, ...]. The result is float32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from ..data import Array, Data
from ..settings import Between
from ..step import Step

Percentile = Annotated[float, Between(0, 100)]


@dataclass(frozen=True, kw_only=True)
class ScaleRange(Step):
    """Maps one range of values to another."""

    kind: ClassVar[str] = "scale_range"
    keeps_size: ClassVar[bool] = True

    from_low: float
    from_high: float
    to_low: float = 0.0
    to_high: float = 1.0
    clip: bool = False

    def apply(self, data: Data) -> None:
        data.values = self.scaled(data.values)

    def scaled(self, values: Array) -> Array:
        values = values.astype(np.float32)
        values -= self.from_low
        if self.from_high == self.from_low:
            return values + np.float32(self.to_low)
        values /= self.from_high - self.from_low
        values *= self.to_high - self.to_low
        values += self.to_low
        return values.clip(self.to_low, self.to_high, out=values) if self.clip else values


@dataclass(frozen=True, kw_only=True)
class _ByStatistics(Step):
    keeps_size: ClassVar[bool] = True

    per_channel: bool = False

    def scaled(self, values: Array) -> Array:
        raise NotImplementedError

    def apply(self, data: Data) -> None:
        values = data.values.astype(np.float32, copy=False)
        parts = np.split(values, values.shape[1], 1) if self.per_channel else [values]
        data.values = np.concatenate([self.scaled(part) for part in parts], 1)


@dataclass(frozen=True, kw_only=True)
class ScaleExtremes(_ByStatistics):
    """Maps the lowest and the highest value to these."""

    kind: ClassVar[str] = "scale_extremes"

    to_low: float = 0.0
    to_high: float = 1.0

    def scaled(self, values: Array) -> Array:
        low, high = float(values.min()), float(values.max())
        if low == high:
            return values * np.float32(self.to_low)
        mapping = ScaleRange(from_low=low, from_high=high, to_low=self.to_low, to_high=self.to_high)
        return mapping.scaled(values)


@dataclass(frozen=True, kw_only=True)
class ScalePercentiles(_ByStatistics):
    """Maps two percentiles of the values to these."""

    kind: ClassVar[str] = "scale_percentiles"

    lower: Percentile
    upper: Percentile
    to_low: float = 0.0
    to_high: float = 1.0
    clip: bool = False

    def scaled(self, values: Array) -> Array:
        low, high = np.percentile(values, [self.lower, self.upper]).tolist()
        return ScaleRange(
            from_low=low, from_high=high, to_low=self.to_low, to_high=self.to_high, clip=self.clip
        ).scaled(values)


@dataclass(frozen=True, kw_only=True)
class Standardize(_ByStatistics):
    """Subtracts the mean of the values and divides by their standard deviation."""

    kind: ClassVar[str] = "standardize"

    nonzero: bool = False
    """Leave the zeros as they are, and out of the statistics."""

    def scaled(self, values: Array) -> Array:
        counted = values[values != 0] if self.nonzero else values
        if not counted.size:
            return values
        mean, deviation = counted.mean(dtype=float), counted.std(dtype=float) or 1
        scaled = (values - np.float32(mean)) / np.float32(deviation)
        return np.where(values != 0, scaled, values) if self.nonzero else scaled

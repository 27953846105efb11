"""95% intervals that also hold for few examples, and where no answer has changed."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxport.spec import Array

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


def of_share(hits: Array) -> Estimate:
    """Return the share of true values, with Wilson's score interval."""
    count, share = len(hits), float(hits.mean())
    middle = (share * count + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    # Beside 0 and 1 that is too short, so it reaches as far as for a count of rare events.
    rare = {1: 0.0513, 2: 0.355, 3: 0.818}
    low = min(middle - reach, rare.get(int(hits.sum()), count) / count, share)
    high = max(middle + reach, 1 - rare.get(count - int(hits.sum()), count) / count, share)
    return Estimate(share, max(low, 0), min(high, 1))


def of_paired_shares(first: Array, other: Array) -> Estimate:
    """Return the share of `other` less that of `first`, with Tango's score interval."""
    count, gained, lost = len(first), int((other & ~first).sum()), int((first & ~other).sum())
    value = (gained - lost) / count

    def is_inside(difference: float) -> bool:
        linear = (2 * count - gained + lost) * difference - gained - lost
        root = math.sqrt(max(linear**2 + 8 * count * lost * difference * (1 - difference), 0))
        variance = count * ((root - linear) / (2 * count) + difference * (1 - difference))
        return (gained - lost - count * difference) ** 2 <= _Z**2 * variance

    def end(outside: float) -> float:
        inside = value
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_inside(middle) else (inside, middle)
        return inside

    return Estimate(value, end(-1), end(1))


def of_resamples(value: float, draws: Array, count: int, span: float) -> Estimate:
    """Return the interval from a figure's values on resamples of `count` examples.

    A resample holds nothing that the examples lack. By the rule of three, 3 in `count` may be of a
    kind that none of them is, and each of those may move the figure by `span` / `count`.
    """
    draws = draws[np.isfinite(draws)]
    if count < 2 or not draws.size or not math.isfinite(value):
        return Estimate(value, -math.inf, math.inf)
    # Resamples of few examples spread too little. This is Student's t over z, closely enough.
    widening = math.sqrt(count / (count - 1)) * (1 + 1.2 / (count - 1) + 4 / (count - 1) ** 3)
    low, middle, high = np.percentile(draws, [2.5, 50, 97.5]).tolist()
    # Where resamples are biased, as for a mean over rare classes, it holds them and the figure.
    below, above = max(value, middle) - low, high - min(value, middle)
    unseen = 3 * span / count
    return Estimate(
        value,
        value - math.hypot(widening * below, unseen),
        value + math.hypot(widening * above, unseen),
    )

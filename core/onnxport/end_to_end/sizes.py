"""The size that each resizing step gives, computed in the graph.

The steps round in Python's floats, as the frameworks do, and at an exact tie the last bit decides.
OpenVINO and browsers' GPUs have no float64, so that bit is worked out with small integers.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from onnxport._runner.steps.detection import ResizeShortSide
from onnxport._runner.steps.images import Resize
from onnxport.end_to_end.writer import count_of
from onnxport.graph.builder import Expr

_MANTISSA_BITS = 52
_EXPONENTS = np.arange(-18, 31)
_BITS_AT_ONCE = 8
"""A side times 2 to this power is exact even where a runtime divides integers in float32."""
_LARGEST_DENOMINATOR = 10_000


def of_resize(step: Resize, height: Expr, width: Expr) -> tuple[Expr, Expr]:
    rows, columns = (height.builder.constant([side]) for side in (step.height, step.width))
    if step.fit == "stretch":
        return rows, columns
    if step.fit == "inside_either_way":
        stays = height > width if step.height > step.width else ~(height > width)
        rows, columns = rows.where(stays, columns), columns.where(stays, rows)
    is_height_tighter = rows * width < columns * height
    by_height = ~is_height_tighter if step.fit == "cover" else is_height_tighter
    new, old = rows.where(by_height, columns), height.where(by_height, width)
    other = width.where(by_height, height)
    if step.rounding == "down":
        scaled = other * new / old
    else:
        scaled = _nearest(*_product(other * 2, new, old), step.rounding == "half_even")
    scaled = scaled.at_least(1)
    return new.where(by_height, scaled), scaled.where(by_height, new)


def of_short_side(step: ResizeShortSide, height: Expr, width: Expr) -> tuple[Expr, Expr]:
    short, long = height.at_most(width), height.at_least(width)
    is_capped, scaled = long * step.short > short * step.longest, short * step.longest
    capped = _nearest(scaled * 2 / long, (scaled * 2 % long).at_most(1), to_even=True)
    # In floats, scaled / long * long / short may fall just below `longest`.
    longest = step.longest - (_product(long, scaled, long)[1] < 0).to(np.int64)
    new_short = capped.where(is_capped, step.short)
    new_long = long.where(
        new_short.equals(short), longest.where(is_capped, long * step.short / short)
    )
    new_short, new_long = ((n - n % step.multiple).at_least(1) for n in (new_short, new_long))
    return new_long.where(width < height, new_short), new_short.where(width < height, new_long)


def as_fraction(share: float) -> Fraction | None:
    fraction = Fraction(share).limit_denominator(_LARGEST_DENOMINATOR)
    return fraction if float(fraction) == share and share > 0 else None


def share_of(side: Expr, share: float) -> Expr:
    """Return `max(int(share * side), 1)`."""
    fraction = as_fraction(share)
    assert fraction
    whole, excess = _product(
        side, *(side.builder.constant([n]) for n in fraction.as_integer_ratio())
    )
    return (whole - (excess < 0).to(np.int64)).at_least(1)


def halved_to_even(number: Expr) -> Expr:
    return _nearest(number, number * 0, to_even=True)


def _nearest(twice: Expr, excess: Expr, to_even: bool) -> Expr:
    """Round a number, of which twice is `twice` and a little more or less, as `excess` says."""
    at_a_tie = twice / 2 % 2 if to_even else 1
    return (twice + (excess + at_a_tie > 0).to(np.int64)) / 2


def _product(factor: Expr, above: Expr, below: Expr) -> tuple[Expr, Expr]:
    """Return the true whole part of `factor * (above / below)`, and the sign of what is left.

    That is the value in float64 less the whole part. It is -1 where the quotient was rounded down
    by so much that a product which should be whole is not.
    """
    whole, graph = factor * above / below, factor.builder
    powers = graph.constant(2.0**_EXPONENTS, np.float32)
    # Each is the position in `powers` of a number's leading bit.
    of_quotient = count_of(~(powers * below.to("f4") > above.to("f4")), 0) - 1
    # The bits that the quotient's mantissa has no room for, in units of 1 / below of its last.
    bits, lost = _MANTISSA_BITS - int(_EXPONENTS[0]) - of_quotient, above % below
    starts = np.arange(0, _MANTISSA_BITS - _EXPONENTS[0], _BITS_AT_ONCE)
    shifts = (bits - graph.constant(starts)).at_least(0).at_most(_BITS_AT_ONCE)
    factors = graph.constant(2 ** np.arange(_BITS_AT_ONCE + 1)).taken(0, shifts)
    for turn in range(len(starts)):
        lost = lost * factors.sliced(0, turn, turn + 1) % below
    is_low = lost * 2 < below
    # Just below a power of two, floats are twice as dense.
    of_product = count_of(powers < whole.to("f4") + (~is_low).to("f4") * 0.5, 0).at_least(1) - 1
    error = (lost.where(is_low, below - lost) * factor * 2).to("f4") * powers.taken(0, of_quotient)
    shows = (error > below.to("f4") * powers.taken(0, of_product)).to(np.int64)
    drift = shows * (1 - is_low.to(np.int64) * 2)
    return whole, drift.where((factor * above % below).equals(0), 1)

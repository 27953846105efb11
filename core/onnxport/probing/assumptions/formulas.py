"""How a number was computed from sizes, so that it can be worked out for other inputs.

Python's arithmetic is known exactly. A size that the model reads from a tensor is known only at the
sizes where the model was recorded, and is estimated from those elsewhere.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxport.spec import Sizes

Points = tuple[tuple[int, float], ...]
_LEAST_POWER = 1.5


@dataclass(frozen=True)
class SizeRead:
    """One size that the model read from a tensor."""

    key: Hashable


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    """Formulas, sizes and constants."""
    depth: int = 1

    @classmethod
    def of(cls, function: Callable[..., Any], *operands: Any) -> Formula:
        depths = (operand.depth for operand in operands if isinstance(operand, Formula))
        return cls(function, operands, 1 + max(depths, default=0))


@dataclass(frozen=True)
class Curve:
    """A size as a function of the axes."""

    start: float
    points: tuple[tuple[str, Points], ...]
    """For each axis that it depends on, its values along that axis."""
    is_sum: bool
    """The axes add up, as a cache and the new tokens do. Otherwise they multiply."""

    def at(self, sizes: Sizes) -> float:
        alone = [_interpolated(points, sizes[name]) for name, points in self.points]
        if self.is_sum or len(alone) == 1 or not self.start:
            value = sum(alone) - self.start * (len(alone) - 1)
        else:
            value = math.prod(alone) / self.start ** (len(alone) - 1)
        return round(value) if isinstance(self.start, int) else value


def evaluate(formula: Any, size_of: Callable[[Any], float]) -> Any:
    """Work a formula out. `size_of` gives the value of each `SizeRead` or `Curve` in it."""
    if isinstance(formula, Formula):
        return formula.function(*(evaluate(operand, size_of) for operand in formula.operands))
    return size_of(formula) if isinstance(formula, SizeRead | Curve) else formula


def parts_of(formula: Any) -> Iterator[Any]:
    yield formula
    for operand in formula.operands if isinstance(formula, Formula) else ():
        yield from parts_of(operand)


def reads_of(formula: Any) -> frozenset[SizeRead]:
    """Return the sizes in a formula. `min(height, width)` has one or the other, by the run."""
    return frozenset(part for part in parts_of(formula) if isinstance(part, SizeRead))


def axes_of(formula: Any) -> list[str]:
    curves = (part for part in parts_of(formula) if isinstance(part, Curve))
    return list(dict.fromkeys(name for curve in curves for name, _ in curve.points))


class SizeEstimates:
    """Estimates each size that the model reads, from the recordings so far."""

    def __init__(self) -> None:
        self._runs: list[tuple[Sizes, Mapping[Hashable, float]]] = []
        self._curves: dict[tuple[float | None, ...], Curve | float] = {}

    def add(self, sizes: Sizes, sizes_read: Mapping[Hashable, float]) -> None:
        self._runs.append((sizes, sizes_read))

    def in_axes(self, formula: Any) -> Any:
        """Return the formula with a curve or a constant for each size. Equal ones compare equal."""
        if isinstance(formula, Formula):
            return Formula.of(formula.function, *map(self.in_axes, formula.operands))
        if not isinstance(formula, SizeRead):
            return formula
        values = tuple(read.get(formula.key) for _, read in self._runs)
        if values not in self._curves:
            runs = zip(self._runs, values, strict=True)
            self._curves[values] = _fitted([(s, v) for (s, _), v in runs if v is not None])
        return self._curves[values]


def _fitted(seen: Sequence[tuple[Sizes, float]]) -> Curve | float:
    first, start = seen[0]
    names = [
        name
        for name in first
        if any(
            one != other and sizes | {name: others[name]} == others
            for (sizes, one), (others, other) in itertools.combinations(seen, 2)
        )
    ]
    points = []
    for name in names:
        on_line = [(s, v) for s, v in seen if all(s[n] == first[n] for n in names if n != name)]
        along = {sizes[name]: value for sizes, value in reversed(on_line)}
        points.append((name, tuple(sorted(along.items()))))
    curves = (Curve(start, tuple(points), is_sum) for is_sum in _forms(points))
    return min(curves, key=lambda c: sum(abs(c.at(s) - v) for s, v in seen)) if names else start


def _forms(points: Sequence[tuple[str, Points]]) -> tuple[bool, bool]:
    """Return whether the axes add up, the likelier answer first."""
    has_unit_slopes = all(p[-1][1] - p[0][1] == p[-1][0] - p[0][0] for _, p in points)
    return has_unit_slopes, not has_unit_slopes


def _interpolated(points: Points, size: int) -> float:
    index = bisect.bisect_left(points, size, key=lambda point: point[0])
    if len(points) == 1 or (index < len(points) and points[index][0] == size):
        return points[min(index, len(points) - 1)][1]
    if 0 < index < len(points):
        near, far = points[index - 1], points[index]
    else:
        # Two neighbours would not show the slope of a size that moves in steps.
        near, *others = points if index == 0 else points[::-1]
        apart = (p for p in others if max(p[0], near[0]) >= 2 * min(p[0], near[0]))
        far = next(apart, others[-1])
    if min(*near, *far) > 0:
        power = math.log(far[1] / near[1]) / math.log(far[0] / near[0])
        if power > _LEAST_POWER and math.isclose(power, round(power), rel_tol=1e-6):
            return near[1] * (size / near[0]) ** round(power)
    return max(0, near[1] + (far[1] - near[1]) * (size - near[0]) / (far[0] - near[0]))

"""Decides whether two sets of outputs differ by more than rounding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._support.dtypes import epsilon
from onnxport.comparing.rows import same_rows
from onnxport.comparing.scale import Scale, distance, finite, magnitude
from onnxport.spec import Array

TOLERANCE = 2e-5
"""Of the movement. Errors beyond it pass only if the model's own rounding explains them."""
_NOISE_FACTOR = 10
_NOISE_CAP = 1e-2
_GROSS = 1e-2


@dataclass(frozen=True)
class Reruns:
    """The model's outputs on the same input again. They cost time, so they are drawn one by one."""

    rounded_otherwise: Iterable[Sequence[Array]] = ()
    ties_broken_otherwise: Iterable[Sequence[Array]] = ()


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: float | None = 0.0
    """The largest error as a share of the movement. None where shapes differ or nothing ran."""
    absolute_error: float = 0.0
    ties: int = 0
    problem: str = ""


@dataclass
class _Doubt:
    """What the reruns so far say about one output."""

    noise: float = 0.0
    wildest: float = 0.0
    deviation: Array | float = 0.0
    alternatives: list[Array] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    names: Sequence[str]
    scales: Sequence[Scale]
    tolerance: float = TOLERANCE

    def judge(
        self,
        expected: Sequence[Array],
        actual: Sequence[Array],
        reruns: Reruns | None = None,
        gross_only: bool = False,
    ) -> Verdict:
        for name, wanted, got in zip(self.names, expected, actual, strict=True):
            if wanted.dtype != got.dtype:
                return Verdict(False, None, problem=f"{name} is {got.dtype}, not {wanted.dtype}")
        doubts = [_Doubt() for _ in expected]
        reruns = reruns or Reruns()
        rounded, tied = iter(reruns.rounded_otherwise), iter(reruns.ties_broken_otherwise)
        while not (verdict := self._all(expected, actual, doubts, gross_only)).passed:
            could_be_noise = gross_only or (verdict.error is not None and verdict.error < 0.5)
            rerun = next(rounded, None) if could_be_noise else None
            breaks_ties = rerun is None
            if (rerun := rerun or next(tied, None)) is None:
                break
            for item in zip(doubts, self.scales, expected, rerun, strict=True):
                _learn(*item, breaks_ties)
        return verdict

    def _all(
        self, expected: Sequence[Array], actual: Sequence[Array], doubts: list[_Doubt], gross: bool
    ) -> Verdict:
        items = zip(self.names, self.scales, expected, actual, doubts, strict=True)
        verdicts = [self._one(*item, gross) for item in items]
        if detections := self._detections(expected, verdicts):
            rows = same_rows(
                [expected[index] for index in detections],
                [actual[index] for index in detections],
                list(zip(*(doubts[index].alternatives for index in detections), strict=True)),
                self.tolerance,
            )
            for index in detections if rows is not None else ():
                verdicts[index] = Verdict(True, ties=rows or 0 if index == detections[0] else 0)
        if failed := [verdict for verdict in verdicts if not verdict.passed]:
            return failed[0]
        return Verdict(
            True,
            max(verdict.error or 0.0 for verdict in verdicts),
            max(verdict.absolute_error for verdict in verdicts),
            sum(verdict.ties for verdict in verdicts),
        )

    def _detections(self, expected: Sequence[Array], verdicts: list[Verdict]) -> list[int]:
        """The outputs that have as many rows as the first one that failed."""
        failed = next((a for a, v in zip(expected, verdicts, strict=True) if not v.passed), None)
        if failed is None or not failed.ndim:
            return []
        lead = 2 if failed.ndim > 1 and len(failed) == 1 else 1
        return [i for i, array in enumerate(expected) if array.shape[:lead] == failed.shape[:lead]]

    def _one(
        self, name: str, scale: Scale, expected: Array, actual: Array, doubt: _Doubt, gross: bool
    ) -> Verdict:
        if gross and scale.variable_length:
            return Verdict(True)
        if expected.shape != actual.shape:
            problem = f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}"
            return Verdict(False, None, problem=problem)
        gap, eps = distance(expected, actual), epsilon(expected.dtype)
        overall, each = scale.of(expected)
        allowed: Array | float = 0.0
        if gross and eps:
            # Near overflow, which side of it a sum lands on is a matter of rounding.
            overflows = magnitude(expected) > 1e15 or np.isinf(doubt.wildest)
            gap = np.where(overflows | ~np.isfinite(expected.astype(np.float64)), 0, gap)
            overall = each = max(overall, scale.movement)
            # Saturated gates can make a model so unstable here that the probe says nothing.
            allowed = max(_GROSS, self.tolerance) * overall + 1e4 * doubt.wildest
        if eps:
            limit = max(self.tolerance, 2 * eps)
            noise = min(_NOISE_FACTOR * doubt.noise, max(_NOISE_CAP, 50 * eps) * overall)
            allowed = allowed + limit * (each + overall / 20) + 4 * eps * finite(expected) + noise
        wrong = gap > allowed
        # Where the model's own answer flips with rounding, either answer is right.
        tied = wrong & (doubt.deviation > allowed)
        if eps:
            tied &= gap <= 2 * np.max(doubt.deviation, initial=0)
        wrong &= ~tied
        worst = float(np.max(gap, where=~tied, initial=0))
        error = worst / overall if overall else float(worst > 0)
        verdict = Verdict(True, error if np.isfinite(error) else None, worst, int(tied.sum()))
        if not wrong.any() or (gross and not eps and wrong.mean() < _GROSS):
            return verdict
        if not np.isfinite(worst):
            problem = "has NaN or infinity in other places than the model's"
        elif eps:
            problem = f"is off by {worst:.2g}, which is {error:.2g} of how far the input moves it"
            if worst < _NOISE_FACTOR * doubt.noise:
                problem += ". The model's own rounding is about as large: too noisy to verify"
        else:
            problem = f"differs in {int(wrong.sum())} of {wrong.size} values"
        return replace(verdict, passed=False, problem=f"{name} {problem}")


def _learn(doubt: _Doubt, scale: Scale, expected: Array, other: Array, breaks_ties: bool) -> None:
    if breaks_ties:
        doubt.alternatives.append(other)
    if other.shape != expected.shape:
        return
    gap, eps = distance(expected, other), epsilon(expected.dtype)
    if breaks_ties:
        doubt.deviation = np.maximum(doubt.deviation, gap)
        return
    # A huge constant's last digit and a flipped decision are not the noise of the other elements.
    gap = gap - 2 * eps * finite(expected)
    doubt.wildest = max(doubt.wildest, float(np.max(gap, initial=0)))
    smooth = gap <= max(_NOISE_CAP, 50 * eps) * scale.of(expected)[0]
    doubt.noise = max(doubt.noise, float(np.max(gap, where=smooth, initial=0)))

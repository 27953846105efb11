"""Decides whether a file's outputs differ from the model's by more than rounding.

No fixed tolerance can do that. `allclose(rtol=1e-3, atol=1e-5)` accepts all zeros for outputs near
1e-9, and rejects a correct export of a deep network whose outputs are near 1e4. So the comparison
goes in up to three steps, and nearly every probe ends at the first:

1. Each float may differ by `TOLERANCE` times the output's variation across inputs (see `scale`),
   plus a few units in the last place. Integers and booleans must be equal.
2. If that fails, the model runs again with different rounding: with the last bit of its inputs
   changed, and then in float64. How far those runs land from the first is the noise that the model
   has anyway, and the file is allowed a multiple of it, up to a cap.
3. If that fails too, the model runs again with each argmax, sort and threshold decided on slightly
   moved values. An element whose value changes in such a run depends on a tie, so the file may
   differ there, and only there. Detections are then compared as sets of rows (see `rows`).

Each allowance thus comes from what the model itself does, never from what the file returned.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._support.dtypes import epsilon
from onnxport.comparing.rows import count_tied_rows, leading_axes
from onnxport.comparing.scale import Scale, distance, finite_abs, magnitude
from onnxport.spec import Array

TOLERANCE = 2e-5
"""Allowed error, as a fraction of how much the output varies across inputs."""
_ULPS = 4
"""Allowed on top of that, in units in the last place, for values with a large constant offset."""
_OVERALL_SHARE = 1 / 20
"""Every element also gets this part of the whole output's limit, even if it never varies."""
_NOISE_FACTOR = 10
"""The file may be off by this many times the model's own rounding noise."""
_NOISE_CAP = 1e-2
"""But noise never excuses more than this fraction of the output's variation."""
_BEYOND_NOISE = 0.5
"""A relative error this large is not rounding, so the model is not run again to find out."""
_GROSS_ERROR = 1e-2
"""On extreme inputs: the allowed relative error, and the share of integers that may differ."""
_GROSS_NOISE_FACTOR = 1e4
_NEAR_OVERFLOW = 1e15


@dataclass(frozen=True)
class Reruns:
    """The model's outputs on the same input again. Each costs a run, so they are made on demand."""

    other_rounding: Iterable[Sequence[Array]] = ()
    other_tie_breaks: Iterable[Sequence[Array]] = ()


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: float | None = 0.0
    """The largest error as a fraction of the variation. None if shapes differ or nothing ran."""
    absolute_error: float = 0.0
    ties: int = 0
    problem: str = ""

    @classmethod
    def not_comparable(cls, problem: str) -> Verdict:
        return cls(False, None, problem=problem)


@dataclass
class _Instability:
    """What the reruns so far show about one output of the model."""

    noise: float = 0.0
    """The largest change from rounding alone, among changes small enough to be noise."""
    largest_change: float = 0.0
    """The largest change from rounding, however large."""
    tie_change: Array | float = 0.0
    """For each element, the largest change from breaking ties differently."""
    tie_results: list[Array] = field(default_factory=list)

    def add_rounding(self, expected: Array, rerun: Array, scale: Scale) -> None:
        if rerun.shape != expected.shape:
            return
        eps = epsilon(expected.dtype)
        # The last digits of one huge element say nothing about the noise of the others.
        change = distance(expected, rerun) - 2 * eps * finite_abs(expected)
        self.largest_change = max(self.largest_change, float(np.max(change, initial=0)))
        # Nor does a jump, where rounding has flipped a decision.
        is_noise = change <= _noise_cap(eps) * scale.variation_for(expected)[0]
        self.noise = max(self.noise, float(np.max(change, where=is_noise, initial=0)))

    def add_tie_break(self, expected: Array, rerun: Array) -> None:
        self.tie_results.append(rerun)
        if rerun.shape == expected.shape:
            self.tie_change = np.maximum(self.tie_change, distance(expected, rerun))


@dataclass(frozen=True)
class _Output:
    """One output of the model and of the file, on one probe."""

    name: str
    scale: Scale
    expected: Array
    actual: Array
    instability: _Instability = field(default_factory=_Instability)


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
        """`gross_only` is for extreme inputs, on which a correct file may lose many digits."""
        outputs = [
            _Output(*parts) for parts in zip(self.names, self.scales, expected, actual, strict=True)
        ]
        for output in outputs:
            if output.actual.dtype != output.expected.dtype:
                return Verdict.not_comparable(
                    f"{output.name} is {output.actual.dtype}, not {output.expected.dtype}"
                )
        reruns = reruns or Reruns()
        roundings, tie_breaks = iter(reruns.other_rounding), iter(reruns.other_tie_breaks)
        while not (verdict := self._judge_all(outputs, gross_only)).passed:
            is_small = verdict.error is not None and verdict.error < _BEYOND_NOISE
            if (is_small or gross_only) and (rerun := next(roundings, None)) is not None:
                for output, array in zip(outputs, rerun, strict=True):
                    output.instability.add_rounding(output.expected, array, output.scale)
            elif (rerun := next(tie_breaks, None)) is not None:
                for output, array in zip(outputs, rerun, strict=True):
                    output.instability.add_tie_break(output.expected, array)
            else:
                break
        return verdict

    def _judge_all(self, outputs: list[_Output], gross_only: bool) -> Verdict:
        verdicts = [self._judge_one(output, gross_only) for output in outputs]
        verdicts = self._with_rows_as_sets(outputs, verdicts)
        if failed := [verdict for verdict in verdicts if not verdict.passed]:
            return failed[0]
        return Verdict(
            True,
            max(verdict.error or 0.0 for verdict in verdicts),
            max(verdict.absolute_error for verdict in verdicts),
            sum(verdict.ties for verdict in verdicts),
        )

    def _with_rows_as_sets(self, outputs: list[_Output], verdicts: list[Verdict]) -> list[Verdict]:
        """Give a failed output a second chance as a column of a table of detections.

        The table's other columns are the outputs with as many rows, such as boxes beside scores.
        """
        failed = (o.expected for o, v in zip(outputs, verdicts, strict=True) if not v.passed)
        if (first := next(failed, None)) is None or not first.ndim:
            return verdicts
        lead = leading_axes(first)
        columns = {
            i: o for i, o in enumerate(outputs) if o.expected.shape[:lead] == first.shape[:lead]
        }
        tie_results = (output.instability.tie_results for output in columns.values())
        tied_rows = count_tied_rows(
            [output.expected for output in columns.values()],
            [output.actual for output in columns.values()],
            list(zip(*tie_results, strict=True)),
            self.tolerance,
        )
        if tied_rows is None:
            return verdicts
        others = [verdict for index, verdict in enumerate(verdicts) if index not in columns]
        return [*others, Verdict(True, ties=tied_rows)]

    def _judge_one(self, output: _Output, gross_only: bool) -> Verdict:
        expected, actual, instability = output.expected, output.actual, output.instability
        if gross_only and output.scale.variable_length:
            return Verdict(True)
        if expected.shape != actual.shape:
            return Verdict.not_comparable(
                f"{output.name} has the shape {list(actual.shape)}, not {list(expected.shape)}"
            )
        is_float = bool(epsilon(expected.dtype))
        gap = distance(expected, actual)
        if gross_only and is_float:
            # Near overflow, rounding alone decides whether a sum becomes infinite.
            overflows = magnitude(expected) > _NEAR_OVERFLOW or np.isinf(instability.largest_change)
            gap = np.where(overflows | ~np.isfinite(expected.astype(np.float64)), 0, gap)
        variation, allowed = self._limits(output, gross_only)

        # Where the model's own answer flips with a tie, the file may have either answer.
        wrong = gap > allowed
        tied = wrong & (instability.tie_change > allowed)
        if is_float:
            tied &= gap <= 2 * np.max(instability.tie_change, initial=0)
        wrong &= ~tied

        worst = float(np.max(gap, where=~tied, initial=0))
        error = worst / variation if variation else float(worst > 0)
        verdict = Verdict(True, error if np.isfinite(error) else None, worst, int(tied.sum()))
        if not wrong.any() or (gross_only and not is_float and wrong.mean() < _GROSS_ERROR):
            return verdict
        if not np.isfinite(worst):
            problem = "has NaN or infinity in other places than the model's"
        elif is_float:
            problem = f"is off by {worst:.2g} (relative {error:.2g}, limit {self.tolerance:g})"
            if worst < _NOISE_FACTOR * instability.noise:
                problem += ". The model's own rounding is about as large: too noisy to verify"
        else:
            problem = f"differs in {int(wrong.sum())} of {wrong.size} values"
        return replace(verdict, passed=False, problem=f"{output.name} {problem}")

    def _limits(self, output: _Output, gross_only: bool) -> tuple[float, Array | float]:
        """The variation that errors are relative to, and each element's allowed absolute error."""
        scale, instability, eps = output.scale, output.instability, epsilon(output.expected.dtype)
        overall, per_element = scale.variation_for(output.expected)
        if not eps:
            return overall, 0.0
        gross = 0.0
        if gross_only:
            overall = per_element = max(overall, scale.variation)
            # Saturated gates can make a model so unstable here that the probe shows nothing.
            gross = max(_GROSS_ERROR, self.tolerance) * overall
            gross += _GROSS_NOISE_FACTOR * instability.largest_change
        # float16 and bfloat16 cannot resolve the usual tolerance.
        relative = max(self.tolerance, 2 * eps) * (per_element + _OVERALL_SHARE * overall)
        last_digits = _ULPS * eps * finite_abs(output.expected)
        noise = min(_NOISE_FACTOR * instability.noise, _noise_cap(eps) * overall)
        return overall, gross + relative + last_digits + noise


def _noise_cap(eps: float) -> float:
    """In float16 and bfloat16, ordinary rounding alone comes near the usual cap."""
    return max(_NOISE_CAP, 50 * eps)

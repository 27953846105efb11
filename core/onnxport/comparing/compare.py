"""Decides whether a file's outputs differ from the model's by more than rounding.

No fixed tolerance can do that. `allclose(rtol=1e-3, atol=1e-5)` accepts all zeros for outputs near
1e-9, and rejects a correct export of a deep network whose outputs are near 1e4. So the comparison
goes in up to four steps, and nearly every probe ends at the first:

1. Each float may differ by `TOLERANCE` times the output's variation across inputs (see `scale`),
   plus a few units in the last place. Integers and booleans must be equal.
2. If that fails, the model runs again with different rounding: with the last bit of its inputs
   changed, and then in float64. How far those runs land from the first is the noise that the model
   has anyway, and the file is allowed a multiple of it, up to a cap.
3. If that fails too, the model runs again with each argmax, sort and threshold decided on slightly
   moved values. An element whose value changes in such a run depends on a tie, so the file may
   differ there, and only there. Detections are then compared as sets of rows (see `rows`).
4. A few elements may be ill-conditioned, as `log(x)` is near zero. One is set aside, and counted,
   if a rerun moves that very element by a tenth of the file's error or more.

Special values, such as a constant image, can make a whole model ill-conditioned. So on those any
number of elements may be set aside, and so are those for which the model itself gives NaN.

Each allowance thus comes from what the model itself does, never from what the file returned.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport._support.arrays import epsilon
from onnxport.comparing.rows import (
    count_tied_rows,
    differ_like_reruns,
    displaced,
    leading_axes,
    row_noise,
)
from onnxport.comparing.scale import Scale, distance, finite_abs, magnitude
from onnxport.result import ProbeKind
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
"""A relative error this large is more likely a tie than rounding, so ties are tried first."""
_FEW = 0.01
"""The share of an output's elements that may be set aside, though two always may."""
_UNMOVED_BY_CHANCE = 0.05
"""On special values: how many more elements may be tied, as a share of those seen to be."""
_SPECIAL_ERROR = 1e-3
"""The allowed relative error on special values, where runtimes' polynomials are at their worst."""
_GROSS_ERROR = 1e-2
"""On extreme inputs: the allowed relative error, and the share of integers that may differ."""
_GROSS_NOISE_FACTOR = 1e4
_NEAR_OVERFLOW = 1e15


@dataclass(frozen=True)
class Reruns:
    """The model's outputs on the same input again. Each costs a run, so they are made on demand."""

    other_rounding: Iterable[Sequence[Array]] = ()
    other_tie_breaks: Iterable[Sequence[Array]] = ()
    every_result_moved: Iterable[Sequence[Array]] = ()
    """These only show which elements are ill-conditioned. They never widen the tolerance."""
    wider_tie_breaks: Iterable[Sequence[Array]] = ()
    """With ties as wide as the model's own noise at each decision. They are the last resort."""
    in_float64: Iterable[Sequence[Array]] = ()
    """It follows the other roundings, and is empty for a model that cannot run in float64."""


@dataclass(frozen=True)
class Verdict:
    """Whether the file's outputs on one input agree with the model's, and how closely."""

    passed: bool
    error: float | None = 0.0
    """The largest error as a fraction of the variation. None if shapes differ or nothing ran."""
    absolute_error: float = 0.0
    ties: int = 0
    problem: str = ""
    set_aside: int = 0
    too_noisy: bool = False
    """The model's own rounding moves much of the output as far as the file is off."""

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
    rounding_results: list[Array] = field(default_factory=list)
    element_change: Array | float = 0.0
    """For each element, the largest change from rounding."""
    element_results: list[Array] = field(default_factory=list)
    changes_shape: bool = False
    from_float64: float = math.inf
    """How far the model is from its own run in float64, if that is known."""

    def add_element_changes(self, expected: Array, rerun: Array) -> None:
        self.element_results.append(rerun)
        if rerun.shape == expected.shape:
            self.element_change = np.maximum(self.element_change, distance(expected, rerun))
        self.changes_shape |= rerun.shape != expected.shape

    def add_rounding(self, expected: Array, rerun: Array, scale: Scale) -> None:
        self.rounding_results.append(rerun)
        self.add_element_changes(expected, rerun)
        if rerun.shape != expected.shape:
            return
        eps = epsilon(expected.dtype)
        # The last digits of one huge element say nothing about the noise of the others.
        change = distance(expected, rerun) - 2 * eps * finite_abs(expected)
        self.largest_change = max(self.largest_change, float(np.max(change, initial=0)))
        # Nor does a jump, where rounding has flipped a decision or swapped two detections.
        is_noise = change <= _noise_cap(eps) * scale.variation_for(expected)[0]
        if eps:
            is_noise &= ~displaced(expected, rerun, _noise_cap(eps) / _NOISE_FACTOR)
        self.noise = max(self.noise, float(np.max(change, where=is_noise, initial=0)))

    def add_tie_break(self, expected: Array, rerun: Array) -> None:
        self.tie_results.append(rerun)
        self.changes_shape |= rerun.shape != expected.shape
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
    """Compares the outputs of a file with the model's, each against its own scale."""

    names: Sequence[str]
    scales: Sequence[Scale]
    tolerance: float = TOLERANCE
    selects_rows: bool = False
    """The model is known to choose its rows by their values, even if it always finds as many."""

    def judge(
        self,
        expected: Sequence[Array],
        actual: Sequence[Array],
        reruns: Reruns | None = None,
        kind: ProbeKind = ProbeKind.VALUES,
    ) -> Verdict:
        """Decide whether `actual` agrees with `expected`, making reruns only as they are needed.

        On extreme inputs a correct file may lose many digits, so only gross errors count.
        """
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
        moved, wider = iter(reruns.every_result_moved), iter(reruns.wider_tie_breaks)
        exact = iter(reruns.in_float64)

        def learn(source: Iterator[Sequence[Array]]) -> bool:
            """Make the next rerun of one kind, if there is one left."""
            if (rerun := next(source, None)) is None:
                return False
            for output, array in zip(outputs, rerun, strict=True):
                if source is roundings or source is exact:
                    output.instability.add_rounding(output.expected, array, output.scale)
                    if source is exact and array.shape == output.expected.shape:
                        gap = distance(output.expected, array)
                        output.instability.from_float64 = float(gap.max(initial=0))
                elif source is tie_breaks or source is wider:
                    output.instability.add_tie_break(output.expected, array)
                else:
                    output.instability.add_element_changes(output.expected, array)
            return True

        while not (verdict := self._judge_all(outputs, kind)).passed:
            is_small = verdict.error is not None and verdict.error < _BEYOND_NOISE
            rounding_first = is_small or kind is ProbeKind.EXTREME
            order = (
                (roundings, exact, tie_breaks) if rounding_first else (tie_breaks, roundings, exact)
            )
            if not any(map(learn, (*order, moved, wider))):
                break
        return verdict

    def largest_error(self, expected: Sequence[Array], actual: Sequence[Array]) -> float | None:
        """Return the relative error of the worst float output. None if one cannot be compared."""
        outputs = zip(self.names, self.scales, expected, actual, strict=True)
        floats = [_Output(*parts) for parts in outputs if epsilon(parts[2].dtype)]
        errors = [self._judge_one(output, ProbeKind.VALUES).error for output in floats]
        return None if None in errors else max((error or 0.0 for error in errors), default=0.0)

    def _judge_all(self, outputs: list[_Output], kind: ProbeKind) -> Verdict:
        verdicts = [self._judge_one(output, kind) for output in outputs]
        verdicts = self._with_rows_as_sets(outputs, verdicts)
        if failed := [verdict for verdict in verdicts if not verdict.passed]:
            return min(failed, key=lambda verdict: verdict.too_noisy)
        return Verdict(
            True,
            max(verdict.error or 0.0 for verdict in verdicts),
            max(verdict.absolute_error for verdict in verdicts),
            sum(verdict.ties for verdict in verdicts),
            set_aside=sum(verdict.set_aside for verdict in verdicts),
        )

    def _with_rows_as_sets(self, outputs: list[_Output], verdicts: list[Verdict]) -> list[Verdict]:
        """Give a failed output a second chance as a column of a table of detections.

        The table's other columns are the outputs with as many rows, such as boxes beside scores.
        """
        failed = (o.expected for o, v in zip(outputs, verdicts, strict=True) if not v.passed)
        if (first := next(failed, None)) is None or not first.ndim:
            return verdicts
        # One table may span the first axis, or each item of a batch may have its own.
        splits = [(leading_axes(first), [slice(None)])]
        if first.ndim > 1 and len(first) > 1:
            splits.append((2, [slice(item, item + 1) for item in range(len(first))]))
        for lead, items in splits:
            shape = first.shape[:lead]
            columns = {i: o for i, o in enumerate(outputs) if o.expected.shape[:lead] == shape}
            if len(items) > 1 and any(o.actual.shape[:1] != shape[:1] for o in columns.values()):
                break
            found = [self._judge_table(list(columns.values()), item) for item in items]
            others = [verdict for index, verdict in enumerate(verdicts) if index not in columns]
            if all(verdict.passed for verdict in found):
                return [*others, Verdict(True, ties=sum(verdict.ties for verdict in found))]
            if all(verdict.passed or verdict.too_noisy for verdict in found):
                return [*others, *(replace(verdicts[index], too_noisy=True) for index in columns)]
        return verdicts

    def _judge_table(self, columns: list[_Output], item: slice) -> Verdict:
        """Compare some outputs as one set of rows, in a part of their first axis."""

        def tables(results: Iterable[list[Array]]) -> list[list[Array]]:
            return [[np.atleast_1d(a)[item] for a in run] for run in zip(*results, strict=True)]

        if not (tie_results := tables(o.instability.tie_results for o in columns)):
            return Verdict(False)
        expected, actual = tables([o.expected, o.actual] for o in columns)
        roundings = tables(o.instability.rounding_results for o in columns)
        noise = row_noise(expected, roundings, _NOISE_CAP / _NOISE_FACTOR)
        tolerances = list(self.tolerance + _NOISE_FACTOR * noise)
        tied_rows = count_tied_rows(expected, actual, tie_results, tolerances, self.selects_rows)
        if tied_rows is not None:
            return Verdict(True, ties=tied_rows)
        moved = tables(o.instability.element_results for o in columns)
        is_noise = differ_like_reruns(expected, actual, moved, _NOISE_CAP, self.selects_rows)
        return Verdict(False, too_noisy=is_noise)

    def _judge_one(self, output: _Output, kind: ProbeKind) -> Verdict:
        expected, actual, instability = output.expected, output.actual, output.instability
        gross_only, is_special = kind is ProbeKind.EXTREME, kind is ProbeKind.SPECIAL
        if gross_only and output.scale.variable_length:
            return Verdict(True)
        if is_special and instability.changes_shape:
            return Verdict(True, set_aside=expected.size)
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
        variation, allowed = self._limits(output, kind)
        if not (wrong := gap > allowed).any():
            # This is how nearly every probe ends, and the rest takes many passes over the output.
            return _passing(float(gap.max(initial=0)), variation)

        # Where the model's own answer flips with a tie, the file may have either answer.
        tied = wrong & (instability.tie_change > allowed)
        if is_float:
            tied &= gap <= 2 * np.max(instability.tie_change, initial=0)
            # A small jump and the usual error may exceed the limit only together.
            tied |= wrong & (gap <= allowed + instability.tie_change) & np.isfinite(gap)
        wrong &= ~tied

        aside = wrong & _ill_conditioned(output, gap, allowed, is_special)
        if is_special or aside.sum() <= _few_of(expected):
            wrong, gap = wrong & ~aside, np.where(aside, 0, gap)

        worst = float(np.max(gap, where=~tied, initial=0))
        verdict = _passing(worst, variation, int(tied.sum()))
        if not wrong.any() or (gross_only and not is_float and wrong.mean() < _GROSS_ERROR):
            return replace(verdict, set_aside=int(aside.sum()))
        # A few elements that jump make no model noisy, so many must move nearly as far.
        noisy = _NOISE_FACTOR * instability.element_change >= np.median(gap[wrong])
        is_noise = np.sum(noisy) > max(wrong.sum() / 2, _few_of(expected))
        is_noise &= worst <= _NOISE_FACTOR**2 * np.max(instability.element_change)
        # A model may be sensitive to its input and still compute exactly. That excuses nothing.
        is_noise &= not is_float or worst <= _NOISE_FACTOR**2 * instability.from_float64
        if not np.isfinite(worst):
            problem = "has NaN or infinity in other places than the model's"
        elif is_float:
            error = _relative(worst, variation)
            problem = f"is off by {worst:.2g} (relative {error:.2g}, limit {self.tolerance:g})"
        else:
            problem = f"differs in {int(wrong.sum())} of {wrong.size} values"
        problem = f"{output.name} {problem}"
        return replace(verdict, passed=False, problem=problem, too_noisy=bool(is_noise))

    def _limits(self, output: _Output, kind: ProbeKind) -> tuple[float, Array | float]:
        """Return the variation that errors are relative to, and each element's allowed error."""
        scale, instability, eps = output.scale, output.instability, epsilon(output.expected.dtype)
        overall, per_element = scale.variation_for(output.expected)
        if not eps:
            return overall, 0.0
        gross: Array | float = 0.0
        if kind is ProbeKind.SPECIAL:
            # Tiny outputs are not held to a finer limit than usual ones.
            overall, per_element = scale.variation_for(output.expected, may_shrink=False)
            gross = _SPECIAL_ERROR * (per_element + _OVERALL_SHARE * overall)
        elif kind is ProbeKind.EXTREME:
            overall = per_element = max(overall, scale.variation)
            # Saturated gates can make a model so unstable here that the probe shows nothing.
            gross = max(_GROSS_ERROR, self.tolerance) * overall
            gross += _GROSS_NOISE_FACTOR * instability.largest_change
        # float16 and bfloat16 cannot resolve the usual tolerance.
        relative = max(self.tolerance, 2 * eps) * (per_element + _OVERALL_SHARE * overall)
        last_digits = _ULPS * eps * finite_abs(output.expected)
        noise = min(_NOISE_FACTOR * instability.noise, _noise_cap(eps) * overall)
        return overall, gross + relative + last_digits + noise


def _relative(error: float, variation: float) -> float:
    return error / variation if variation else float(error > 0)


def _passing(absolute_error: float, variation: float, ties: int = 0) -> Verdict:
    error = _relative(absolute_error, variation)
    return Verdict(True, error if np.isfinite(error) else None, absolute_error, ties)


def _ill_conditioned(
    output: _Output, gap: Array, allowed: Array | float, is_special: bool
) -> Array:
    """Mark the elements in which the model's own reruns are nearly as far off as the file."""
    change = output.instability.element_change
    if not is_special:
        return gap <= _NOISE_FACTOR * change
    tie_change = np.broadcast_to(output.instability.tie_change, gap.shape)
    if not epsilon(output.expected.dtype):
        # An integer that moved at all may take any other value.
        moved = found = np.maximum(change, tie_change) > 0
    else:
        if np.sum(_NOISE_FACTOR * change > allowed) > _few_of(gap):
            # So much moves that a few reruns cannot show each element's own worst case.
            change = np.max(change)
        moved = tie_change > allowed
        found = moved & (gap <= _NOISE_FACTOR * np.max(tie_change, initial=0))
        found |= (gap <= _NOISE_FACTOR * change) | np.isnan(output.expected.astype(np.float64))
    # Among many tied elements, a few stay in place in every rerun by chance.
    others = (gap > allowed) & ~found
    return found | others if others.sum() <= _UNMOVED_BY_CHANCE * moved.sum() else found


def _few_of(array: Array) -> float:
    return max(2, _FEW * array.size)


def _noise_cap(eps: float) -> float:
    """Return the largest share of an output's variation that noise may excuse.

    In float16 and bfloat16, ordinary rounding alone comes near the usual cap.
    """
    return max(_NOISE_CAP, 50 * eps)

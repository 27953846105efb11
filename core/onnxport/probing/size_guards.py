"""Adds probes where the conditions that an exporter assumed about sizes stop holding.

`torch.export` follows one side of each branch on a size, and notes the condition as a guard. The
ONNX file keeps the branch and loses the guard. Unlike the conditions of the trace analysis, a guard
is a formula, so the size at which it flips is found exactly and without running the model.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxport._support import context
from onnxport._torch.guards import Guard
from onnxport.building.inputs.plan import MAX_ELEMENTS, nearest_allowed
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.sizes import REQUIRED_PROBE_BUDGET, SizeSurvey
from onnxport.spec import Sizes

_LARGEST_INPUT = MAX_ELEMENTS / 8
"""A guard that flips only beyond this many values protects an index from overflow."""


def probe_past_guards(survey: SizeSurvey, guards: Sequence[Guard] | None) -> None:
    """For a model that was analysed without the tracer. Raises if a probe would cost too much."""
    if guards is None:
        context.caveat(
            "Neither a trace nor torch.export showed the model's conditions on sizes, so some of "
            "them were only guessed."
        )
    for guard in guards or ():
        # Each axis alone, and then all of them at once for a guard such as `min(h, w) <= 128`.
        for names in dict.fromkeys([*zip(guard.axes), tuple(guard.axes)]):
            for before, after in _flips(survey, guard, names):
                if survey.estimate(after) > REQUIRED_PROBE_BUDGET:
                    raise _too_large(survey, names[0], before[names[0]])
                if survey.probes.at(after) is None and len(names) == 1:
                    survey.nearest(names[0], after[names[0]])


def _flips(survey: SizeSurvey, guard: Guard, names: Sequence[str]) -> Iterator[tuple[Sizes, Sizes]]:
    """The sizes just before and after each point at which the two sides change their order."""

    def sizes_at(size: int) -> Sizes:
        return survey.base | {name: nearest_allowed(survey.axes[name], size) for name in names}

    def side(size: int) -> int | None:
        return guard.side(sizes_at(size))

    def first_change(near: int, far: int) -> tuple[int, int]:
        start = side(near)
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if side(middle) == start else (near, middle)
        return near, far

    example = survey.base[names[0]]
    powers = [2**n for n in range(31) if survey.plan.elements(sizes_at(2**n)) <= _LARGEST_INPUT]
    upwards, downwards = [n for n in powers if n > example], [n for n in powers if n < example]
    for outwards in (upwards, downwards[::-1]):
        for near, far in itertools.pairwise([example, *outwards]):
            # Between two steps the order can change twice: from below to equal, and then to above.
            for _ in range(2):
                if None not in (side(near), side(far)) and side(near) != side(far):
                    last, near = first_change(near, far)
                    yield sizes_at(last), sizes_at(near)


def _too_large(survey: SizeSurvey, name: str, last_safe: int) -> VerificationError:
    safe = format_dynamic(replace(survey.axes[name], max=last_safe))
    return VerificationError(
        f"torch.export captured the model only up to {name}={last_safe}, and a larger size is too "
        "large to try.",
        suggestions=[Suggestion("Limit the axis with", {"dynamic": [safe]})],
    )

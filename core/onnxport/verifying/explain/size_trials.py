"""Runs a wrong file at further sizes, to learn at which it is right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxport.building.inputs.plan import multiples_between
from onnxport.probing.probes import Probe
from onnxport.probing.sizes import OPTIONAL_PROBE_BUDGET, SizeSurvey
from onnxport.result import ProbeKind
from onnxport.spec import Axis, Sizes
from onnxport.verifying.check import FileCheck

SERIES_BUDGET = 1e8
"""What one series of runs may cost, in tensor elements as in `probing.sizes`."""
LEAST_RUNS = 6
DENSE_RUNS = 64
"""So many right sizes leave a chance of 4% to miss a fault at one size in twenty."""
STEPS_PAST_A_BOUND = (1, 2, 3, 5, 8, 13, 4, 6, 7, 9, 10, 11, 12)

_Key = frozenset[tuple[str, int]]


class SizeTrials:
    """The file should stay loaded while this is in use."""

    def __init__(self, check: FileCheck, survey: SizeSurvey, failed: Probe) -> None:
        self._check, self._survey = check, survey
        self._largest_cost = max(
            survey.estimate(failed.sizes), 4 * survey.cost, OPTIONAL_PROBE_BUDGET
        )
        self._outcomes: dict[_Key, bool | None] = {frozenset(survey.base.items()): True}
        cheap = max(survey.estimate(failed.sizes), 4 * survey.cost, SERIES_BUDGET / DENSE_RUNS)
        for probe in list(survey.probes):
            # A wrong answer costs several reruns of the model, and a far corner says nothing about
            # any one axis. If the advised range holds it, the trial of that advice still runs it.
            moved = sum(size != survey.base[name] for name, size in probe.sizes.items())
            is_far_corner = moved > 1 and survey.estimate(probe.sizes) > cheap
            if probe.kind is ProbeKind.SIZE and not is_far_corner:
                key = frozenset(probe.sizes.items())
                self._outcomes[key] = self._outcomes.get(key, True) and check.seems_right(probe)

    def is_right(self, sizes: Sizes) -> bool | None:
        """None if the model itself rejects these sizes."""
        key = frozenset(sizes.items())
        if key not in self._outcomes:
            self._outcomes[key] = is_right_on_new_values(self._check, sizes)
        return self._outcomes[key]

    def known(self) -> list[tuple[Sizes, bool]]:
        """Each set of sizes that has been run, and whether the file was right there."""
        return [
            ({name: dict(key)[name] for name in self._survey.base}, is_right)
            for key, is_right in self._outcomes.items()
            if is_right is not None
        ]

    def affordable(self, wanted: Iterable[Sizes], budget: float, least: int) -> Iterator[Sizes]:
        """Those that the budget pays for, and at `least` a few, unless one alone is too costly."""
        for sizes in wanted:
            cost = self._survey.estimate(sizes)
            if frozenset(sizes.items()) in self._outcomes:
                yield sizes
            elif cost <= budget or (least > 0 and cost <= self._largest_cost):
                budget, least = budget - cost, least - 1
                yield sizes


def is_right_on_new_values(check: FileCheck, sizes: Sizes) -> bool | None:
    """None if the model rejects them. The probe is not kept, since there may be hundreds."""
    if (probe := check.probes.add_random(sizes)) is None:
        return None
    is_right = check.seems_right(probe)
    check.probes.remove(probe)
    del check.verdicts[probe]
    return is_right


def allowed_sizes(axis: Axis, traced: int) -> range:
    """An axis without a maximum is cut off well past the traced size."""
    step = axis.multiple
    end = max(4 * traced, traced + DENSE_RUNS * step) if axis.max is None else axis.max
    return multiples_between(axis.min, end, step)


def allows(axis: Axis, size: int) -> bool:
    is_inside = axis.min <= size and (axis.max is None or size <= axis.max)
    return is_inside and size % axis.multiple == 0

"""Runs a wrong file at further sizes, to learn at which it is right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxport.probing.probes import Probe
from onnxport.probing.sizes import OPTIONAL_PROBE_BUDGET, SizeSurvey
from onnxport.result import ProbeKind
from onnxport.spec import Sizes
from onnxport.verifying.check import FileCheck

_Key = frozenset[tuple[str, int]]


class SizeTrials:
    """The file should stay loaded while this is in use."""

    def __init__(self, check: FileCheck, survey: SizeSurvey, failed: Probe) -> None:
        self._check, self._survey = check, survey
        self._largest_cost = max(
            survey.estimate(failed.sizes), 4 * survey.cost, OPTIONAL_PROBE_BUDGET
        )
        self._outcomes: dict[_Key, bool | None] = {frozenset(survey.base.items()): True}
        for probe in list(survey.probes):
            if probe.kind is ProbeKind.SIZE:
                key = frozenset(probe.sizes.items())
                self._outcomes[key] = self._outcomes.get(key, True) and check.passes(probe)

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
    is_right = check.passes(probe)
    check.probes.remove(probe)
    del check.verdicts[probe]
    return is_right

"""What a run may spend on probes.

Costs count the tensor elements that operators read and write, not seconds. So every machine tries
the same sizes, and writes the same record.
"""

from __future__ import annotations

from enum import Enum

BUDGET = 2e10
"""The most that one run of the model may cost. Every other limit is a share of it."""


class Priority(Enum):
    """Why a size is wanted, with the share of the budget that this is worth."""

    REQUIRED = 1
    """The model or the file is known to act differently there."""
    BOUND = 1 / 5
    """It confirms a range that will be recorded or advised."""
    INSPECTED = 1 / 10
    """The run records every call or keeps every tensor, which takes more time and memory."""
    LIKELY = 1 / 20
    """It may well matter."""
    SWEEP = 1 / 200
    """It is one of many that are tried on the chance of a find."""

    @property
    def limit(self) -> float:
        return BUDGET * self.value


class Allowance:
    """One limit that a series of runs shares."""

    def __init__(self, priority: Priority, share: float = 1) -> None:
        self._left = priority.limit * share

    def pays(self, cost: float) -> bool:
        """Spend `cost` and return True, unless less than that is left."""
        if cost > self._left:
            return False
        self._left -= cost
        return True

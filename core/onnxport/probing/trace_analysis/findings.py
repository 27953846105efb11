"""Watches a model, and sums up what the later stages need to know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxport._support import context
from onnxport.building.model.location import Location
from onnxport.errors import VerificationError, brief
from onnxport.probing.trace_analysis.leaks import find_leaks
from onnxport.probing.trace_analysis.recorder import Escape, Forgeries, Run
from onnxport.spec import Feed

Watch = Callable[[Feed, bool, Forgeries], Run]


@dataclass
class Findings:
    run: Run = field(default_factory=Run)
    traced: bool = True
    leaks: list[Escape] = field(default_factory=list)
    """Values that a trace would freeze, where that changes the result."""
    accepted: list[Escape] = field(default_factory=list)

    @property
    def can_be_captured(self) -> bool:
        """Dynamo takes an assert for a promise, and a handler would swallow its refusal."""
        return not any(leak.is_caught and isinstance(leak.value, bool) for leak in self.leaks)

    @property
    def harmless(self) -> dict[tuple[str, int, str], Any]:
        """The values that may be frozen, by file, line and call."""
        leaking = {(leak.location.file, leak.location.line) for leak in self.leaks}
        return {
            (escape.location.file, escape.location.line, escape.call): escape.value
            for escape in self.run.escapes.values()
            if (escape.location.file, escape.location.line) not in leaking
            if escape.value is not None
        }


def examine(watch: Watch, feed: Feed, accept: Sequence[str]) -> Findings:
    traced = True
    if (run := watch(feed, traced, {})).error:
        traced = False
        if (run := watch(feed, traced, {})).error:
            raise VerificationError(
                f"The model fails while it is watched for frozen values: {brief(run.error)}",
                "If a plugin patches the model, the patch may be at fault. -v shows the traceback.",
            ) from run.error
    findings = Findings(run, traced)
    for leak in find_leaks(run, lambda forged: watch(feed, traced, forged)):
        is_accepted = any(map(leak.location.is_named_by, accept))
        (findings.accepted if is_accepted else findings.leaks).append(leak)
    for line in accept:
        if not any(escape.location.is_named_by(line) for escape in findings.accepted):
            context.notice(f"--accept {line} had no effect: no value is frozen there.")
    return findings


def leak_error(leaks: Sequence[Escape]) -> VerificationError:
    places: dict[tuple[str, int], Location] = {}
    for leak in leaks:
        places.setdefault((leak.location.file, leak.location.line), leak.location)
    shown = list(places.values())[:5]
    flags = " ".join(f"--accept {location.short}" for location in shown)
    return VerificationError(
        "A value of the input leaves the graph, so the file would keep what it was when traced:\n"
        + "\n".join(map(str, shown)),
        f"{_rewrite_for(leaks[0])}\nIf it is the same for every real input, pass {flags}",
    )


def _rewrite_for(leak: Escape) -> str:
    if isinstance(leak.value, bool):
        return "Compute both branches and choose with torch.where(condition, a, b)."
    if isinstance(leak.value, np.ndarray | list):
        return "Do this step with torch operators instead of NumPy or Python lists."
    if leak.call in ("__index__", "unbind", "__len__", "shape", "size"):
        return (
            "Keep counts as tensors (mask.sum(), mask.any()), choose with torch.where, and "
            "replace loops over selected rows with masks."
        )
    return "Keep it a tensor: drop .item(), float() or torch.tensor(), and choose with torch.where."

"""The error for a search in which no trial met the gate."""

from __future__ import annotations

import math

from onnxport.errors import VerificationError
from onnxport.result import Approximation, Trial


def missed_gate(found: Approximation) -> VerificationError:
    best = max(found.trials, key=lambda t: (not t.problem, t.weakest.value - t.weakest.required))
    rows = [
        f"  {len(trial.float_layers):3} of {found.layers} layers in float32, "
        f"{trial.size_bytes / found.float32_bytes:4.0%} of the size: "
        f"{trial.problem or trial.weakest}{'  <- the best' if trial is best else ''}"
        for trial in found.trials
    ]
    kind = "generated inputs" if found.generated_samples else "held-out samples"
    return VerificationError(
        f"No {found.precision} file met the gate on {found.held_out_samples} {kind}, which asks "
        f"for {best.weakest.measure} {best.weakest.required:g}:\n" + "\n".join(rows),
        _advice(best, "fp16" if found.precision == "int8" else "fp32"),
    )


def _advice(best: Trial, higher: str) -> str:
    # --min-agreement may apply to the first score only, so it is not advised for another.
    figure = math.floor(best.weakest.value * 1000) / 1000
    if best.problem or best.weakest is not best.scores[0] or figure <= 0:
        return f"Pass --precision {higher}, or choose the --measure and --outputs that matter."
    return f"If that is enough, pass --min-agreement {figure:g}. Otherwise, --precision {higher}"

"""The error for a model whose own rounding is too large for any file to be compared with it."""

from __future__ import annotations

from onnxport.building.prepared import PreparedModel
from onnxport.errors import Mismatch, Suggestion
from onnxport.probing.probes import Probe
from onnxport.verifying.check import FileCheck

_TOLERANCES = (0.05, 0.1, 0.2)


def noise_error(model: PreparedModel, check: FileCheck, probe: Probe) -> Mismatch:
    verdict = check.verdicts[probe]
    looser = [tolerance for tolerance in _TOLERANCES if tolerance > 2 * (verdict.error or 1.0)]
    return Mismatch(
        f"The model is too noisy to verify. On {probe.label}, {verdict.problem}.\n"
        "Cause: the model. Its own results move about as far when it only rounds differently.",
        "Check that its weights are trained, and declare the range that its real inputs have.",
        suggestions=[
            Suggestion("If a check this loose is acceptable, pass", {"tolerance": tolerance})
            for tolerance in looser[:1]
        ],
        inputs=dict(zip(model.plan.names, probe.feed, strict=True)),
    )

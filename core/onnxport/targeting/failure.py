"""The error for a file that is right in ONNX Runtime, and not on a target."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import onnx

from onnxport.errors import Suggestion, VerificationError
from onnxport.runtimes.targets.web import IN_WEBGPU_BUNDLE
from onnxport.targeting.check import Finding
from onnxport.verifying.explain.operators import place_of

_SLIGHT_ERROR = 1e-2


class TargetFailed(VerificationError):
    """The file is right, and a target cannot load it or computes something else."""


def target_error(
    failures: Sequence[tuple[Finding, onnx.NodeProto | None]],
    sources: Mapping[str, str],
    fix: str,
) -> TargetFailed:
    """Each failure comes with the node to blame. `sources` has the stack that made each node."""
    lines = []
    for finding, node in failures:
        runtime, reason = finding.result.runtime, finding.result.reason.rstrip(".")
        lines.append(f"The graph is right, but fails on --target {finding.result.target}.")
        lines.append(f"With {runtime}, {reason}.")
        if node:
            verb = "goes wrong" if finding.is_loaded else "stops"
            name = f" (node {node.name})" if node.name else ""
            lines.append(f"It {verb} at the operator {node.op_type}{name}.")
            lines.append(place_of(node, sources))
    return TargetFailed("\n".join(filter(None, lines)), fix)


def possible_cures(
    findings: Sequence[Finding], targets: Sequence[str], has_free_axes: bool
) -> list[Suggestion]:
    """`findings` are the failures, and `targets` the names of all that were asked for."""
    cures = []
    if all(IN_WEBGPU_BUNDLE in finding.result.reason for finding in findings):
        plain = [re.sub(r"(?i)^web\s*(?==|$)", "web-wasm", name) for name in targets]
        wording = "If your page does not import the WebGPU bundle, replace your targets with"
        cures.append(Suggestion(wording, {"target": plain}))
    errors = [finding.error or math.inf for finding in findings]
    if max(errors) < _SLIGHT_ERROR:
        # Later probes may be further off than the one that failed first.
        tolerance = 10.0 ** math.ceil(math.log10(4 * max(errors)))
        cures.append(Suggestion("If so small an error will do, pass", {"tolerance": tolerance}))
    if has_free_axes:
        cures.append(Suggestion("At fixed sizes it works. Pass", {"static": True, "dynamic": []}))
    return cures

"""Names the first module whose output the file does not reproduce, and the line in it.

It goes by values, not names, so it works on a file from any tool: a module agrees if some tensor
in the file equals its output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import store
from onnxport.probing.probes import Probe
from onnxport.result import LayerError
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array
from onnxport.verifying.check import FileCheck
from onnxport.verifying.explain.steps import Step, record_steps

MAX_COST = 2e9
"""Every intermediate tensor is kept, so a costlier run would take too much memory."""


@dataclass(frozen=True)
class Divergence:
    text: str = ""
    layers: Sequence[LayerError] = ()


@dataclass(frozen=True)
class _Finding:
    step: Step
    error: float
    diverges: bool


def first_divergence(
    model: PreparedModel, check: FileCheck, probe: Probe, runtime: Runtime | None
) -> Divergence:
    """Without a runtime, the model is compared with the patched model instead of the file."""
    # An error grows on its way to the output, so a layer counts as wrong at a fraction of the
    # final error, though never at the level of float32's rounding.
    final_error = check.verdicts[probe].error or 1.0
    limit = min(max(final_error / 30, 4e-6), 1e-4)

    def findings(in_file: list[Array] | None, opened: str | None) -> list[_Finding]:
        if in_file is None:
            with model.patched() as program:
                in_file = [step.value for step in record_steps(program, probe.feed, opened)]
        model.snapshot.restore()
        recorded = record_steps(model.program, probe.feed, opened)
        return _findings(recorded, [*in_file, *probe.feed], limit)

    try:
        values = _intermediates(check, probe, runtime) if runtime else None
        by_module = findings(values, None)
        if (first := next((found for found in by_module if found.diverges), None)) is None:
            return Divergence(layers=_layers(by_module, None, limit))
        # Keeping the result of every call would be too much, so only that module's are recorded.
        location = first.step.location
        if first.step.made_by is not None:
            by_call = findings(values, first.step.made_by)
            location = next((f.step.location for f in by_call if f.diverges), location)
    except Exception:  # The file does not run on this input, which the message says already.
        return Divergence()
    size = f", by {first.error:.2g} of its size" if first.error < 0.5 else ""
    place = str(replace(location, module=""))
    text = f"The first to diverge is {first.step.what}{size}" + (f":\n{place}" if place else ".")
    return Divergence(text, _layers(by_module, first, limit))


def _findings(recorded: Sequence[Step], values: Iterable[Array], limit: float) -> list[_Finding]:
    errors = _errors(recorded, values)
    # A layer that was fused with the next one has no tensor of its own in the file. It is right if
    # something computed from it is right.
    cleared = {
        index
        for step, error in zip(recorded, errors, strict=True)
        if error <= limit and np.ptp(step.value.astype(np.float64)) > 0
        for index in step.ancestors
    }
    return [
        _Finding(step, error, error > limit and index not in cleared)
        for index, (step, error) in enumerate(zip(recorded, errors, strict=True))
    ]


def _layers(findings: list[_Finding], first: _Finding | None, limit: float) -> list[LayerError]:
    """For the report: the outputs of the modules, without those that were fused away."""
    return [
        LayerError(
            found.step.what, found.error if np.isfinite(found.error) else None, found.diverges
        )
        for found in findings
        if found is first or (not found.step.is_input and (found.diverges or found.error <= limit))
    ]


def _intermediates(check: FileCheck, probe: Probe, runtime: Runtime) -> list[Array]:
    model = store.load(check.path)
    outputs = {value.name for value in model.graph.output}
    for node in model.graph.node:
        for name in node.output:
            if name and name not in outputs:
                model.graph.output.add(name=name)
    with active(runtime, model.SerializeToString()):
        values = runtime.infer(check.inputs_for(probe))
    return [value for value in values if isinstance(value, np.ndarray)]


def _errors(recorded: Sequence[Step], values: Iterable[Array]) -> list[float]:
    """For each step, its relative distance from the closest of `values`."""
    by_shape: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    for value in values:
        by_shape[value.shape].append(value)
    errors = []
    for step in recorded:
        # A few elements pick the likely partners, which saves comparing all with all.
        picks = np.linspace(0, step.value.size - 1, 64).astype(int)
        few = step.value.flat[picks]
        near = sorted(by_shape[step.value.shape], key=lambda v: distance(few, v.flat[picks]).max())
        gap = min((float(distance(step.value, value).max()) for value in near[:4]), default=np.inf)
        errors.append(gap / (magnitude(step.value) or 1.0))
    return errors

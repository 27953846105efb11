"""Names the first module whose output the file does not reproduce.

It goes by values, not names, so it works on a file from any tool: a module agrees if some tensor
in the file equals its output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport._torch.dispatch import tensors_in
from onnxport.building.model.arrays import to_array
from onnxport.building.model.location import (
    Location,
    is_users,
    label,
    locate,
    model_frames,
    module_names,
)
from onnxport.building.model.program import Program
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import store
from onnxport.probing.probes import Probe
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin
from onnxport.result import LayerError
from onnxport.runtimes.onnx_runtime import Session
from onnxport.spec import Array, Feed
from onnxport.verifying.check import Check

_MAX_COST = 2e9
"""Every tensor is kept, so larger runs would take too much memory."""


@dataclass(frozen=True)
class Step:
    what: str
    location: Location
    value: Array
    ancestors: frozenset[Any]
    is_input: bool


def first_divergence(check: Check, probe: Probe, patched: bool) -> tuple[str, list[LayerError]]:
    """In words, and for each layer. `patched` compares with the patched model, not the file."""
    evidence, subject = check.evidence, check.evidence.subject
    if evidence.survey.estimate(probe.sizes) > _MAX_COST:
        return "", []
    try:
        if patched:
            with subject.patched() as program:
                values = [step.value for step in steps(program, probe.feed)]
        else:
            values = _intermediates(check, probe)
        subject.snapshot.restore()
        recorded = steps(subject.program, probe.feed)
    except Exception:  # the file does not run on this input, which the message says already
        return "", []
    final = check.verdicts[probe].error or 1.0
    errors = _errors(recorded, [*values, *probe.feed])
    limit = min(max(final / 30, 4e-6), 1e-4)
    # A layer that was fused with the next one has no tensor of its own.
    cleared = {
        index
        for step, error in zip(recorded, errors, strict=True)
        if error <= limit and np.ptp(step.value.astype(np.float64)) > 0
        for index in step.ancestors
    }
    verdict, layers = "", []
    for index, (step, error) in enumerate(zip(recorded, errors, strict=True)):
        diverges = error > limit and index not in cleared
        if diverges and not verdict:
            size = f", by {error:.2g} of its size" if error < 0.5 else ""
            verdict = f"The first to diverge is {step.what}{size}:\n{step.location}"
        elif step.is_input or (error > limit and not diverges):
            continue
        layers.append(LayerError(step.what, error if np.isfinite(error) else None, diverges))
    return verdict, layers


def steps(program: Program, feed: Feed) -> list[Step]:
    """What goes into and comes out of each module, in the order in which it is computed."""
    flow, names, found = Dataflow(program), module_names(program.model), list[Step]()

    def note(what: str, location: Location, value: Any, is_input: bool = False) -> None:
        for tensor in tensors_in(value)[:4]:
            if tensor.is_floating_point() and tensor.numel():
                marks = flow.origin(tensor).marks
                found.append(Step(what, location, to_array(tensor), marks, is_input))
                flow.add(tensor, Origin(marks=frozenset([len(found) - 1])))

    def before(module: nn.Module, args: Any) -> None:
        caller = locate(model_frames(), names)
        if caller.module:
            what = f"the code of {caller.module} that feeds {names[id(module)]}"
            note(what, replace(caller, module=""), args, is_input=True)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        code = getattr(type(module).forward, "__code__", None)
        location = locate(model_frames(), names)
        if code and (is_users(code.co_filename) or not location.line):
            location = Location(code.co_filename, code.co_firstlineno)
        note(label(names[id(module)], module), replace(location, module=""), output)

    with ExitStack() as stack:
        for module in program.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.enter_context(module.register_forward_hook(after))
        with flow:
            program.run(feed)
    return found


def _intermediates(check: Check, probe: Probe) -> list[Array]:
    model = store.load(check.path)
    outputs = {value.name for value in model.graph.output}
    for node in model.graph.node:
        for name in node.output:
            if name and name not in outputs:
                model.graph.output.add(name=name)
    session = Session(model.SerializeToString(), check.runtime, plain=True)
    return [value for value in session.run(check.feed(probe)) if isinstance(value, np.ndarray)]


def _errors(recorded: Sequence[Step], values: Iterable[Array]) -> list[float]:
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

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
from torch import nn

from onnxport._torch.dispatch import tensors_in
from onnxport._torch.tracer import is_scripted
from onnxport.building.model.arrays import to_array
from onnxport.building.model.location import (
    Location,
    is_user_code,
    label,
    locate,
    model_frames,
    module_names,
)
from onnxport.building.model.program import Program
from onnxport.building.prepared import PreparedModel
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import store
from onnxport.probing.probes import Probe
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin
from onnxport.result import LayerError
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array, Feed
from onnxport.verifying.check import FileCheck

MAX_COST = 2e9
"""Every intermediate tensor is kept, so a costlier run would take too much memory."""


@dataclass(frozen=True)
class Divergence:
    text: str = ""
    layers: Sequence[LayerError] = ()


@dataclass(frozen=True)
class Step:
    """A tensor that goes into a module, or comes out of one."""

    what: str
    location: Location
    value: Array
    ancestors: frozenset[Any]
    """The positions of the earlier steps that it was computed from."""
    is_input: bool


def first_divergence(
    model: PreparedModel, check: FileCheck, probe: Probe, runtime: Runtime | None
) -> Divergence:
    """Without a runtime, the model is compared with the patched model instead of the file."""
    try:
        if runtime:
            values = _intermediates(check, probe, runtime)
        else:
            with model.patched() as program:
                values = [step.value for step in steps(program, probe.feed)]
        model.snapshot.restore()
        recorded = steps(model.program, probe.feed)
    except Exception:  # The file does not run on this input, which the message says already.
        return Divergence()
    errors = _errors(recorded, [*values, *probe.feed])
    # An error grows on its way to the output, so a layer counts as wrong at a fraction of the
    # final error, though never at the level of float32's rounding.
    final_error = check.verdicts[probe].error or 1.0
    limit = min(max(final_error / 30, 4e-6), 1e-4)
    # A layer that was fused with the next one has no tensor of its own in the file. It is right if
    # something computed from it is right.
    cleared = {
        index
        for step, error in zip(recorded, errors, strict=True)
        if error <= limit and np.ptp(step.value.astype(np.float64)) > 0
        for index in step.ancestors
    }
    text, layers = "", []
    for index, (step, error) in enumerate(zip(recorded, errors, strict=True)):
        diverges = error > limit and index not in cleared
        if diverges and not text:
            size = f", by {error:.2g} of its size" if error < 0.5 else ""
            text = f"The first to diverge is {step.what}{size}:\n{step.location}"
        elif step.is_input or (error > limit and not diverges):
            continue
        layers.append(LayerError(step.what, error if np.isfinite(error) else None, diverges))
    return Divergence(text, layers)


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
        if code and (is_user_code(code.co_filename) or not location.line):
            location = Location(code.co_filename, code.co_firstlineno)
        note(label(names[id(module)], module), replace(location, module=""), output)

    with ExitStack() as stack:
        for module in program.model.modules():
            if not is_scripted(module):
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.enter_context(module.register_forward_hook(after))
        with flow:
            program.run(feed)
    return found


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

"""Names the first module whose output the file does not reproduce, and the line in it.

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
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import tensors_in
from onnxport._torch.tracer import is_scripted
from onnxport.building.model.location import (
    Location,
    label,
    locate,
    model_frames,
    module_names,
)
from onnxport.building.model.program import Program, to_array
from onnxport.building.model.source_files import is_user_code
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import store
from onnxport.probing.assumptions.dataflow import Dataflow, Origin
from onnxport.probing.prober import Probe
from onnxport.result import LayerError
from onnxport.runtimes.protocol import Runtime, active
from onnxport.spec import Array, Feed
from onnxport.verifying.check import FileCheck

_MAX_TENSORS_PER_STEP = 4
_MAX_CALLS = 2000


@dataclass(frozen=True)
class Divergence:
    text: str = ""
    layers: Sequence[LayerError] = ()


@dataclass(frozen=True)
class _Step:
    """A tensor that goes into a module or comes out of one, or the result of a call."""

    what: str
    location: Location
    value: Array
    ancestors: frozenset[Any]
    """The positions of the earlier steps that it was computed from."""
    is_input: bool
    made_by: str | None
    """The name of the module whose own code computed it. None for a layer of `torch.nn`."""


@dataclass(frozen=True)
class _Finding:
    step: _Step
    error: float
    diverges: bool


def first_divergence(check: FileCheck, probe: Probe, runtime: Runtime | None) -> Divergence:
    """Find where the file first differs. Without a runtime, look at the patched model instead."""
    model = check.prober.model
    # An error grows on its way to the output, so a layer counts as wrong at a fraction of the
    # final error, though never at the level of float32's rounding.
    final_error = check.verdicts[probe].error or 1.0
    limit = min(max(final_error / 30, 4e-6), 1e-4)

    def findings(in_file: list[Array] | None, opened: str | None) -> list[_Finding]:
        if in_file is None:
            with model.patched() as program:
                in_file = [step.value for step in _record_steps(program, probe.feed, opened)]
        model.snapshot.restore()
        recorded = _record_steps(model.program, probe.feed, opened)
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


def _findings(recorded: Sequence[_Step], values: Iterable[Array], limit: float) -> list[_Finding]:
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
    """List for the report the outputs of the modules, without those that were fused away."""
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


def _errors(recorded: Sequence[_Step], values: Iterable[Array]) -> list[float]:
    """Return for each step its relative distance from the closest of `values`."""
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


def _record_steps(program: Program, feed: Feed, opened: str | None = None) -> list[_Step]:
    """Record the tensors between modules in order, and each call in the module named `opened`."""
    recorder = _StepRecorder(program, opened)
    with ExitStack() as stack:
        stack.enter_context(program.register_forward_pre_hook(recorder.mark_inputs))
        for module in program.model.modules():
            if not is_scripted(module):
                stack.enter_context(module.register_forward_pre_hook(recorder.before))
                stack.enter_context(module.register_forward_hook(recorder.after))
        if opened is not None:
            stack.enter_context(recorder)
        with recorder.flow:
            program.run(feed)
    return recorder.steps


class _StepRecorder(TorchFunctionMode):
    def __init__(self, program: Program, opened: str | None) -> None:
        super().__init__()
        self.flow, self.steps = Dataflow(program), list[_Step]()
        self._names, self._opened = module_names(program.model), opened
        self._running: list[nn.Module] = []
        self._calls = 0
        self._is_noting = False

    def mark_inputs(self, program: nn.Module, tensors: Any) -> None:
        for tensor in tensors:
            self.flow.add(tensor, Origin(from_values=True))

    def before(self, module: nn.Module, args: Any) -> None:
        callers = [caller for caller in self._running if _has_own_code(caller)]
        if callers:
            what = f"the code of {self._label(callers[-1])} that feeds {self._names[id(module)]}"
            self._note(what, _floats(args), callers[-1], is_input=True)
        self._running.append(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._note(self._label(module), _floats(output), module)
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_noting or not self._running:
            return func(*args, **(kwargs or {}))
        self.flow.start_call()
        result, module = func(*args, **(kwargs or {})), self._running[-1]
        is_wanted = self._names[id(module)] == self._opened and self._calls < _MAX_CALLS
        if is_wanted and self.flow.operators:
            self._calls += 1
            # What is computed from weights alone is a constant in the file, and not among its
            # intermediate tensors. An assignment to elements returns nothing.
            tensors = tensors_in(args[:1] if result is None else result)
            computed = [tensor for tensor in tensors if self.flow.origin(tensor).from_values]
            self._note(self._label(module), computed, module)
        return result

    def _note(
        self, what: str, tensors: list[Any], maker: nn.Module, is_input: bool = False
    ) -> None:
        self._is_noting = True
        location = locate(model_frames(), self._names)
        made_by = self._names[id(maker)] if _has_own_code(maker) else None
        for tensor in tensors[:_MAX_TENSORS_PER_STEP]:
            if tensor.numel() and not tensor.is_complex():
                marks = self.flow.origin(tensor).marks
                self.steps.append(_Step(what, location, to_array(tensor), marks, is_input, made_by))
                self.flow.add(tensor, Origin(marks=frozenset([len(self.steps) - 1])))
        self._is_noting = False

    def _label(self, module: nn.Module) -> str:
        return label(self._names[id(module)], module)


def _floats(value: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _has_own_code(module: nn.Module) -> bool:
    code = getattr(module.forward, "__code__", None)
    return code is not None and is_user_code(code.co_filename)

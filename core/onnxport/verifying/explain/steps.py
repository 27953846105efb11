"""Records the tensors that pass between a model's modules, or between the calls in one of them."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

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
from onnxport.probing.trace_analysis.dataflow import Dataflow, Origin
from onnxport.spec import Array, Feed

_MAX_TENSORS_PER_STEP = 4
_MAX_CALLS = 2000


@dataclass(frozen=True)
class Step:
    """A tensor that goes into a module or comes out of one, or the result of a call."""

    what: str
    location: Location
    value: Array
    ancestors: frozenset[Any]
    """The positions of the earlier steps that it was computed from."""
    is_input: bool
    made_by: str | None
    """The name of the module whose own code computed it. None for a layer of `torch.nn`."""


def record_steps(program: Program, feed: Feed, opened: str | None = None) -> list[Step]:
    """In the order in which they are computed, with each call of the module named `opened`."""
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
        self.flow, self.steps = Dataflow(program), list[Step]()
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
                self.steps.append(Step(what, location, to_array(tensor), marks, is_input, made_by))
                self.flow.add(tensor, Origin(marks=frozenset([len(self.steps) - 1])))
        self._is_noting = False

    def _label(self, module: nn.Module) -> str:
        return label(self._names[id(module)], module)


def _floats(value: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _has_own_code(module: nn.Module) -> bool:
    code = getattr(module.forward, "__code__", None)
    return code is not None and is_user_code(code.co_filename)

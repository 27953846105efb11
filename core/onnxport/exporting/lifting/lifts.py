"""What is lifted in one model, and how a program is run with that."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from torch import nn

from onnxport._torch import tracer
from onnxport._torch.capture import export_hidden
from onnxport._torch.dispatch import tensors_in
from onnxport.building.model.location import Location, model_frames, module_names
from onnxport.building.model.program import Program
from onnxport.building.model.snapshot import held_by
from onnxport.errors import ExportError
from onnxport.exporting.lifting import hooks
from onnxport.exporting.lifting.calls import Calls
from onnxport.exporting.lifting.loops import gathered
from onnxport.exporting.lifting.run import Choices, Line, Report, Run, Site, Stuck, running
from onnxport.exporting.lifting.syntax import lift_syntax
from onnxport.following.instrumenting import Instrumented, nested_codes


class CannotLift(ExportError):
    """The message is a reason why a loop or a branch stays in Python."""

    location: Location | None = None
    """Where that shows."""
    loop: Location | None = None
    """The loop that it is about, if it is about one."""
    is_final = True
    """No other input would help."""

    @classmethod
    def of(cls, stuck: Stuck) -> CannotLift:
        error = cls(stuck.reason)
        error.location, error.loop, error.is_final = stuck.location, stuck.loop, stuck.is_final
        return error


class LiftedCode(Instrumented):
    """The functions whose blocks run as closures."""

    def __init__(self) -> None:
        super().__init__(lift_syntax, hooks)
        self._lines: set[Line] = set()

    def add_at(self, lines: Iterable[Line]) -> bool:
        """Add each function around one of these lines, and return whether any is new."""
        new = set(lines) - self._lines
        self._lines |= new
        files = {file for file, _ in new}
        objects = gc.get_objects() if new else ()
        found = [f for f in objects if type(f) is FunctionType and f.__code__.co_filename in files]
        codes = {function.__code__ for function in found}
        return self.add((code for code in codes if not new.isdisjoint(_lines_of(code))), found)


@dataclass(frozen=True, eq=False)
class Lifts:
    choices: Choices
    hides_export: bool = False
    """Tell the model that it is not being exported, so that it leaves out no branch."""
    code: LiftedCode = field(default_factory=LiftedCode)

    def applied_to(
        self,
        program: Program,
        report: Report | None = None,
        forced: Mapping[Site, int] | None = None,
        most_turns: int | None = None,
    ) -> Program:
        """Return a program that a trace records with its regions. Elsewhere it runs as before."""

        @contextmanager
        def active() -> Iterator[None]:
            run = Run(self.choices, report or Report(), forced or {}, module_names(program.model))
            run.is_traced, run.gathered = tracer.current().sizes_are_tensors, gathered
            run.most_turns = most_turns or run.most_turns
            run.calls = lambda: Calls(_is_lifted_code_running)
            with (
                (program.around or nullcontext)(),
                export_hidden() if self.hides_export else nullcontext(),
            ):
                token = running.set(run)
                try:
                    with self.code.active(), _watching(run, program.model):
                        yield
                except Stuck as stuck:
                    # Outside of any loop, what is stuck is the list of the last one.
                    loops = [r.location for r in run.report.regions.values() if not r.ways]
                    stuck.loop = stuck.loop or (loops[-1] if loops else None)
                    raise CannotLift.of(stuck) from None
                finally:
                    run.numbers.is_closed = True
                    running.reset(token)

        return Program(program.model, program.signature, active)


@contextmanager
def _watching(run: Run, model: nn.Module) -> Iterator[None]:
    def check(module: nn.Module, inputs: object, returned: object) -> None:
        run.require_fresh(tensors_in(held_by(returned)))

    with ExitStack() as stack:
        if run.is_traced:
            stack.enter_context(run.calls())
            if not tracer.is_scripted(model):
                stack.enter_context(model.register_forward_hook(check))
        yield


def _is_lifted_code_running() -> bool:
    return any(hooks in frame.f_code.co_consts for frame in model_frames()[:1])


def _lines_of(code: CodeType) -> set[Line]:
    lines = (line for own in nested_codes(code) for *_, line in own.co_lines())
    return {(code.co_filename, line) for line in (code.co_firstlineno, *lines) if line}

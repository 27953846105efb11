"""Runs the trace analysis, and sums up what the later stages need from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxport._support import context
from onnxport._torch.tracer import Tracer, is_scripted
from onnxport.building.prepared import PreparedModel
from onnxport.errors import VerificationError, brief
from onnxport.exporting.protocol import HarmlessValues
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.steering.decisions import MAY_BE_STEERED
from onnxport.exporting.strategies import available_exporters
from onnxport.probing.trace_analysis.leak_error import leak_error
from onnxport.probing.trace_analysis.leaks import find_leaks
from onnxport.probing.trace_analysis.recorder import Escape, Overrides, Recording, record
from onnxport.spec import Feed


@dataclass(frozen=True)
class TraceAnalysis:
    recording: Recording = field(default_factory=Recording)
    """Of the model on the example."""
    tracer: Tracer = field(default_factory=Tracer)
    """The one under which the model was recorded."""
    leaks: tuple[Escape, ...] = ()
    """Values that a trace would freeze, where that changes the result."""
    accepted: tuple[Escape, ...] = ()
    """The same, at lines that the user allowed with `--accept`."""
    needs_guards: bool = False
    """It may have missed conditions on sizes, which only the guards of `torch.export` show."""

    @property
    def can_be_captured(self) -> bool:
        """False if a `try` surrounds the reading of a value, or only another size reaches it.

        `torch.export` assumes that an assert holds, and the handler would swallow its refusal of
        anything else. Either way one path would be frozen without an error.
        """
        on_example = self.recording.escapes
        return not any(leak.is_inside_try or leak.key not in on_example for leak in self.leaks)

    @property
    def may_branch_on_values(self) -> bool:
        """Whether each leak is of a kind that may only choose a path."""
        return bool(self.leaks) and all(leak.call in MAY_BE_STEERED for leak in self.leaks)

    @property
    def harmless_values(self) -> HarmlessValues:
        leaking_lines = {(leak.location.file, leak.location.line) for leak in self.leaks}
        return {
            (escape.location.file, escape.location.line, escape.call): escape.value
            for escape in self.recording.escapes.values()
            if (escape.location.file, escape.location.line) not in leaking_lines
            if escape.value is not None
        }

    @property
    def has_data_dependent_shape(self) -> list[bool]:
        """For each output."""
        return [origin.data_dependent_shape for origin in self.recording.outputs]

    @property
    def accepted_lines(self) -> list[str]:
        return list(dict.fromkeys(escape.location.short for escape in self.accepted))


class Analyser:
    """Records a model on its example and at other sizes, and collects the values that leak."""

    def __init__(
        self, model: PreparedModel, example: Feed, opset: int, accept: Sequence[str]
    ) -> None:
        self._model, self._opset, self._accept = model, opset, accept
        self.leaks: list[Escape] = []
        self.accepted: list[Escape] = []
        self._tracer, self.recording = self._first_recording(example)
        self._seen = set(self.recording.escapes)
        self._sort(find_leaks(self.recording, partial(self._record, self._tracer, example)))

    def record_other_size(self, feed: Feed) -> Recording:
        """Record the model on other inputs, and note the leaks that only they reach."""
        other = self._record(self._tracer, feed)
        if not other.error and (new := other.escapes.keys() - self._seen):
            self._seen |= new
            found = find_leaks(other, partial(self._record, self._tracer, feed))
            refused = self._sort([leak for leak in found if leak.key in new])
            # No exporter sees code that only another size reaches, unless it exports each path.
            if any(leak.call not in MAY_BE_STEERED for leak in refused):
                raise leak_error(refused)
        return other

    def result(self) -> TraceAnalysis:
        # A scripted model has no Python code, and its conditions on sizes are exported as they are.
        sees_sizes = self._tracer.sizes_are_tensors or is_scripted(self._model.program.model)
        needs_guards = bool(self._model.sizes) and not sees_sizes
        leaks, accepted = tuple(self.leaks), tuple(self.accepted)
        return TraceAnalysis(self.recording, self._tracer, leaks, accepted, needs_guards)

    def notice_unused_accepts(self) -> None:
        for line in self._accept:
            if not any(escape.location.is_named_by(line) for escape in self.accepted):
                context.notice(f"--accept {line} had no effect: no value is frozen there.")

    def _first_recording(self, example: Feed) -> tuple[Tracer, Recording]:
        """Record the model under the first exporter's tracer that can run it."""
        errors: list[Exception] = []
        for exporter in available_exporters():
            recording = self._record(exporter.tracer, example)
            if recording.error:
                errors.append(recording.error)
                continue
            if errors and not is_scripted(self._model.program.model):
                context.caveat(
                    "The model cannot be traced, so it was analysed eagerly, which finds fewer of "
                    "its conditions on sizes.",
                    f"The tracer says: {brief(errors[0], 120)}",
                )
            return exporter.tracer, recording
        raise VerificationError(
            f"The model fails while it is analysed for frozen values: {brief(errors[-1])}",
            ("A plugin's patch may be at fault. " if self._model.patch else "")
            + "-v shows the traceback.",
        ) from errors[-1]

    def _record(self, tracer: Tracer, feed: Feed, overrides: Overrides | None = None) -> Recording:
        rewrites = StandardRewrites(self._model.plan, self._opset, tracer.sizes_are_tensors)
        with self._model.patched(rewrites.active) as program:
            return record(program, feed, tracer, overrides or {})

    def _sort(self, found: Sequence[Escape]) -> list[Escape]:
        """File each leak as accepted or not, and return those that are not."""
        refused = [leak for leak in found if not any(map(leak.location.is_named_by, self._accept))]
        self.leaks += refused
        self.accepted += [leak for leak in found if leak not in refused]
        return refused

"""Runs the trace analysis, and sums up what the later stages need from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxport._support import context
from onnxport._torch import tracer
from onnxport.building.prepared import PreparedModel
from onnxport.errors import VerificationError, brief
from onnxport.exporting.protocol import HarmlessValues
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.steering.decisions import MAY_BE_STEERED
from onnxport.probing.trace_analysis.leak_error import leak_error
from onnxport.probing.trace_analysis.leaks import find_leaks
from onnxport.probing.trace_analysis.recorder import Escape, Overrides, Recording, record
from onnxport.spec import Feed


@dataclass(frozen=True)
class TraceAnalysis:
    recording: Recording = field(default_factory=Recording)
    """Of the model on the example."""
    leaks: list[Escape] = field(default_factory=list)
    """Values that a trace would freeze, where that changes the result."""
    accepted: list[Escape] = field(default_factory=list)
    """The same, at lines that the user allowed with `--accept`."""
    is_eager: bool = False
    """It was made without the tracer, and so may have missed conditions on sizes."""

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


def analyse(
    model: PreparedModel, example: Feed, opset: int, accept: Sequence[str]
) -> tuple[TraceAnalysis, Callable[[Feed], Recording]]:
    """The analysis on the example, and a function that records other inputs in the same way."""

    def record_patched(traced: bool, feed: Feed, overrides: Overrides | None = None) -> Recording:
        with model.patched(StandardRewrites(model.plan, opset, traced).active) as program:
            return record(program, feed, traced, overrides or {})

    # A scripted model has no Python code, and its conditions on sizes are exported as they are.
    traced, is_scripted = tracer.is_available(), tracer.is_scripted(model.program.model)
    recording = record_patched(traced, example)
    if traced and recording.error:
        # A model that the tracer cannot run may still suit `torch.export`.
        if not is_scripted:
            context.caveat(
                "The model cannot be traced, so it was analysed eagerly, which finds fewer of its "
                "conditions on sizes.",
                f"The tracer says: {brief(recording.error, 120)}",
            )
        traced, recording = False, record_patched(False, example)
    if recording.error:
        raise VerificationError(
            f"The model fails while it is analysed for frozen values: {brief(recording.error)}",
            ("A plugin's patch may be at fault. " if model.patch else "")
            + "-v shows the traceback.",
        ) from recording.error

    leaks, accepted = list[Escape](), list[Escape]()
    for leak in find_leaks(recording, partial(record_patched, traced, example)):
        (accepted if any(map(leak.location.is_named_by, accept)) else leaks).append(leak)
    seen = set(recording.escapes)

    def record_other_size(feed: Feed) -> Recording:
        """No exporter sees code that only another size reaches, unless it exports each path."""
        other = record_patched(traced, feed)
        if not other.error and (new := other.escapes.keys() - seen):
            seen.update(new)
            found = find_leaks(other, partial(record_patched, traced, feed))
            found = [leak for leak in found if leak.key in new]
            accepted.extend(leak for leak in found if any(map(leak.location.is_named_by, accept)))
            refused = [leak for leak in found if leak not in accepted]
            if any(leak.call not in MAY_BE_STEERED for leak in refused):
                raise leak_error(refused)
            leaks.extend(refused)
        return other

    is_eager = not traced and not is_scripted
    return TraceAnalysis(recording, leaks, accepted, is_eager), record_other_size


def notice_unused_accepts(analysis: TraceAnalysis, accept: Sequence[str]) -> None:
    for line in accept:
        if not any(escape.location.is_named_by(line) for escape in analysis.accepted):
            context.notice(f"--accept {line} had no effect: no value is frozen there.")

"""Finds what a trace of a model would assume, and sums that up for the later stages."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from onnxport._support import context
from onnxport._torch.tracer import Tracer
from onnxport.building.model.location import Location
from onnxport.building.model.source_files import is_own_code
from onnxport.building.model.statements import ends_a_loop
from onnxport.comparing.compare import Comparison
from onnxport.errors import VerificationError, brief
from onnxport.exporting.lifting.lifts import Lifts
from onnxport.exporting.protocol import HarmlessValues
from onnxport.exporting.steering.decisions import STEERABLE_CALLS
from onnxport.exporting.strategies import available_exporters
from onnxport.probing.assumptions.leaks import find_leaks, mattering_decisions, with_sources
from onnxport.probing.assumptions.recorder import Call, Recorder, overridden
from onnxport.probing.assumptions.recording import Condition, Escape, Kind, Overrides, Recording
from onnxport.probing.assumptions.sizes import BrokenAssumption, SizeSearch
from onnxport.probing.assumptions.state import StateCheck
from onnxport.probing.prober import Prober
from onnxport.result import ProbeKind
from onnxport.spec import Sizes


@dataclass(frozen=True)
class Assumptions:
    recording: Recording = field(default_factory=Recording)
    """Of the model on the example."""
    tracer: Tracer = field(default_factory=Tracer)
    """The one under which the model runs as it is exported."""
    leaks: tuple[Escape, ...] = ()
    """Values that a trace would freeze, where that changes the result."""
    bypassed: tuple[Escape, ...] = ()
    """Values that decide a branch, which the model leaves out while it is exported."""
    must_not_bypass: bool = False
    """No probe takes one of those branches, so none could show that a file needs no such branch."""
    on_sizes: tuple[BrokenAssumption, ...] = ()
    """What a trace assumes about sizes, which is false within their range."""
    accepted: tuple[Location, ...] = ()
    """Where the user allowed a value to be frozen, with `--accept`."""
    needs_guards: bool = False
    """Some size was not followed, so only the guards of `torch.export` show its conditions."""
    analyser: Analyser | None = None
    leaks_at_other_sizes: tuple[Escape, ...] = ()
    """Those of the leaks that the example's sizes do not lead to."""
    lifts: Lifts | None = None
    """If there are any, all this is about the model with those loops and branches lifted."""
    lifted_lines: frozenset[tuple[Kind, str, int]] = frozenset()
    """The conditions on sizes that are then in the graph, by their kind, file and line."""

    def unlifted(self, broken: Iterable[BrokenAssumption]) -> tuple[BrokenAssumption, ...]:
        places = ((b, b.condition.kind, b.condition.assumption.location) for b in broken)
        return tuple(
            b for b, kind, at in places if (kind, at.file, at.line) not in self.lifted_lines
        )

    @property
    def can_be_captured(self) -> bool:
        """Whether `torch.export` would either follow each leak as Python does, or fail.

        It assumes that an assert holds, and a handler around the line would swallow its refusal of
        anything else. It does not see what only another size reaches. And it rounds in float32.
        """
        is_unseen = self.leaks_at_other_sizes or any(leak.is_inside_try for leak in self.leaks)
        return not (is_unseen or (self.leaks and self.recording.rounds_values))

    @property
    def may_branch_on_values(self) -> bool:
        """Whether each leak is of a kind that may only choose a path."""
        return bool(self.leaks) and all(leak.call in STEERABLE_CALLS for leak in self.leaks)

    @property
    def harmless_values(self) -> HarmlessValues:
        leaking_lines = {leak.line for leak in self.leaks}
        return {
            (*escape.line, escape.call): escape.value
            for escape in self.recording.escapes.values()
            if escape.line not in leaking_lines and escape.value is not None
        }

    @property
    def has_data_dependent_shape(self) -> list[bool]:
        """For each output."""
        return [origin.data_dependent_shape for origin in self.recording.outputs]

    @property
    def accepted_lines(self) -> list[str]:
        return list(dict.fromkeys(location.short for location in self.accepted))


class Analyser:
    """Records a model on its example and at other sizes, and collects what a trace assumes."""

    def __init__(
        self,
        prober: Prober,
        example: Call,
        comparison: Comparison,
        opset: int,
        accept: Sequence[str],
    ) -> None:
        self._prober, self._example, self._accept = prober, example, accept
        self.recorder = Recorder(prober.model, opset)
        self._state = StateCheck(self.recorder, example, comparison)
        self._size_search = SizeSearch(prober)
        self._tracer = available_exporters()[0].tracer
        self._leaks: list[Escape] = []
        self._elsewhere: list[Escape] = []
        self._on_sizes: list[BrokenAssumption] = []
        self._bypassed: dict[Hashable, tuple[Escape, list[Escape]]] = {}
        """Each decision that the exported model leaves out, with the escapes behind it."""
        self._met: dict[Hashable, set[bool]] = {}
        self._seen: set[Hashable] = set()
        self._accepted_sizes: list[Location] = []
        self._must_not_bypass = False
        self.accepted: list[Escape] = []
        self.as_run = self.recording = self._first_recording()

    def find_values_and_state(self) -> None:
        self._state.require_none_after(self._example, self.as_run)
        if exported := self._find_leaks(self._example, self.as_run):
            self.recording = exported.with_values_of(self.as_run)
        self._prober.may_not_end = any(
            ends_a_loop(e.location) for e in self.as_run.escapes.values()
        )

    def record(self, call: Call) -> Recording:
        """Record the model as its user runs it, and raise if that shows state."""
        recording = self.recorder.as_run(call)
        self._state.require_none_after(call, recording)
        if not (call.overrides or call.steered or call.lifting):
            self._note_outcomes(recording)
        return recording

    def require_no_state_in(self, lifted: Recording) -> None:
        self._state.require_none_in_trace(lifted)

    def search_sizes(self) -> None:
        """Probe each side of each condition on sizes, and note the leaks that only they reach."""

        def record(call: Call) -> Recording:
            recording = self.record(call)
            if not (recording.error or call.overrides) and recording.escapes.keys() - self._seen:
                known = len(self._leaks)
                self._find_leaks(call, recording)
                self._elsewhere += self._leaks[known:]
            return recording

        found = self._size_search.run(self._example, self._prober.base, self.as_run, record)
        self._on_sizes += self._unaccepted(b for b in found if self._is_in_the_export(b.condition))

    def search_path(self, call: Call, sizes: Sizes) -> list[BrokenAssumption]:
        """Do the same on a path that the example does not take, and raise if it has state."""
        if (recording := self.record(call)).error:
            return []
        return self._unaccepted(self._size_search.run(call, sizes, recording, self.record))

    def _is_in_the_export(self, condition: Condition) -> bool:
        """Return False for a loop that the exported model can skip, as when a patch replaces it.

        The probes at other counts show whether the file can do without that loop.
        """
        is_on_example = condition in self.as_run.conditions.values()
        if condition.kind is not Kind.COUNTED or not (condition.outcome and is_on_example):
            return True
        if not self._tracer.sizes_are_tensors:
            return not self._prober.model.patch
        location = condition.assumption.location
        skipping = replace(self._example, skipped_loop=(location.file, location.line))
        whole, without = (
            self.recorder.as_exported(c, self._tracer) for c in (self._example, skipping)
        )
        return bool(whole.error or without.error) or whole.outline != without.outline

    def _unaccepted(self, broken: Iterable[BrokenAssumption]) -> list[BrokenAssumption]:
        left = []
        for found in broken:
            location = found.condition.assumption.location
            self._accepted_sizes.append(location) if self.accepts(location) else left.append(found)
        return left

    @property
    def counted_lines(self) -> set[tuple[str, int]]:
        return self._size_search.counted

    def accepts(self, location: Location) -> bool:
        return any(map(location.is_named_by, self._accept))

    def meet_bypassed_branches(self) -> None:
        """Look for probes that take each side of the branches that an export leaves out.

        The file is compared with the model on those, which shows whether it can do without them.
        """
        probes = [probe for probe in self._prober if probe.kind is not ProbeKind.SIZE]
        for probe in sorted(probes, key=lambda probe: probe.is_usual):
            if self._unmet() and probe.sizes == self._prober.base:
                self._note_outcomes(self.recorder.as_run(Call(probe.feed)))
        for decision, _ in self._unmet():
            # A library's code for an export, or a plugin's patch, was written to do without it.
            if is_own_code(decision.location.file) and not self._prober.model.patch:
                self._must_not_bypass = True
            else:
                context.caveat(
                    f"The branch at {decision.location.short} is left out while the model is "
                    "exported, and no probe takes its other side."
                )

    def result(self) -> Assumptions:
        is_lost = any(found.condition.kind is Kind.TAKEN for found in self._on_sizes)
        follows_all = self.recorder.follows_sizes and self._tracer.sizes_are_tensors
        accepted = (*(escape.location for escape in self.accepted), *self._accepted_sizes)
        return Assumptions(
            self.recording,
            self._tracer,
            tuple(self._leaks),
            tuple(escape for _, escapes in self._bypassed.values() for escape in escapes),
            self._must_not_bypass,
            tuple(self._on_sizes),
            accepted,
            bool(self._prober.axes) and (is_lost or not follows_all),
            self,
            tuple(self._elsewhere),
        )

    def notice_unused_accepts(self) -> None:
        for line in self._accept:
            if not any(location.is_named_by(line) for location in self.result().accepted):
                context.notice(f"--accept {line} had no effect: no value is frozen there.")

    def _first_recording(self) -> Recording:
        recording = self.recorder.as_run(self._example)
        if (error := recording.error) and self.recorder.follows_sizes:
            self.recorder.follows_sizes = False
            recording = self.recorder.as_run(self._example)
            context.caveat(
                "The model's sizes cannot be followed through its Python code, so its conditions "
                "on them were only probed.",
                f"It says: {brief(error, 120)}",
            )
        if recording.error:
            raise _analysis_error(recording.error, is_patched=False)
        self._note_outcomes(recording)
        return recording

    def _find_leaks(self, call: Call, as_run: Recording) -> Recording | None:
        """Find the values that matter on one input. Return the model's recording as exported.

        That is made only if the model reads a value or is patched, since it costs another run.
        """
        if not (as_run.escapes or as_run.passes_values_as_numbers or self._prober.model.patch):
            return None
        known, self._seen = self._seen, self._seen | as_run.escapes.keys()
        if (exported := self._as_exported(call)) is None:
            return None
        self._seen |= exported.escapes.keys()

        def rerun(overrides: Overrides) -> Recording:
            return self.recorder.as_exported(overridden(call, overrides), self._tracer)

        found = find_leaks(exported, rerun, lambda escape: escape.key not in known)
        for leak in found:
            (self.accepted if self.accepts(leak.location) else self._leaks).append(leak)
        self._find_bypassed(call, as_run, exported, known)
        return exported

    def _find_bypassed(
        self, call: Call, as_run: Recording, exported: Recording, known: set[Hashable]
    ) -> None:
        """Take the other side of each decision of the user's model, which also shows its writes."""

        def rerun(overrides: Overrides) -> Recording:
            return self.record(overridden(call, overrides))

        for decision in mattering_decisions(as_run, rerun, lambda escape: escape.key not in known):
            sources = with_sources(as_run, [decision])
            unseen = [escape for escape in sources if escape.line not in exported.lines_read]
            if accepted := [escape for escape in unseen if self.accepts(escape.location)]:
                self.accepted += accepted
            elif unseen:
                self._bypassed[decision.key] = decision, unseen

    def _as_exported(self, call: Call) -> Recording | None:
        """Record the model under its tracer. For the example, that is the first which runs it."""
        if call is not self._example:
            recording = self.recorder.as_exported(call, self._tracer)
            return None if recording.error else recording
        for exporter in available_exporters():
            recording = self.recorder.as_exported(call, exporter.tracer)
            if recording.error is None:
                self._tracer = exporter.tracer
                return recording
        assert recording.error
        raise _analysis_error(recording.error, is_patched=bool(self._prober.model.patch))

    def _note_outcomes(self, recording: Recording) -> None:
        for key, outcomes in recording.outcomes.items():
            self._met.setdefault(key, set()).update(outcomes)

    def _unmet(self) -> list[tuple[Escape, list[Escape]]]:
        return [found for key, found in self._bypassed.items() if len(self._met[key]) < 2]


def _analysis_error(error: Exception, is_patched: bool) -> VerificationError:
    failure = VerificationError(
        f"The model fails while it is analysed for frozen values: {brief(error)}",
        ("A plugin's patch may be at fault. " if is_patched else "") + "-v shows the traceback.",
    )
    failure.__cause__ = error
    return failure

"""Tries the ways to export a model, cheapest first, until one gives a good file."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnxport._support import context
from onnxport.errors import ExportError, OnnxportError
from onnxport.exporting import dynamo, torchscript
from onnxport.exporting.base import Unsupported
from onnxport.exporting.jobs import Exporter, Way
from onnxport.graph.interface import FrozenAxis
from onnxport.options import DEFAULT_OPSET, first_opset
from onnxport.pipeline.candidates import Outcome, finish
from onnxport.probing.baseline import Evidence
from onnxport.probing.trace_analysis.findings import leak_error
from onnxport.verifying.explain.mismatch import mismatch, patch_is_wrong, size_lines
from onnxport.verifying.explain.operators import unsupported


@dataclass
class Attempt:
    way: Way
    outcome: Outcome
    rewrites: list[str] = field(default_factory=list)


class Search:
    def __init__(self, evidence: Evidence, exporter: Exporter) -> None:
        self.evidence, self.exporter = evidence, exporter
        self.options = evidence.subject.options
        self.attempts: list[Attempt] = []
        self.opset_is_asked = "opset" in self.options.model_fields_set

    def run(self) -> Attempt:
        """The first good attempt. Without one, raises the error that says most."""
        queue = self._first_ways()
        while queue:
            # Another opset than the one asked for is tried last, and only to give advice.
            queue.sort(key=self._breaks_request)
            attempt = self._attempt(queue.pop(0))
            if attempt.outcome.is_good and not self._breaks_request(attempt.way):
                return attempt
            if attempt.outcome.is_good:
                cause = self._error()
                cause.fix = f"It works with --opset {attempt.way.opset}"
                raise cause
            self.attempts.append(attempt)
            if attempt.outcome.stage != "export":
                break  # a plugin is at fault, whichever way is taken
            tried = [*queue, *(earlier.way for earlier in self.attempts)]
            queue[:0] = [way for way in self._newer_opsets(attempt) if way not in tried]
            plain = replace(attempt.way, rewrites=False)
            if attempt.rewrites and plain.exporter == "torchscript" and plain not in tried:
                queue.append(plain)
        raise self._error()

    def repairs(self, attempt: Attempt) -> list[str]:
        """What it took, beyond a plain export."""
        told = [f"rewrote {', '.join(attempt.rewrites)}"] if attempt.rewrites else []
        if attempt.way.opset != self.options.opset:
            told.insert(0, f"raised the opset to {attempt.way.opset}")
            context.notice(f"The file has opset {attempt.way.opset}, not {self.options.opset}.")
        if attempt.way.exporter == "dynamo" and self.options.exporter == "auto":
            leaks = self.evidence.findings.leaks
            why = f"would freeze a value at {leaks[0].location.short}" if leaks else "failed"
            told.insert(0, f"used dynamo, as TorchScript {why}")
        return told

    def rejected_file(self, make: bool) -> Outcome | None:
        """The file that the error is about. `make` exports one even though it freezes a value."""
        best = max((attempt.outcome for attempt in self.attempts), key=_telling, default=Outcome())
        if make and not best.path and self.evidence.findings.leaks:
            best = self._attempt(Way("torchscript", self.options.opset)).outcome
        return best if best.path else None

    def _first_ways(self) -> list[Way]:
        opset, ways = first_opset(self.options), []
        if self.options.exporter != "dynamo" and not self.evidence.findings.leaks:
            ways.append(Way("torchscript", opset))
        if self.options.exporter != "torchscript" and self.evidence.findings.can_be_captured:
            newer = max(opset, dynamo.OLDEST_OPSET)
            for version in dict.fromkeys([opset, newer] if self.opset_is_asked else [newer]):
                ways += [Way("dynamo", version), Way("dynamo", version, strict=True)]
        return ways

    def _newer_opsets(self, attempt: Attempt) -> list[Way]:
        way, error = attempt.way, attempt.outcome.error
        if way.exporter == "dynamo":
            needs_newer = error is not None and "No Op registered" in error.message
            return [replace(way, opset=dynamo.NEWEST_OPSET)] if needs_newer else []
        if isinstance(error, Unsupported) and error.first_opset:
            return [replace(way, opset=error.first_opset)]
        # Old opsets lack more than whole operators: types, attributes, sizes given as inputs.
        usual = torchscript.NEWEST_OPSET if self.options.forbid_op else DEFAULT_OPSET
        return [replace(way, opset=usual)] if way.opset < usual else []

    def _breaks_request(self, way: Way) -> bool:
        return self.opset_is_asked and way.opset != self.options.opset

    def _attempt(self, way: Way) -> Attempt:
        context.progress(f"Exporting with {way}")
        evidence = self.evidence
        used: list[str] = []
        try:
            exported = self.exporter.export(way, evidence.feed, evidence.findings.harmless)
            used = exported.rewrites
            outcome = finish(evidence, exported.path)
        except ExportError as error:
            return Attempt(way, Outcome(error=error), used)
        if (
            outcome.failed
            and outcome.stage == "export"
            and patch_is_wrong(evidence, outcome.failed)
        ):
            outcome.stage = "patch"
        return Attempt(way, outcome, used)

    def _error(self) -> OnnxportError:
        evidence = self.evidence
        attempts = [a for a in self.attempts if not self._breaks_request(a.way)]
        outcomes = [attempt.outcome for attempt in attempts]
        best = max(outcomes, key=_telling, default=Outcome())
        if best.check and best.failed:
            return mismatch(best.check, best.failed, best.stage)
        leaks = evidence.findings.leaks
        if best.path and best.error and not (leaks and best.check):
            return best.error
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if frozen := [error for error in errors if isinstance(error, FrozenAxis)]:
            lines = size_lines(evidence, [evidence.subject.plan.axes[frozen[0].axis]])
            return ExportError(f"{frozen[0].message}\n{lines}".strip(), "Pass --static.")
        missing = [error for error in errors if isinstance(error, Unsupported)]
        if leaks and not missing:
            return self._advised(leak_error(leaks))
        if missing:
            return self._advised(unsupported(missing[0], evidence.findings))
        first = {a.way.exporter: a.outcome.error for a in reversed(attempts)}
        reasons = [f"  {name}: {error.message}" for name, error in first.items() if error]
        failure = ExportError(
            "\n".join(["The model cannot be exported.", *reversed(reasons)]),
            "-v shows the traceback.",
        )
        failure.__cause__ = errors[0].__cause__ or errors[0]
        return self._advised(failure)

    def _advised(self, error: OnnxportError) -> OnnxportError:
        if self.options.exporter != "auto":
            error.fix = f"Without --exporter, the other exporter is tried too.\n{error.fix}"
        return error


def _telling(outcome: Outcome) -> tuple[bool, bool, int]:
    """Of several wrong files, the one that got furthest shows the real obstacle."""
    probes = outcome.check.evidence.reference.probes if outcome.check else []
    reached = probes.index(outcome.failed) + 1 if outcome.failed else 0
    return outcome.stage != "export", outcome.path is not None, reached

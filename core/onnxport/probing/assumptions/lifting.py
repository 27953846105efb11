"""Lifts the lines at which a trace would assume something, until no assumption is left.

The lifted model is recorded and analysed like any other. What still leaves its graph, such as the
index of a turn that a line compares, is lifted next.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

from onnxport.building.model.location import Location
from onnxport.building.model.program import Program
from onnxport.building.model.source_files import is_user_code
from onnxport.building.model.statements import ends_a_loop
from onnxport.errors import brief
from onnxport.exporting.lifting.lifts import CannotLift, Lifts
from onnxport.exporting.lifting.run import Choices, Line, Report, Site, Stuck
from onnxport.exporting.steering.decisions import STEERABLE_CALLS
from onnxport.following.numbers import Use
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.leaks import find_leaks
from onnxport.probing.assumptions.recorder import Call
from onnxport.probing.assumptions.recording import Escape, Kind, Overrides, Recording
from onnxport.probing.assumptions.sizes import BrokenAssumption
from onnxport.probing.prober import Prober
from onnxport.probing.unusual import unusual_feeds
from onnxport.spec import Feed

_MANY_DECISIONS = 4
"""Path by path, so many would take up to 16 exports."""
_MOST_ROUNDS = 24
_MOST_FEEDS = 24
_MOST_FORCED_TURNS = 512


@dataclass(frozen=True)
class Lifted:
    lifts: Lifts
    report: Report
    example: Feed
    """Inputs on which each side runs."""
    analysis: Assumptions
    """What a trace of the lifted model still assumes."""


def has_loops(analysis: Assumptions, prober: Prober) -> bool:
    """Return whether a trace would fix the turns of a loop, or have many paths."""
    recording = analysis.recording
    decisions = sum(map(len, (recording.outcomes[key] for key in _decisions_of(analysis))))
    return (
        decisions >= _MANY_DECISIONS
        or any(found.condition.kind is Kind.COUNTED for found in analysis.on_sizes)
        or any(_is_count(leak) or any(map(ends_a_loop, _places(leak))) for leak in analysis.leaks)
        or bool(_ends_of_loops(prober))
    )


def may_lift(analysis: Assumptions) -> bool:
    return bool(analysis.leaks or analysis.on_sizes or analysis.recording.sizes_listed)


class Lifter:
    def __init__(
        self, prober: Prober, analysis: Assumptions, example: Feed, hides_export: bool
    ) -> None:
        assert analysis.analyser
        self._prober, self._analysis, self._analyser = prober, analysis, analysis.analyser
        self._example, self._on_sizes = example, list(analysis.on_sizes)
        leaks = (*analysis.leaks, *(analysis.bypassed if hides_export else ()))
        listed = analysis.recording.sizes_listed
        self._lifts = Lifts(Choices(frozenset(listed) | _ends_of_loops(prober)), hides_export)
        self._lift_values(leaks)
        self._lift_sizes(self._on_sizes)
        self._reasons: dict[Site, Stuck] = {}
        self._searched: set[tuple[Site, int]] = set()

    def lifted(self) -> Lifted:
        """Raises `CannotLift` if nothing is lifted, or if a loop or a value stays in Python."""
        for _ in range(_MOST_ROUNDS):
            before, (recording, report) = self._lifts.choices, self._best_recording()
            if report.failures:
                self._reasons.update(report.failures)
                self._add(unlifted=self._reasons)
                continue
            found = find_leaks(recording, partial(self._rerun, self._example))
            leaks = [leak for leak in found if not self._analyser.accepts(leak.location)]
            self._lift_values(leaks)
            self._add(varying=recording.varying_results, lines=recording.sizes_listed)
            if self._lifts.choices == before:
                self._leave_to_paths(leaks, report)
                self._search_sides(report)
                self._add(lines=self._size_branches_inside(recording, report))
            if self._lifts.choices == before:
                self._analyser.require_no_state_in(recording)
                accepted = [leak.location for leak in found if leak not in leaks]
                analysis = self._what_is_left(recording, report, leaks, accepted)
                return Lifted(self._lifts, report, self._example, analysis)
        raise CannotLift("each line that is lifted shows a further one")

    # What is lifted.

    def _lift_values(self, leaks: Iterable[Escape]) -> None:
        for leak in leaks:
            lines = list(map(_line, _places(leak)))
            is_length = leak.assumption and leak.assumption.text.startswith("its length")
            self._add(lines=lines, on_values=lines, counts=lines[:1] if is_length else ())

    def _lift_sizes(self, broken: Iterable[BrokenAssumption]) -> None:
        counted = self._analyser.counted_lines
        taken = (found.condition for found in broken if found.condition.kind is Kind.TAKEN)
        self._add(lines=[*counted, *(_line(c.assumption.location) for c in taken)], counts=counted)

    def _add(self, **more: Iterable[object]) -> None:
        choices = self._lifts.choices
        joined: dict[str, Any] = {
            name: frozenset(getattr(choices, name)).union(own) for name, own in more.items()
        }
        self._lifts = replace(self._lifts, choices=replace(choices, **joined))

    def _size_branches_inside(self, recording: Recording, report: Report) -> set[Line]:
        """Return the lines in regions at which a size decides, and not always in the same way."""
        keys: Any = recording.size_branches & report.around.keys()
        inside = {(file, span[0]) for _, frames in keys for file, span in frames[:1]}
        return inside.intersection(map(_line, _turning(self._prober)))

    def _leave_to_paths(self, leaks: list[Escape], report: Report) -> None:
        """Leave the branches around a decision of Python's to Python too. A loop cannot be."""
        for leak in leaks:
            around = report.around.get(leak.key[:2], ())  # type: ignore[index]
            if loops := [site for site in around if not report.regions[site].ways]:
                raise self._error(leak, report.regions[loops[-1]].location)
            if leak.call not in STEERABLE_CALLS:
                is_loop = _is_count(leak)
                raise self._error(leak, _places(leak)[-1] if is_loop else None)
            self._add(unlifted=around)

    def _search_sides(self, report: Report) -> None:
        """Look for state and for conditions on sizes, in each block that the example leaves out."""
        on_example = Report()
        self._prober.model.snapshot.restore()
        self._lifts.applied_to(self._prober.model.program, on_example).run(self._example)
        for site, region in report.regions.items():
            taken = set(on_example.taken[site])
            for way in (
                set(range(region.ways)) - taken if region.ways else [] if any(taken) else [2]
            ):
                if not site.is_guard and (site, way) not in self._searched:
                    self._searched.add((site, way))
                    forced = partial(
                        self._lifts.applied_to,
                        forced={**region.path, site: way},
                        most_turns=_MOST_FORCED_TURNS,
                    )
                    call = Call(self._example, lifting=forced)
                    self._on_sizes += self._analyser.search_path(call, self._prober.base)
        self._lift_sizes(self._on_sizes)
        self._add(lines=_ends_of_loops(self._prober))

    # Runs.

    def _best_recording(self) -> tuple[Recording, Report]:
        """Record the lifted model, on other inputs if some side fails on the example."""

        def problems(run: tuple[Recording, Report]) -> float:
            return float("inf") if run[0].error else len(run[1].failures)

        best = self._recording(self._example)
        prober = self._prober
        usual = [probe.feed for probe in prober.usual if probe.sizes == prober.base]
        feeds = itertools.chain(usual, unusual_feeds(prober, prober.base))
        for feed in itertools.islice(feeds, _MOST_FEEDS):
            causes = [best[0].error] if best[0].error else [why for _, why in best[1].failures]
            if all(getattr(cause, "is_final", False) for cause in causes):
                break
            if problems(other := self._recording(feed)) < problems(best):
                best, self._example = other, feed
        if isinstance(error := best[0].error, CannotLift):
            raise error
        if error:
            raise CannotLift(f"the model fails once it is lifted ({brief(error, 160)})") from error
        return best

    def _recording(self, feed: Feed) -> tuple[Recording, Report]:
        recorder, lifts, lines = self._analyser.recorder, self._lifts, set[Line]()
        lifts.code.add_at([*lifts.choices.lines, *recorder.instrumented.first_lines])
        reports = [Report()]

        def lifting(program: Program) -> Program:
            reports.append(Report())
            return lifts.applied_to(program, reports[-1])

        while True:
            with _functions_to_rewrite(reports, lines):
                recording = recorder.as_exported(Call(feed, lifting=lifting), self._analysis.tracer)
            if not lifts.code.add_at([*lines, *recorder.instrumented.first_lines]):
                return recording, reports[-1]

    def _rerun(self, feed: Feed, overrides: Overrides) -> Recording:
        call = Call(feed, overrides, lifting=self._lifts.applied_to)
        return self._analyser.recorder.as_exported(call, self._analysis.tracer)

    # The result.

    def _what_is_left(
        self, recording: Recording, report: Report, leaks: list[Escape], accepted: list[Location]
    ) -> Assumptions:
        first, lifted = self._analysis, {line for site in report.regions for line in site.lines}
        met = lifted | {escape.line for escape in recording.escapes.values()}
        unmet = [e for e in first.leaks_at_other_sizes if not met >= set(map(_line, _places(e)))]
        kept = {Kind.COUNTED: report.counted, Kind.TAKEN: report.repeated, Kind.COMPARED: lifted}
        lines = frozenset((kind, *line) for kind, own in kept.items() for line in own)
        first = replace(first, lifted_lines=lines)
        on_sizes = first.unlifted(self._on_sizes)
        if not report.regions and (leaks or on_sizes):
            raise CannotLift("it has no loop or branch to lift")
        return replace(
            first,
            recording=recording.with_values_of(first.recording),
            leaks=(*leaks, *unmet),
            on_sizes=on_sizes,
            accepted=(*first.accepted, *accepted),
            must_not_bypass=False,
            lifts=self._lifts,
        )

    def _error(self, leak: Escape, loop: Location | None) -> CannotLift:
        lines = set(map(_line, _places(leak)))
        stuck = next(
            (s for site, s in self._reasons.items() if lines.intersection(site.lines)), None
        )
        assumed = f", and assumes that {leak.assumption.text}" if leak.assumption else ""
        error = CannotLift(stuck.reason if stuck else f"a value goes to Python there{assumed}")
        error.location, error.loop = _places(leak)[-1], loop
        return error


@contextmanager
def _functions_to_rewrite(reports: list[Report], lines: set[Line]) -> Iterator[None]:
    """Note each function that may ask for the length of a list with a spread, or `is True`."""

    def note(frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if is_user_code(code.co_filename) and (reports[-1].spreads or _tests_is_true(code)):
            lines.add((code.co_filename, code.co_firstlineno))

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)


@lru_cache(maxsize=4096)
def _tests_is_true(code: CodeType) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(type(one.argval) is bool and two.opname == "IS_OP" for one, two in pairs)


def _ends_of_loops(prober: Prober) -> set[Line]:
    """Return the lines at which a comparison of a free size may end a loop."""
    return {_line(location) for location in _turning(prober) if ends_a_loop(location)}


def _turning(prober: Prober) -> list[Location]:
    return [at for lines in prober.size_lines.values() for at, turns in lines.items() if turns]


def _decisions_of(analysis: Assumptions) -> list[object]:
    leaks, recording = {leak.key for leak in analysis.leaks}, analysis.recording
    decisions = (recording.escapes[key] for key in recording.outcomes if key in recording.escapes)
    return [e.key for e in decisions if e.key in leaks or not leaks.isdisjoint(e.sources)]


def _is_count(leak: Escape) -> bool:
    text = leak.assumption.text if leak.assumption else ""
    return text.startswith("its length") or text.endswith(Use.COUNT)


def _places(leak: Escape) -> list[Location]:
    """Return where a value leaves its tensor, and where Python then acts on it."""
    return [leak.location, *([leak.assumption.location] if leak.assumption else [])]


def _line(location: Location) -> Line:
    return location.file, location.line

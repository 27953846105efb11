"""The size analysis as one step: it repairs a graph, and adds probes that put it to the test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from onnxport._support import context
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import VerificationError
from onnxport.graph import interface
from onnxport.probing.baseline import Baseline
from onnxport.probing.range_ends import ShapeProbe
from onnxport.probing.sizes import REQUIRED_PROBE_BUDGET, SizeSurvey
from onnxport.probing.trace_analysis.recorder import Recording
from onnxport.size_analysis.large_sizes import check_shapes
from onnxport.size_analysis.rounding import Repair, Rounding, analyse_rounding
from onnxport.size_analysis.space import SizeSpace
from onnxport.spec import Sizes

_PROBES_PER_PLACE = 3
_MAX_TRIES_PER_PLACE = 24
_LONG_SIZES = (257, 129, 65)
_MAX_PLACES = 4


@dataclass(frozen=True)
class Coverage:
    analysed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each axis, the sizes at which the graph's rounding or its shapes were checked."""
    caveats: Sequence[str] = ()


@dataclass(frozen=True)
class SizeAnalysis:
    baseline: Baseline
    space: SizeSpace
    rounding: Rounding
    unprobed: list[Sizes]
    """Suspect sizes of which none was cheap enough to run."""
    unrepaired: list[Sizes]
    """The same for sizes at which no repair helps."""

    @property
    def repairs(self) -> list[Repair]:
        return self.rounding.repairs

    def after(self, earlier: Sequence[str]) -> SizeAnalysis:
        """With what was done to the graph `earlier` at the start of each repair's descriptions."""
        repairs = [Repair(r.model, [*earlier, *r.descriptions]) for r in self.repairs]
        return replace(self, rounding=replace(self.rounding, repairs=repairs))

    def require_right_as_it_is(self) -> None:
        """For a file that cannot be repaired, a suspect that no probe can clear is a fault."""
        if self.unprobed:
            raise _rounding_error(
                self.unprobed[0], "Export the model with onnxport run, which repairs that."
            )
        if self.rounding.has_unknown_lengths:
            context.caveat(
                "A Resize has lengths that depend on values, and may round otherwise at others."
            )

    def coverage(self, finished: onnx.ModelProto) -> Coverage:
        """Also checks the finished graph's shapes at the costly ends, and raises if it fails."""
        if self.unrepaired:
            raise _rounding_error(self.unrepaired[0], "Resize to a size that is a whole number.")
        baseline, first = self.baseline, self.baseline.probes.first
        example = ShapeProbe(first.sizes, first.output_shapes)
        confirmed = check_shapes(finished, self.space, example, baseline.range_ends.not_run)
        analysed = {name: list(sizes) for name, sizes in self.rounding.analysed.items()}
        caveats = list(self.rounding.caveats)
        if self.unprobed:
            caveats.append(
                f"The graph's rounding was repaired for {format_sizes(self.unprobed[0])}. That is "
                "too costly to run, so the model did not confirm the repair."
            )
        for name, axis in self.space.axes.items():
            end, largest = self.space.range_of(name)[-1], baseline.survey.sizes_tried(name)[-1]
            if axis.max is None or end <= largest:
                continue
            has_shapes = any(probe.sizes[name] == end for probe in confirmed)
            if has_shapes:
                analysed.setdefault(name, []).append(end)
            checked = "only its shapes were checked" if has_shapes else "it was not checked"
            caveats.append(
                f"{name}={end} is too costly to run, so {checked}. The largest run had {largest}."
            )
        return Coverage(analysed, caveats)


def _rounding_error(sizes: Sizes, fix: str) -> VerificationError:
    return VerificationError(
        f"The file rounds a size otherwise than the model at {format_sizes(sizes)}.", fix
    )


def analyse_sizes(
    graph: onnx.ModelProto,
    baseline: Baseline,
    input_order: Sequence[int],
    recording: Recording | None = None,
) -> SizeAnalysis:
    """`input_order` has, for each input of the graph, the position of the model's input.

    `recording` is of the run that the graph was exported from, if that was not the example's.
    """
    survey, recording = baseline.survey, recording or baseline.analysis.recording
    names = dict(zip(input_order, (info.name for info in interface.inputs_of(graph)), strict=True))
    space = SizeSpace(
        survey.plan,
        survey.base,
        {axis.name: axis for axis in baseline.axis_infos()},
        survey.non_batch_axes(),
        names,
    )
    rounding = analyse_rounding(graph, space, recording.python_floats)
    if rounding.rounds_positions:
        _probe_long_axes(survey)
    unprobed = [
        sizes
        for place in rounding.suspects[:_MAX_PLACES]
        for sizes in probe_suspects(survey, place)
    ]
    return SizeAnalysis(
        baseline, space, rounding, unprobed, probe_suspects(survey, rounding.unrepairable)
    )


def _probe_long_axes(survey: SizeSurvey) -> None:
    """The last bit of a logarithm can move one position into another bucket, as a run shows."""
    for name in survey.non_batch_axes():
        lengths = (nearest_allowed(survey.axes[name], length) for length in _LONG_SIZES)
        for sizes in (survey.base | {name: length} for length in lengths):
            if survey.estimate(sizes) <= REQUIRED_PROBE_BUDGET and survey.probes.at(sizes):
                break


def combined(
    parts: Sequence[SizeAnalysis], baseline: Baseline, repairs: list[Repair], caveats: Sequence[str]
) -> SizeAnalysis:
    """The analysis of a graph that was joined from several, whose `repairs` are given."""
    analysed: dict[str, Sequence[int]] = {}
    for part in parts:
        for name, sizes in part.rounding.analysed.items():
            analysed[name] = sorted(set(sizes).intersection(analysed.get(name, sizes)))
    all_caveats = [*caveats, *(text for part in parts for text in part.rounding.caveats)]
    return SizeAnalysis(
        baseline,
        parts[0].space,
        Rounding(repairs, analysed=analysed, caveats=list(dict.fromkeys(all_caveats))),
        [sizes for part in parts for sizes in part.unprobed],
        [sizes for part in parts for sizes in part.unrepaired],
    )


def probe_suspects(survey: SizeSurvey, suspects: list[Sizes]) -> list[Sizes]:
    """Run the model at the cheapest suspects that it takes. Returns them all if none is cheap."""
    cheapest = sorted(suspects, key=survey.estimate)[:_MAX_TRIES_PER_PLACE]
    affordable = [sizes for sizes in cheapest if survey.estimate(sizes) <= REQUIRED_PROBE_BUDGET]
    accepted = 0
    for sizes in affordable:
        accepted += survey.probes.at(sizes) is not None
        if accepted == _PROBES_PER_PLACE:
            break
    return [] if affordable else cheapest

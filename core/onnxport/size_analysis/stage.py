"""The size analysis as one step: it repairs a graph, and adds probes that put it to the test."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from onnxport.building.inputs.plan import nearest_allowed
from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import VerificationError
from onnxport.graph import editing
from onnxport.graph.marks import DOMAIN
from onnxport.graph.queries import name_of
from onnxport.graph.regions import fold_regions
from onnxport.graph.rules import Rule, rewritten
from onnxport.probing.budget import Priority
from onnxport.probing.prober import Prober, ShapeRun
from onnxport.probing.sizes import add_suspects
from onnxport.size_analysis.long_sums import long_sum_rules
from onnxport.size_analysis.rounding import Repair, Rounding, analyse_rounding
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import Evaluator, Walker
from onnxport.spec import Sizes

_LONG_SIZES = (257, 129, 65)
_PLACES_PROBED_IN_FULL = 4
"""Each further place in the graph that rounds otherwise gets one probe."""


@dataclass(frozen=True)
class Coverage:
    analysed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each axis, the sizes at which the graph's rounding or its shapes were checked."""
    caveats: Sequence[str] = ()


@dataclass(frozen=True)
class SizeAnalysis:
    prober: Prober
    space: SizeSpace
    rounding: Rounding
    unprobed: Sizes | None
    """A suspect size that is too large to run, where no other could stand in for it."""
    unrepaired: Sizes | None
    """The same for sizes at which no repair helps."""
    has_long_sums: bool = False
    is_repaired: bool = True
    """False for a file that is checked as it is, where each such suspect is a fault."""

    @property
    def repairs(self) -> list[Repair]:
        return self.rounding.repairs

    def coverage(self, finished: onnx.ModelProto) -> Coverage:
        """Return what was checked of a file without running it, and raise if that shows a fault."""
        if self.unprobed and not self.is_repaired:
            fix = "Export the model with onnxport run, which repairs that."
            raise _rounding_error(self.unprobed, fix)
        if self.unrepaired:
            raise _rounding_error(self.unrepaired, "Resize to a size that is a whole number.")
        prober = self.prober
        example = ShapeRun(prober.first.sizes, prober.first.output_shapes)
        confirmed = _check_shapes(finished, self.space, example, prober.unrun_ends)
        analysed = {name: list(sizes) for name, sizes in self.rounding.analysed.items()}
        caveats = list(self.rounding.caveats)
        if self.rounding.has_unknown_lengths and not self.is_repaired:
            caveats.append(
                "A Resize has lengths that depend on values, and may round otherwise at others."
            )
        if self.has_long_sums and not self.is_repaired:
            caveats.append(
                "The file has a sum that drifts on large, even inputs. onnxport run repairs that."
            )
        if self.unprobed:
            caveats.append(
                f"The graph's rounding was repaired for {format_sizes(self.unprobed)}. That is "
                "too costly to run, so the model did not confirm the repair."
            )
        for name, axis in self.space.axes.items():
            end, largest = self.space.range_of(name)[-1], prober.sizes_tried(name)[-1]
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
    model: ir.Model,
    prober: Prober,
    python_floats: Collection[float],
    input_order: Sequence[int] | None = None,
) -> SizeAnalysis:
    """Find the sizes at which a graph may round otherwise than the model, and probe some.

    `python_floats` are the numbers that the model was seen to pass to torch. `input_order` has, for
    each input of the graph, the position of the model's input.
    """
    names = [name_of(value) for value in model.graph.inputs if not value.is_initializer()]
    space = SizeSpace(
        prober.model.plan,
        prober.base,
        {axis.name: axis for axis in prober.axis_infos()},
        prober.non_batch_axes,
        dict(zip(input_order or range(len(names)), names, strict=True)),
    )
    rounding = analyse_rounding(model, space, python_floats)
    sums = long_sum_rules(model, space)
    repairs = [_with_rules(repair, sums) for repair in rounding.repairs]
    has_long_sums = repairs[0].model is not rounding.repairs[0].model
    rounding = replace(rounding, repairs=list(map(_folded, repairs)))
    if rounding.rounds_positions:
        _probe_long_axes(prober)
    found = [
        *(add_suspects(prober, place) for place in rounding.suspects[:_PLACES_PROBED_IN_FULL]),
        *(add_suspects(prober, place, 1) for place in rounding.suspects[_PLACES_PROBED_IN_FULL:]),
    ]
    unprobed, unrepaired = (
        next(filter(None, found), None),
        add_suspects(prober, rounding.unrepairable),
    )
    return SizeAnalysis(prober, space, rounding, unprobed, unrepaired, has_long_sums)


def _with_rules(repair: Repair, rules: Sequence[Rule]) -> Repair:
    model, applied = rewritten(repair.model, rules)
    return Repair(model, [*repair.descriptions, *(rule.description for rule in applied)])


def _folded(repair: Repair) -> Repair:
    """Make the Loop and If nodes. Until now their bodies lay flat, where the analysis sees them."""
    if DOMAIN not in repair.model.opset_imports:
        return repair
    proto, tensors = editing.to_proto(repair.model), repair.model.graph.initializers.values()
    fold_regions(proto)
    folder = next(filter(None, (getattr(t.const_value, "base_dir", None) for t in tensors)), None)
    return replace(repair, model=editing.from_proto(proto, folder))


def _probe_long_axes(prober: Prober) -> None:
    """Add a long probe, on which a logarithm's last bit can move a position to another bucket."""
    for name in prober.non_batch_axes:
        lengths = (nearest_allowed(prober.axes[name], length) for length in _LONG_SIZES)
        for sizes in (prober.base | {name: length} for length in lengths):
            if prober.affords(sizes, Priority.REQUIRED) and prober.at(sizes):
                break


def combined(
    parts: Sequence[SizeAnalysis], repairs: list[Repair], caveats: Sequence[str]
) -> SizeAnalysis:
    """Return the analysis of a graph that was joined from several, whose `repairs` are given."""
    analysed: dict[str, Sequence[int]] = {}
    for part in parts:
        for name, sizes in part.rounding.analysed.items():
            analysed[name] = sorted(set(sizes).intersection(analysed.get(name, sizes)))
    all_caveats = [*caveats, *(text for part in parts for text in part.rounding.caveats)]
    return replace(
        parts[0],
        rounding=Rounding(repairs, analysed=analysed, caveats=list(dict.fromkeys(all_caveats))),
        unprobed=next((part.unprobed for part in parts if part.unprobed), None),
        unrepaired=next((part.unrepaired for part in parts if part.unrepaired), None),
    )


def _check_shapes(
    model: onnx.ModelProto, space: SizeSpace, example: ShapeRun, ends: Sequence[ShapeRun]
) -> list[ShapeRun]:
    """Return the ends at which every output's shape is confirmed, and raise if one is wrong.

    The walk is trusted only if it gives the right shapes for the `example`, which did run.
    """
    if not ends:
        return []
    names = [value.name for value in model.graph.output]
    converted = editing.from_proto(model)
    walker = Walker(converted, names, Evaluator(converted))

    def problem_at(probe: ShapeRun) -> str | None:
        """Return what is wrong, "" if nothing is, and None if that cannot be told."""
        tensors = walker.at(space.shapes(probe.sizes))
        for name, expected in zip(names, probe.output_shapes, strict=False):
            found = tensors[name]
            if found.failure:
                return found.failure
            if found.count is None:
                return None
            if found.shape != expected:
                return f"{name} has the shape {list(found.shape or ())}, not {list(expected)}"
        return ""

    confirmed = []
    for end in ends if problem_at(example) == "" else ():
        if problem := problem_at(end):
            raise VerificationError(
                f"The file is wrong at {format_sizes(end.sizes, unlike=space.base)}, going by its "
                f"shapes: {problem}.",
                "Keep sizes out of Python, or declare a range that is small enough to run.",
            )
        if problem is not None:
            confirmed.append(end)
    return confirmed

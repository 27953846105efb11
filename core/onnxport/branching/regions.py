"""Verifies each side of each lifted branch, and each lifted loop at 0, 1, 2 and many turns.

What no probe does by itself is forced, in both the model and the file.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir
from onnx import helper

from onnxport._support import context
from onnxport.branching.checking import problem_of
from onnxport.building.inputs.plan import nearest_allowed
from onnxport.building.weights.tracking import WeightUsage
from onnxport.errors import VerificationError, listing
from onnxport.exporting.lifting.run import Region, Report, Site
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import nodes_in
from onnxport.graph.regions import regions_in
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.lifting import Lifted
from onnxport.probing.baseline import Baseline, output_infos
from onnxport.probing.budget import Allowance, Priority
from onnxport.probing.prober import Probe, Prober
from onnxport.probing.special_values import add_values_special_to
from onnxport.probing.unusual import unusual_feeds
from onnxport.result import PathInfo, ProbeKind, TensorInfo
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Feed
from onnxport.verifying.check import CheckedPath

_MANY = 3
"""So many turns stand for any more."""
_FEWEST_PROBES = 6
"""So many are followed through the regions, and forced, whatever they cost."""
Forced = Mapping[Site, int]


@dataclass(frozen=True)
class _Way:
    """A side of a branch, or a number of turns."""

    label: str
    taken_by: Sequence[Probe]
    forced: Forced
    probes: Prober | None
    """With the answers of the model when it is forced that way."""


class RegionChecks:
    def __init__(self, prober: Prober, lifted: Lifted, baseline: Baseline) -> None:
        assert baseline.comparison
        self._prober, self._lifted, self._tolerance = prober, lifted, baseline.comparison.tolerance
        self._regions = {s: r for s, r in lifted.report.regions.items() if not s.is_guard}
        self._endless: set[Site] = set()
        self._add_sizes_with_many_turns()
        self._add_special_values(baseline.analysis)
        self._taken = {p: taken for p in self._affordable() if (taken := self._follow(p.feed))}
        self._add_values_that_take_rare_ways()
        turns = (n for taken in self._taken.values() for own in taken.values() for n in own)
        # A loop that is forced past its way out may never end.
        self._most_turns = 4 * max(turns, default=0) + 16
        self._ways = [way for site in self._regions for way in self._ways_through(site)]
        self._require_weights_loaded()
        self.baseline = replace(
            baseline,
            example=lifted.example,
            outputs=self._output_infos(baseline.analysis),
            analysis=lifted.analysis,
        )

    @property
    def descriptions(self) -> list[str]:
        """What was lifted, in the summary's words."""
        regions = self._lifted.report.regions
        loops = dict.fromkeys(r.location.short for r in regions.values() if not r.ways)
        branches = dict.fromkeys(r.location.short for r in self._regions.values() if r.ways)
        found = ("a Loop", loops), ("an If", branches)
        return [f"wrote {node} for {listing(lines)}" for node, lines in found if lines]

    def sources_in(self, model: ir.Model) -> dict[str, str]:
        """Return the line of each Loop and If by its name, in the form of a stack trace."""
        places = {site.name: r.location for site, r in self._lifted.report.regions.items()}
        names = (node.name or "" for node in nodes_in(model.graph))
        found = ((name, places.get(name.partition("/")[0])) for name in names)
        return {name: f"{place.file}({place.line}): forward" for name, place in found if place}

    def _output_infos(self, first: Assumptions) -> tuple[TensorInfo, ...]:
        """Describe the outputs anew, since a way that no probe takes may give other shapes."""
        forced = [probe for way in self._ways for probe in way.probes or ()]
        # A turn's index counts as a value, but only a value of the inputs frees an axis.
        varies = (self._lifted.analysis if first.leaks else first).has_data_dependent_shape
        return output_infos(self._prober.model, [*self._prober, *forced], varies)

    def _add_special_values(self, first: Assumptions) -> None:
        """Probe with the values that are special to operators on sides that the example skips."""
        analysis, prober = self._lifted.analysis, self._prober
        new = analysis.recording.value_operators - first.recording.value_operators
        if not analysis.accepted:
            add_values_special_to(new, prober, prober.base)

    def _require_weights_loaded(self) -> None:
        """Refuse a side that reads weights which the checkpoint lacks."""
        model, usage = self._prober.model, WeightUsage()
        for way in self._ways if model.unloaded else ():
            for probe in itertools.islice(way.probes or way.taken_by, 1):
                model.snapshot.restore()
                program = self._lifted.lifts.applied_to(model.program, forced=way.forced)
                program.inside(lambda: usage).run(probe.feed)
        for weights in model.unloaded:
            weights.require_unused(usage.unused(model.program.model))

    def check(self, file: ModelFile, runtime: Runtime) -> list[CheckedPath]:
        """Force the file each way, and raise if it is wrong on one."""
        checked, target = [], file.graph_path.with_stem("forced")
        for number, way in enumerate(self._ways, 1):
            if way.probes:
                context.progress(f"Verifying way {number} of {len(self._ways)} by forcing it")
                graph = file.graph()
                _force(graph, way.forced, self._endless)
                if problem := problem_of(graph, target, way.probes, runtime, self._tolerance):
                    raise VerificationError(f"Forced to where {way.label}, the file {problem}.")
            info = PathInfo([way.label], len(way.taken_by), len(list(way.probes or ())))
            checked.append(CheckedPath(info, way.taken_by))
        return checked

    def _add_sizes_with_many_turns(self) -> None:
        prober, counted = self._prober, self._lifted.report.counted
        for name, lines in prober.size_lines.items():
            for location, turning in lines.items():
                size = nearest_allowed(prober.axes[name], _MANY * max(turning, default=0) + 1)
                sizes = prober.base | {name: size}
                is_new = (location.file, location.line) in counted and size > prober.sizes_tried(
                    name
                )[-1]
                if is_new and prober.affords(sizes, Priority.REQUIRED):
                    prober.nearest(name, size)

    def _affordable(self) -> list[Probe]:
        prober, allowance = self._prober, Allowance(Priority.LIKELY)
        probes = sorted(prober, key=lambda probe: prober.estimate(probe.sizes))
        largest = max(prober.usual, key=lambda probe: prober.estimate(probe.sizes))
        return [
            probe
            for number, probe in enumerate(probes)
            if allowance.pays(prober.estimate(probe.sizes))
            or number < _FEWEST_PROBES
            or probe is largest
        ]

    def _add_values_that_take_rare_ways(self) -> None:
        prober, choices = self._prober, self._lifted.lifts.choices
        wanted = {
            (site, way)
            for site, region in self._regions.items()
            for way in range(region.ways or _MANY + 1)
            if not set(site.lines).isdisjoint(choices.on_values)
        }
        wanted -= {way for taken in self._taken.values() for way in self._ways_of(taken)}
        allowance = Allowance(Priority.LIKELY)
        for feed in unusual_feeds(prober, prober.base):
            if not (wanted and allowance.pays(prober.cost)):
                break
            if (taken := self._follow(feed)) and (new := wanted & self._ways_of(taken)):
                label = "values that take a rare path"
                if probe := prober.add(ProbeKind.EXTREME, label, prober.base, feed):
                    self._taken[probe] = taken
                    wanted -= new

    def _ways_of(self, taken: Mapping[Site, list[int]]) -> set[tuple[Site, int]]:
        return {
            (site, way if region.ways else min(way, _MANY))
            for site, region in self._regions.items()
            for way in taken.get(site, ())
        }

    def _follow(self, feed: Feed) -> Mapping[Site, list[int]]:
        """Return the ways that the model takes. There are none if it fails."""
        model, report = self._prober.model, Report()
        program = self._lifted.lifts.applied_to(model.program, report)
        try:
            Prober(replace(model, program=program), self._prober.store).run(feed)
        except Exception:
            return {}
        self._endless |= report.endless
        return report.taken

    def _ways_through(self, site: Site) -> Iterator[_Way]:
        region, in_python = self._regions[site], self._lifted.report.in_python
        on_values = not set(site.lines).isdisjoint(self._lifted.lifts.choices.on_values)
        has_run = False
        for way in range(region.ways or _MANY + 1):
            label = f"{region.location.short} {_in_words(region, way)}"
            taking = [p for p, taken in self._taken.items() if (site, way) in self._ways_of(taken)]
            # The file cannot be forced where Python has decided.
            can_force = in_python.isdisjoint([site, *region.path])
            wants_force = region.ways or (on_values and not taking)
            forced: Forced = {**region.path, site: way}
            probes = self._forced_probes(site, forced) if can_force and wants_force else None
            if region.ways and not (probes or taking):
                forced, probes = self._by_a_detour(site, forced) if can_force else (forced, None)
                if not probes:
                    raise VerificationError(f"No input was found to check where {label}.")
            if probes or taking:
                has_run |= way > 0
                yield _Way(label, taking, forced if probes else {}, probes)
            elif way == _MANY and not has_run:
                raise VerificationError(
                    f"No input gives the loop at {region.location.short} a turn."
                )
            elif way == _MANY:
                context.caveat(f"No probe ran the loop at {region.location.short} more than twice.")

    def _by_a_detour(self, site: Site, forced: Forced) -> tuple[Forced, Prober | None]:
        """Force one more region, in case that one leaves too early or is never entered."""
        for other, region in self._regions.items():
            is_free = other not in forced and other not in self._lifted.report.in_python
            for way in (range(region.ways) or [1]) if is_free else ():
                if probes := self._forced_probes(site, {**forced, other: way}):
                    return {**forced, other: way}, probes
        return forced, None

    def _forced_probes(self, site: Site, forced: Forced) -> Prober | None:
        """Record the answers of the model, without patches, where it is forced, if it gives any."""
        model, way, reports = self._prober.model, forced[site], Report()
        program = self._lifted.lifts.applied_to(model.program, reports, forced, self._most_turns)
        prober = Prober(replace(model, program=program), self._prober.store)
        sources = [
            (probe.kind, probe.label, probe.sizes, probe.feed)
            for probe, taken in self._taken.items()
            if probe.is_finite and probe.kind is not ProbeKind.EXTREME
            if set(taken.get(site, ())) != {way}
        ]
        example = ProbeKind.VALUES, "the example", model.sizes, self._lifted.example
        allowance, step = Allowance(Priority.SWEEP), max(len(sources) // _FEWEST_PROBES, 1)
        for number, source in enumerate([example, *sources]):
            if allowance.pays(self._prober.estimate(source[2])) or not number % step:
                reports.taken.clear()
                probe = prober.make(*source)
                if probe and probe.has_finite_outputs and way in reports.taken[site]:
                    prober.keep(probe)
        self._endless |= reports.endless
        return prober if list(prober) else None


def _in_words(region: Region, way: int) -> str:
    if not region.ways:
        return f"runs {'many turns' if way == _MANY else ('no turn', 'one turn', 'two turns')[way]}"
    return f"is {('true', 'false')[way]}" if region.ways == 2 else f"picks item {way}"


def _force(model: onnx.ModelProto, forced: Forced, endless: Collection[Site]) -> None:
    """Make each If of these regions go the given way, and each Loop end after so many turns."""
    sites = {site.name: site for site in forced}
    for graph, node, region in regions_in(model):
        if region not in sites:
            continue
        way = forced[sites[region]]
        name, source = f"{node.output[0]}/forced", node.input[0]
        if node.op_type == "If":
            # A runtime would fold a constant condition, and so run another graph.
            is_first = way < int(node.name.split("/")[1])
            new = [helper.make_node("Equal" if is_first else "Xor", [source, source], [name])]
        elif sites[region] in endless:
            new, body = (
                [helper.make_node("Constant", [], [name], value_int=way)],
                node.attribute[0].g,
            )
            true = helper.make_tensor(f"{name}/true", onnx.TensorProto.BOOL, [], [True])
            model.graph.initializer.append(true)
            body.node.append(helper.make_node("Identity", [true.name], [f"{name}/again"]))
            node.input[1], body.output[0].name = true.name, f"{name}/again"
        else:
            most = helper.make_node("Constant", [], [f"{name}/most"], value_int=way)
            new = [most, helper.make_node("Min", [source, most.output[0]], [name])]
        position, node.input[0] = list(graph.node).index(node), name
        for other in reversed(new):
            graph.node.insert(position, other)

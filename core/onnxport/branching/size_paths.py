"""Finds the sizes at which a model takes a path that has no graph yet.

Forcing a decision on a size would give paths that no size leads to, far too many for a model that
compares its size in every block. Instead the conditions of the known paths are worked out at each
size, without running the network. A size that fits none of them is an example of a new path.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxport._support import context
from onnxport.branching.paths import CannotBranch, CodePath, Decisions, PathFinder, forcing
from onnxport.building.inputs.syntax import format_sizes
from onnxport.exporting.steering.program import SteeredRun
from onnxport.probing.budget import Priority
from onnxport.probing.prober import Prober, TooLarge
from onnxport.size_analysis.rounding import EVALUATIONS_PER_SWEEP
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import Evaluator, Walker
from onnxport.spec import Sizes

_MAX_TRIES_PER_PATH = 24
"""After so many sizes that the model rejects, it is taken to reject all that lead there."""


class SizePaths:
    def __init__(
        self,
        finder: PathFinder,
        graph_of: Callable[[CodePath], ir.Model],
        prober: Prober,
        space: SizeSpace,
    ) -> None:
        self._finder, self._graph_of, self._prober, self._space = finder, graph_of, prober, space
        self._evaluator = Evaluator(graph_of(finder.paths[0]))
        self._walkers: dict[Decisions, Walker] = {}
        self._members: dict[Decisions, list[Sizes]] = defaultdict(list)
        """The sizes that were seen to fit each path."""
        self._tries = Counter[Decisions]()
        self.caveats: list[str] = []

    def search(self) -> None:
        """Add the missing paths to the finder, and probes at some sizes of each to the prober."""
        if not any(d.is_on_size for path in self._finder.paths for d in path.decisions):
            return
        space = self._space
        self._cover_probes()
        turning_points = {name: self._sweep_axis(name) for name in space.axes}
        moving = [name for name, sizes in turning_points.items() if len(sizes) > 1]
        if len(space.axes) > 1:
            corners = itertools.product(*(turning_points[name] for name in moving))
            self._sweep(space.base | dict(zip(moving, c, strict=True)) for c in corners)
            self._sweep(space.combinations(list(space.axes)))
        for members in self._members.values():
            cheap = [s for s in members if self._prober.affords(s, Priority.LIKELY)]
            cheap.sort(key=self._prober.model.plan.elements)
            for index in (0, len(cheap) // 2) if cheap else ():
                self._prober.at(cheap[index])
        self._cover_probes()

    def fits(self, path: CodePath, sizes: Sizes) -> bool:
        """Return whether these sizes meet all that the path assumes about sizes."""
        return self._first_unmet(path, sizes) is None

    def _cover_probes(self) -> None:
        # Exporting a new path may add further probes, which this loop then reaches too.
        for probe in self._prober:
            self._cover(probe.sizes)

    def _sweep_axis(self, name: str) -> list[int]:
        """Return one size of the axis for each set of paths that its sizes lead to."""
        context.progress(f"Following the branches at every size of {name}")
        base = self._space.base
        nearest_first = sorted(self._space.along(name), key=lambda s: abs(s[name] - base[name]))
        seen = self._sweep(nearest_first)
        if len(seen) < len(self._space.range_of(name)):
            self.caveats.append(
                f"The branches on sizes were followed at {len(seen)} sizes of {name}, and beyond "
                "those only where a condition was expected to turn."
            )
        firsts = {paths: sizes[name] for sizes, paths in reversed(seen) if paths}
        return sorted(firsts.values())

    def _sweep(self, candidates: Iterable[Sizes]) -> list[tuple[Sizes, frozenset[Decisions]]]:
        """Return the sizes that the budget was enough for, each with the paths that it fits."""
        seen, spent = [], 0
        for sizes in candidates:
            if spent > EVALUATIONS_PER_SWEEP:
                break
            before, path_count = self._evaluator.evaluations, len(self._finder.paths)
            seen.append((sizes, self._cover(sizes)))
            is_new = len(self._finder.paths) > path_count
            spent += 0 if is_new else self._evaluator.evaluations - before
        return seen

    def _cover(self, sizes: Sizes) -> frozenset[Decisions]:
        """Return the paths that these sizes fit, after adding those that were missing."""
        tried = set[Decisions]()
        while True:
            ends = list(self._ends(self._finder.paths, sizes))
            known = {path.decisions for path in self._finder.paths}
            missing = [end for end in ends if end not in known and end not in tried]
            if not missing:
                break
            tried.add(missing[0])
            self._add_path(missing[0], sizes)
        for decisions in known.intersection(ends):
            self._members[decisions].append(sizes)
        return frozenset(known.intersection(ends))

    def _ends(self, paths: list[CodePath], sizes: Sizes) -> Iterator[Decisions]:
        """Yield where these sizes lead: to whole paths, or to the start of an unknown one."""
        while paths:
            path = paths[0]
            index = self._first_unmet(path, sizes)
            if index is None:
                yield path.decisions
            else:
                unmet = path.decisions[index]
                turn = (*path.decisions[:index], replace(unmet, outcome=not unmet.outcome))
                if not any(_starts_with(other, turn) for other in self._finder.paths):
                    yield turn
            # These sizes rule out each path that leaves this one at a size which they meet, or
            # that follows it past the size which they do not.
            paths = [other for other in paths[1:] if _is_still_possible(other, path, index)]

    def _first_unmet(self, path: CodePath, sizes: Sizes) -> int | None:
        """Return the position of the first decision that goes the other way at these sizes."""
        names = SteeredRun(self._finder.choices_for(path), path.decisions).names("conditions")
        on_sizes = [index for index, d in enumerate(path.decisions) if d.is_on_size]
        if not on_sizes:
            return None
        if path.decisions not in self._walkers:
            wanted = [names[index] for index in on_sizes]
            self._walkers[path.decisions] = Walker(self._graph_of(path), wanted, self._evaluator)
        tensors = self._walkers[path.decisions].at(self._space.shapes(sizes))
        for index in on_sizes:
            condition, decision = tensors[names[index]], path.decisions[index]
            if condition.value is None and sizes == path.sizes:
                line = decision.location.short
                self.caveats.append(f"The branch at {line} was followed only at the probes' sizes.")
            if condition.value is not None and bool(condition.value) != decision.outcome:
                return index
        return None

    def _add_path(self, start: Decisions, sizes: Sizes) -> None:
        self._tries[start] += 1
        if self._tries[start] > _MAX_TRIES_PER_PATH:
            return
        try:
            if self._prober.require(sizes):
                self._finder.add(sizes, self._prober.draw(sizes), forcing(start))
        except TooLarge:
            raise CannotBranch(
                f"one path starts at {format_sizes(sizes)}, too large to try"
            ) from None


def _starts_with(path: CodePath, start: Decisions) -> bool:
    return path.decisions[: len(start)] == start


def _is_still_possible(other: CodePath, path: CodePath, unmet: int | None) -> bool:
    pairs = enumerate(zip(path.decisions, other.decisions, strict=False))
    fork = next((index for index, (one, two) in pairs if one != two), len(path.decisions))
    if unmet is not None and fork >= unmet:
        return fork == unmet
    return fork < len(path.decisions) and not path.decisions[fork].is_on_size

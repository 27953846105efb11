"""Finds the sizes at which a graph rounds otherwise than the model, and repairs the graph.

Such sizes are scattered, often one in fifty, so no handful of probes would meet one. Instead the
graph is walked at every size of each axis and at many combinations (see `walker`). At each,

- its arithmetic on sizes is compared with the same arithmetic in float64, and
- each Resize is run alone and compared with torch.

The sizes at which either differs are only suspects. A few become probes, so that the model itself
has the last word on the repair.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport._support import context
from onnxport.errors import listing
from onnxport.graph import editing
from onnxport.graph.queries import nodes_in, opset_of
from onnxport.graph.rules import Rule, apply_rules, rewritten
from onnxport.size_analysis import arithmetic, resizes
from onnxport.size_analysis.resizes import AxisTrial, Resize
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import UNKNOWN, Evaluator, Tensors, Walker
from onnxport.spec import Sizes

EVALUATIONS_PER_SWEEP = 60_000
"""The most nodes that are computed for one axis, or for the combinations: about 15 seconds."""


@dataclass(frozen=True)
class Repair:
    """A graph to try, and what was done to it."""

    model: ir.Model
    descriptions: list[str] = field(default_factory=list)
    """Empty if the model is the one that was exported."""


@dataclass(frozen=True)
class Rounding:
    """What the search for sizes that round otherwise has found."""

    repairs: list[Repair]
    """The graphs to try, likeliest first."""
    suspects: list[list[Sizes]] = field(default_factory=list)
    """For each place in the graph that rounds otherwise, the sizes at which it does."""
    analysed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The sizes of each axis that were looked at."""
    caveats: list[str] = field(default_factory=list)
    unrepairable: list[Sizes] = field(default_factory=list)
    """The sizes at which even the repaired graph seems to differ from torch."""
    has_unknown_lengths: bool = False
    """Some Resize has lengths that depend on values, so only its repair is known to be right."""
    rounds_positions: bool = False
    """A whole tensor that follows from the sizes is rounded, as T5's distances are into buckets."""


def analyse_rounding(
    model: ir.Model, space: SizeSpace, python_floats: Collection[float]
) -> Rounding:
    """Find the sizes at which a graph rounds otherwise than torch, and repair copies of it.

    `python_floats` are the numbers that the model was seen to pass to torch.
    """
    roundings = arithmetic.roundings(model) if space.axes else []
    if not roundings and not any(map(resizes.may_round, nodes_in(model.graph))):
        return Rounding([Repair(model)])
    return _Search(model, space, roundings, python_floats).run()


class _Search:
    def __init__(
        self,
        model: ir.Model,
        space: SizeSpace,
        roundings: list[str],
        python_floats: Collection[float],
    ) -> None:
        self._model, self._space, self._evaluator = model, space, Evaluator(model)
        opset = opset_of(model)
        nodes = [node for node in model.graph if resizes.may_round(node)]
        nodes = nodes if opset >= resizes.OLDEST_OPSET else []
        wanted = [*roundings, *resizes.names_read(nodes)]
        tensors = Walker(model, wanted, self._evaluator).at(space.shapes(space.base))

        read = [Resize.read(n, tensors, python_floats) for n in nodes]
        known = [resize for resize in read if resize]
        self._resizes = {r.name: r for r in known if not r.is_always_exact}
        self._trials = {
            (name, axis): AxisTrial(resize, axis, opset)
            for name, resize in self._resizes.items()
            for axis in resize.axes
        }
        # Those inside a branch or a loop are not among the tensors.
        found = {name: tensors.get(name, UNKNOWN) for name in roundings}
        self._roundings = [name for name, tensor in found.items() if tensor.value is not None]
        resize_count = sum(map(resizes.may_round, nodes_in(model.graph)))
        self._unchecked = [
            *(["Resize"] if resize_count > len(known) else []),
            *(["arithmetic"] if any(tensor.shape is None for tensor in found.values()) else []),
        ]

        self._rounds_positions = any((tensor.count or 0) > 1 for tensor in found.values())
        self._in_float64 = arithmetic.float64_rule(model, tensors, python_floats)
        watched = {*self._roundings, *self._resizes}
        wide = _rewritten_keeping(model, self._in_float64, watched) if roundings else None
        if wide is None:
            self._roundings = []  # The graph would only be compared with itself.
        wanted = [*self._roundings, *resizes.names_read([r.node for r in self._resizes.values()])]
        self._as_exported = Walker(model, self._roundings, self._evaluator)
        self._as_python = Walker(wide or model, wanted, self._evaluator)
        self._wrong_arithmetic: list[Sizes] = []
        self._wrong_resizes: dict[str, list[Sizes]] = {}
        self._still_wrong: list[Sizes] = []
        """The sizes at which even the exact form of a Resize differs from torch."""

    def run(self) -> Rounding:
        space = self._space
        self._check(space.base)
        moving = [name for name in space.axes if self._depends_on(name)]
        analysed, is_complete = {}, True
        for name in moving:
            context.progress(f"Checking the rounding at every size of {name}")
            analysed[name] = [sizes[name] for sizes in self._sweep(space.along(name))]
            is_complete &= len(analysed[name]) == len(space.range_of(name))
            # float32 has too few digits for a long axis, whatever it gets right on a short one.
            far = space.far_along(name) if self._roundings and not self._wrong_arithmetic else ()
            self._wrong_arithmetic += itertools.islice(filter(self._is_rounded_otherwise, far), 8)
        if len(moving) > 1:
            self._sweep(space.combinations(moving))
        suspects = [self._wrong_arithmetic, *self._wrong_resizes.values()]
        caveats = [
            f"Some of the graph's {listing(self._unchecked)} was checked only at the probes' "
            "sizes, and may round otherwise at others."
        ]
        return Rounding(
            self._repairs(is_complete, has_combinations=len(moving) > 1),
            list(filter(None, suspects)),
            analysed,
            caveats if self._unchecked and space.axes else [],
            self._still_wrong,
            not all(self._wrong_resizes.values()),
            self._rounds_positions,
        )

    def _depends_on(self, axis: str) -> bool:
        def seen_at(sizes: Sizes) -> list[object]:
            tensors = self._as_python.at(self._space.shapes(sizes))
            lengths = [resize.lengths(tensors) for resize in self._resizes.values()]
            # A result may seem steady while the floats behind it move, as `h * (50 / h)` does.
            floats = [
                t for t in tensors.values() if t.value is not None and t.value.dtype.kind == "f"
            ]
            return [*lengths, *floats, *(tensors[name] for name in self._roundings)]

        at_base = seen_at(self._space.base)
        return any(seen_at(sizes) != at_base for sizes in self._space.spread_along(axis))

    def _sweep(self, candidates: Iterator[Sizes]) -> list[Sizes]:
        """Check the sizes in turn, and return those that the budget was enough for."""
        limit, done = self._evaluator.evaluations + EVALUATIONS_PER_SWEEP, []
        for sizes in candidates:
            if self._evaluator.evaluations > limit:
                break
            self._check(sizes)
            done.append(sizes)
        return done

    def _is_rounded_otherwise(self, sizes: Sizes, python: Tensors | None = None) -> bool:
        shapes = self._space.shapes(sizes)
        exported, python = self._as_exported.at(shapes), python or self._as_python.at(shapes)
        return any(_differ(exported, python, name) for name in self._roundings)

    def _check(self, sizes: Sizes) -> None:
        python = self._as_python.at(self._space.shapes(sizes))
        if self._is_rounded_otherwise(sizes, python):
            self._wrong_arithmetic.append(sizes)
        for name, resize in self._resizes.items():
            if any(python[source].failure for source in resize.inputs if source):
                continue
            if (lengths := resize.lengths(python)) is None:
                # It is not known to be right, and its exact form does no harm.
                self._wrong_resizes.setdefault(name, [])
            for axis, before, after in lengths or ():
                trial = self._trials[name, axis]
                if not trial.agrees(before, after, exact=False):
                    self._wrong_resizes.setdefault(name, []).append(sizes)
                if name in self._wrong_resizes and not trial.agrees(before, after, exact=True):
                    self._still_wrong.append(sizes)

    def _repairs(self, is_complete: bool, has_combinations: bool) -> list[Repair]:
        """Return the graphs to try, likeliest first."""
        # Where the range was too large to go through, nothing is known to be right as it is.
        exact = [
            r for r in self._resizes.values() if r.name in self._wrong_resizes or not is_complete
        ]
        choices = [[resizes.exact_resize_rule(exact)]]
        # Arithmetic may mix the axes, and only a sample of their combinations was looked at.
        if self._wrong_arithmetic or (self._roundings and (has_combinations or not is_complete)):
            # The model may itself compute in float32, with tensors. Then the probes refuse this.
            choices.insert(0, [*choices[0], self._in_float64])
        results = (rewritten(self._model, rules) for rules in choices)
        return [Repair(model, [rule.description for rule in done]) for model, done in results]


def _rewritten_keeping(model: ir.Model, rule: Rule, names: Collection[str]) -> ir.Model | None:
    """Apply a rule to a copy in which the named tensors stay, even if nothing reads them then.

    Return None if the rule changes nothing.
    """
    copy = editing.copy(model)
    copy.graph.outputs.extend(v for node in copy.graph for v in node.outputs if v.name in names)
    return copy if apply_rules(copy, [rule]) else None


def _differ(exported: Tensors, python: Tensors, name: str) -> bool:
    one, other = exported[name].value, python[name].value
    if one is other or one is None or other is None:
        return False
    return not np.array_equal(one, other, equal_nan=True)

"""Checks the side of a threshold that the example does not reach, by moving the threshold.

No input may bring an inner tensor past `sizes > 4.135`. So in both the model and the file that
constant is replaced by one in the middle of the example's values, and the two are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport._support import context
from onnxport.building.model.program import Program
from onnxport.errors import VerificationError
from onnxport.exporting.rewrites.calls import COMPARISONS, Intercepting, call_name
from onnxport.graph import editing
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import constant, nodes_in
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.recording import Threshold
from onnxport.probing.prober import Prober
from onnxport.result import ProbeKind
from onnxport.spec import Feed
from onnxport.verifying.check import FileCheck

_MARGIN = 1e-2
_MOST_TURNS = 2**10
"""A loop may never end once its threshold has moved."""
_ORDERINGS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def require_right_past_thresholds(
    check: FileCheck, file: ModelFile, analysis: Assumptions, example: Feed
) -> None:
    thresholds, program = analysis.recording.thresholds, check.prober.model.program
    choices = [{n: found.middle for n, found in thresholds.items() if found.middle is not None}]
    if analysis.lifts:
        # A branch asks for one value, or for any or all. Just beside the ends, a slight fault in
        # what is compared sends the file down the other side.
        ends = {limit: found.ends for limit, found in thresholds.items() if found.ends}
        for end, way in itertools.product((0, 1), (-_MARGIN, _MARGIN)):
            choices.append({n: own[end] + way * max(map(abs, own)) for n, own in ends.items()})
        program = analysis.lifts.applied_to(program, most_turns=_MOST_TURNS)
    for number, moves in enumerate(choices):
        if moves and moves not in choices[:number]:
            _require_right_with(moves, thresholds, program, check, file, example)


def _require_right_with(
    moves: Mapping[float, float],
    thresholds: Mapping[float, Threshold],
    program: Program,
    check: FileCheck,
    file: ModelFile,
    example: Feed,
) -> None:
    graph, moved = editing.load(file.graph_path), dict[float, float]()
    for limit, places in [(limit, _places_of(limit, graph)) for limit in moves]:
        # More nodes than calls would be the exporter's own, which the model cannot move.
        if not 0 < len(places) <= thresholds[limit].calls:
            context.caveat(
                f"No probe was seen to cross the threshold at {thresholds[limit].location.short}, "
                "and it cannot be moved in the file."
            )
            continue
        moved[limit] = moves[limit]
        for node, index, dtype in places:
            _put_constant(node, index, np.array(moves[limit], dtype))
    model = check.prober.model
    program = program.inside(partial(Intercepting, partial(_with_moved, moved)))
    prober = Prober(replace(model, program=program), check.prober.store)
    if not (moved and prober.add(ProbeKind.SPECIAL, "moved thresholds", model.sizes, example)):
        return
    target = file.graph_path.with_stem("moved")
    packed = ModelFile.pack(editing.save(graph, target), target)
    forced = FileCheck(
        packed.path, packed.graph(), check.runtime, prober, check.comparison, check.input_order
    )
    if not forced.passes(prober.first):
        lines = dict.fromkeys(str(thresholds[limit].location) for limit in moved)
        problem = forced.verdicts[prober.first].problem
        raise VerificationError(
            "\n".join([f"Past a threshold, the file is wrong: {problem}.", *lines])
        )


def _places_of(limit: float, graph: ir.Model) -> list[tuple[ir.Node, int, Any]]:
    """Return each input of a comparison that is this constant, with its dtype."""
    places = []
    for node in nodes_in(graph.graph):
        for index, value in enumerate(node.inputs if node.op_type in _ORDERINGS else ()):
            number = constant(value)
            if number is not None and number.size == 1 and number.dtype.kind == "f":
                places += (
                    [(node, index, number.dtype)] if number == number.dtype.type(limit) else []
                )
    return places


def _put_constant(node: ir.Node, index: int, number: Any) -> None:
    maker = ir.node("Constant", [], {"value": ir.Tensor(number)})
    maker.outputs[0].name = f"{node.outputs[0].name}/moved"
    node.prepend(maker)
    node.replace_input_with(index, maker.outputs[0])


def _with_moved(moved: Mapping[float, float], func: Any, args: Any, kwargs: Any) -> Any:
    name = call_name(func)
    is_ordering = name in COMPARISONS and name.strip("_") not in ("eq", "ne") and len(args) == 2
    if (
        is_ordering
        and type(args[1]) in (int, float)
        and args[1] in moved
        and args[0].is_floating_point()
    ):
        return func(args[0], moved[args[1]])
    return func(*args, **kwargs)

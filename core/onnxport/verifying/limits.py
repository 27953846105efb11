"""Makes a file fail outside an axis's range, where it is known to give wrong answers there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxport.building.inputs.plan import Plan
from onnxport.building.inputs.syntax import format_dynamic
from onnxport.comparing.compare import Comparison
from onnxport.errors import VerificationError
from onnxport.graph.builder import Builder, Expr
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import Facts
from onnxport.graph.rules import Rule
from onnxport.probing.prober import OutsideTurn, Prober
from onnxport.runtimes.protocol import Runtime
from onnxport.spec import Axis
from onnxport.verifying.check import FileCheck


def axes_wrong_outside(
    file: ModelFile, prober: Prober, comparison: Comparison, runtime: Runtime
) -> list[str]:
    """Return the axes past whose range the model acts otherwise, and the file does not."""
    # What the model rejects out there says nothing about the range, so another prober notes it.
    others = Prober(prober.model, prober.store)
    order = range(len(prober.first.feed))
    check = FileCheck(file.path, file.graph(), runtime, others, comparison, order)

    def is_wrong(turn: OutsideTurn) -> bool:
        if not turn.can_be_run:
            return True
        size, is_above = turn.sizes[turn.axis], turn.sizes[turn.axis] > prober.base[turn.axis]
        # Just past a turn, a last piece may be too short for the model, or to be missed.
        further = [turn.sizes | {turn.axis: 2 * (size - 1)}] if is_above else []
        probes = filter(None, map(others.at, [turn.sizes, *further]))
        return not all(map(check.seems_right, probes))

    wrong: list[str] = []
    # A file that does not load is refused by the check that follows.
    with suppress(VerificationError), check.loaded():
        for turn in prober.outside:
            wrong += [turn.axis] if turn.axis not in wrong and is_wrong(turn) else []
    return wrong


def limit_rule(axis: Axis, plan: Plan) -> Rule:
    """Return the rule that fails a size outside the axis's range, in a node that says so."""
    shapes = zip(plan.names, plan.declared_shapes(), strict=True)
    name, position = next((n, s.index(axis.name)) for n, s in shapes if axis.name in s)

    def rewrite(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
        graph = facts.model.graph
        given = next((value for value in graph.inputs if value.name == name), None)
        if given is None or not (uses := list(given.uses())):
            return False
        builder = Builder(facts, graph[0], f"limit of {axis.name}")
        checked = _checked(builder.read(given), position, axis)
        graph.insert_before(graph[0], builder.nodes)
        for node, index in uses:
            node.replace_input_with(index, checked.value)
        return True

    return Rule(f"made the file fail outside {format_dynamic(axis)}", None, rewrite)


def _checked(values: Expr, position: int, axis: Axis) -> Expr:
    """Pass the values on by way of a Reshape, whose shape cannot be made for a wrong size."""
    builder, shape = values.builder, values.shape()
    size = shape.op("Gather", builder.constant([position]))
    faults = [size < axis.min] if axis.min > 1 else []
    faults += [size > axis.max] if axis.max is not None else []
    faults += [size - size / axis.multiple * axis.multiple > 0] if axis.multiple > 1 else []
    count = builder.constant([1])
    for fault in faults:
        count = count + fault.to(np.int64)
    zero = builder.constant([0]).op("Reshape", count)
    # A runtime's error has the name of the node that failed.
    builder.nodes[-1].name = f"onnxport: this file is right only for {format_dynamic(axis)}"
    return values.op("Reshape", shape + zero)

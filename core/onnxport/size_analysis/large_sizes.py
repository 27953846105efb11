"""Checks a graph's shapes at the ends of its ranges that are too costly to run."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from onnxport.building.inputs.syntax import format_sizes
from onnxport.errors import VerificationError
from onnxport.probing.range_ends import ShapeProbe
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import Evaluator, Walker


def check_shapes(
    model: onnx.ModelProto, space: SizeSpace, example: ShapeProbe, ends: Sequence[ShapeProbe]
) -> list[ShapeProbe]:
    """The ends at which every output's shape could be confirmed. Raises if one is wrong.

    The walk is trusted only if it gives the right shapes for the `example`, which did run.
    """
    if not ends:
        return []
    names = [value.name for value in model.graph.output]
    walker = Walker(model, names, Evaluator(model))

    def problem_at(probe: ShapeProbe) -> str | None:
        """Empty if there is none, and None if that cannot be told."""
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

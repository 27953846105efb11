"""Chooses what takes the place of float64 in a file, for a target that does not have that type.

Probes would miss a size or a branch that float32 decides otherwise at scattered values. So sizes
become float32 only where a sweep shows no difference, and are otherwise computed exactly with
integers, as is all else that is rounded or steers a branch. The rest becomes float32 if the float64
was not the model's own. It was then a margin of onnxport's, and verifying the file again shows
whether it was needed.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import TensorProto, helper

from onnxport._torch.dispatch import OperatorMode, tensors_in
from onnxport.building.prepared import PreparedModel
from onnxport.graph.portable.float64 import Region, float64_regions, retyping_rule
from onnxport.graph.queries import Facts, constant, from_input_values, input_of, name_of
from onnxport.graph.rules import rewritten
from onnxport.probing.reruns import run_in
from onnxport.runtimes.protocol import CannotLoad, Runtime, active
from onnxport.size_analysis.rounding import EVALUATIONS_PER_SWEEP
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import UNKNOWN, Evaluator, Walker
from onnxport.spec import Feed

_OLDEST_OPSET_FOR_INTEGERS = 11
_WHOLE = (ir.DataType.INT32, ir.DataType.INT64)
_SAMPLED = (
    "Some sizes are computed in float32, which was compared with Python's float64 only at a sample "
    "of sizes."
)
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    description: str
    caveat: str = ""


def lacks_float64(target: Runtime, folder: Path) -> bool:
    """Try whether the target loads a cast to float64."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xy")
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
        helper.make_node("Mul", ["wide", "wide"], ["square"]),
        helper.make_node("Cast", ["square"], ["y"], to=TensorProto.FLOAT),
    ]
    graph, opset = helper.make_graph(nodes, "float64", [x], [y]), helper.make_opsetid("", 11)
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[opset]), folder / "float64.onnx")
    try:
        with active(target, folder / "float64.onnx"):
            return False
    except CannotLoad:
        return True


def replace_float64(
    model: ir.Model, space: SizeSpace, source: PreparedModel, example: Feed
) -> Rewritten | None:
    """Replace all float64 in a copy of a graph. Return None if it has none, or some has to stay."""
    facts, of_values = Facts(model), from_input_values(model.graph)
    edges = {*model.graph.inputs, *model.graph.outputs}
    regions = float64_regions(facts)
    if not regions or any(r.tensors & edges or not _fits_float32(r) for r in regions):
        return None
    of_sizes = [region for region in regions if region.tensors.isdisjoint(of_values)]
    narrow, exact, caveat = list[Region](), list[Region](), ""
    has_own_float64 = len(of_sizes) < len(regions) and _computes_in_float64(source, example)
    for region in regions:
        can_be_exact = region.has_integer_form and facts.opset >= _OLDEST_OPSET_FOR_INTEGERS
        if region in of_sizes:
            agrees, is_complete = _sweep(model, region, space)
            if can_be_exact and not (agrees and is_complete):
                exact.append(region)
            elif agrees:
                narrow.append(region)
                caveat = caveat if is_complete else _SAMPLED
        elif _needs_every_bit(region, facts, of_values):
            exact += [region] if can_be_exact else []
        elif not has_own_float64:
            narrow.append(region)
    if len(narrow) + len(exact) < len(regions):
        return None
    rule = retyping_rule(narrow, exact, finite=of_sizes)
    return Rewritten(rewritten(model, [rule])[0], rule.description, caveat)


def _fits_float32(region: Region) -> bool:
    """Tell whether each float64 constant lies within the range of float32."""
    for stored in map(constant, region.inputs):
        if stored is not None and stored.dtype == np.float64:
            magnitudes = np.abs(stored[np.isfinite(stored) & (stored != 0)])
            if ((magnitudes < _FLOAT32.tiny) | (magnitudes > _FLOAT32.max)).any():
                return False
    return True


def _needs_every_bit(region: Region, facts: Facts, of_values: set[ir.Value]) -> bool:
    """Tell whether it casts integers, which may be large, rounds to them, or steers an If."""
    for node in region.nodes:
        source, result = input_of(node, 0), node.outputs[0]
        if node.op_type in ("Cast", "CastLike"):
            reads_whole = source in of_values and facts.dtype(source) in _WHOLE
            if reads_whole or facts.dtype(result) in _WHOLE:
                return True
        elif facts.dtype(result) == ir.DataType.BOOL and facts.shape(result) in ([], [1]):
            return True
    return False


def _sweep(model: ir.Model, region: Region, space: SizeSpace) -> tuple[bool, bool]:
    """Return whether float32 gave the same at all sizes tried, and whether those were all sizes."""
    evaluator = Evaluator(model)
    outputs, tensors = set(map(name_of, region.outputs)), set(map(name_of, region.tensors))
    wide = Walker(model, outputs, evaluator)
    narrow = Walker(rewritten(model, [retyping_rule([region])])[0], outputs, evaluator)
    at_base, moving, is_complete = wide.at(space.shapes(space.base)), [], True
    sweeps = {name: list(space.along(name)) for name in space.axes}
    for axis, sweep in (*sweeps.items(), ("", [space.base, *space.combinations(list(sweeps))])):
        limit, moves, count = evaluator.evaluations + EVALUATIONS_PER_SWEEP, False, 0
        for sizes in sweep:
            if evaluator.evaluations > limit:
                break
            one, other = wide.at(space.shapes(sizes)), narrow.at(space.shapes(sizes))
            # The evaluator gives equal tensors as one object.
            if any(one.get(n, UNKNOWN).value is None or one[n] is not other[n] for n in outputs):
                return False, False
            moves |= any(one.get(name) is not at_base.get(name) for name in tensors)
            count += 1
        if axis and moves:
            moving.append(axis)
            is_complete &= count == len(space.range_of(axis))
    return True, is_complete and len(moving) < 2


class _Float64Watch(OperatorMode):
    has_seen = False

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        wide = (torch.float64, torch.complex128)
        self.has_seen |= any(tensor.dtype in wide for tensor in tensors_in(result))
        return result


def _computes_in_float64(model: PreparedModel, example: Feed) -> bool:
    watch = _Float64Watch()
    run_in(watch, model, example)
    return watch.has_seen

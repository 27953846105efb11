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
import torch
from onnx import TensorProto, helper

from onnxport._torch.dispatch import OperatorMode, tensors_in
from onnxport.graph import store
from onnxport.graph.dataflow import inputs_read
from onnxport.graph.facts import GraphFacts
from onnxport.graph.portable.float64 import Region, float64_regions, retyped
from onnxport.probing.baseline import Baseline
from onnxport.probing.reruns import run_in
from onnxport.runtimes.protocol import CannotLoad, Runtime, active
from onnxport.size_analysis.rounding import EVALUATIONS_PER_SWEEP
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.stage import SizeAnalysis
from onnxport.size_analysis.walker import UNKNOWN, Evaluator, Walker

_OLDEST_OPSET_FOR_INTEGERS = 11
_WHOLE = (TensorProto.INT32, TensorProto.INT64)
_SAMPLED = (
    "Some sizes are computed in float32, which was compared with Python's float64 only at a sample "
    "of sizes."
)
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Rewritten:
    model: onnx.ModelProto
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


def without_float64(model: onnx.ModelProto, folder: Path, sizes: SizeAnalysis) -> Rewritten | None:
    """Replace all float64 in a graph. Return None if it has none, or some of it has to stay."""
    facts, of_values = GraphFacts(model, folder), _from_values(model)
    edges = {value.name for value in (*model.graph.input, *model.graph.output)}
    regions = float64_regions(model, facts)
    if not regions or any(r.tensors & edges or not _fits_float32(r, facts) for r in regions):
        return None
    of_sizes = [region for region in regions if region.tensors.isdisjoint(of_values)]
    narrow, exact, caveat = list[Region](), list[Region](), ""
    has_own_float64 = len(of_sizes) < len(regions) and _computes_in_float64(sizes.baseline)
    for region in regions:
        can_be_exact = region.has_integer_form and facts.opset >= _OLDEST_OPSET_FOR_INTEGERS
        if region in of_sizes:
            agrees, is_complete = _sweep(model, facts, region, sizes.space)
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
    kinds = [kind for kind, chosen in (("float32", narrow), ("integers", exact)) if chosen]
    description = f"replaced float64 by {' and '.join(kinds)}"
    return Rewritten(retyped(model, facts, narrow, exact, finite=of_sizes), description, caveat)


def _fits_float32(region: Region, facts: GraphFacts) -> bool:
    """Whether each float64 constant lies within the range of float32."""
    for stored in map(facts.constant, region.inputs):
        if stored is not None and stored.dtype == np.float64:
            magnitudes = np.abs(stored[np.isfinite(stored) & (stored != 0)])
            if ((magnitudes < _FLOAT32.tiny) | (magnitudes > _FLOAT32.max)).any():
                return False
    return True


def _from_values(model: onnx.ModelProto) -> set[str]:
    """Find the tensors that may depend on the values of an input, and not only on its shape."""
    found = {value.name for graph in store.graphs(model.graph) for value in graph.input}
    for node in store.nodes(model):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(inputs_read(node)):
            found.update(node.output)
    return found


def _needs_every_bit(region: Region, facts: GraphFacts, of_values: set[str]) -> bool:
    """Whether it casts integer values, which may be large, rounds to integers, or decides an If."""
    for node in region.nodes:
        source, result = node.input[0], node.output[0]
        if node.op_type in ("Cast", "CastLike"):
            reads_whole = source in of_values and facts.element_type(source) in _WHOLE
            if reads_whole or facts.element_type(result) in _WHOLE:
                return True
        elif facts.element_type(result) == TensorProto.BOOL and facts.shape(result) in ([], [1]):
            return True
    return False


def _sweep(
    model: onnx.ModelProto, facts: GraphFacts, region: Region, space: SizeSpace
) -> tuple[bool, bool]:
    """Return whether float32 gave the same at all sizes tried, and whether those were all sizes."""
    evaluator, outputs = Evaluator(model), region.outputs
    wide = Walker(model, outputs, evaluator)
    narrow = Walker(retyped(model, facts, [region]), outputs, evaluator)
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
            moves |= any(one.get(name) is not at_base.get(name) for name in region.tensors)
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


def _computes_in_float64(baseline: Baseline) -> bool:
    watch = _Float64Watch()
    run_in(watch, baseline.probes.model, baseline.example)
    return watch.has_seen

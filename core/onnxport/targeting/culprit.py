"""Finds the node that a target lacks or computes otherwise.

The graph is cut after some node, and the tensors that cross the cut become its outputs. Halving the
range of cuts finds the first at which the target fails, or disagrees with ONNX Runtime. Exposing
every tensor in one run would be quicker, but it stops a runtime from fusing nodes, and so hides the
faults of its fused kernels.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from onnxport._support import context
from onnxport._support.dtypes import is_float
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import interface, store
from onnxport.graph.dataflow import ancestors, inputs_read, with_only_outputs
from onnxport.graph.facts import GraphFacts
from onnxport.graph.model_file import ModelFile
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.spec import Array
from onnxport.targeting.check import Finding
from onnxport.verifying.check import FileCheck

_PLAIN_DIFFERENCE = 1e-3
"""A difference of this share of a tensor's largest value is no rounding."""
_ROUNDING = 1e-5
"""One of this share may be, so a smaller fault is blamed on no node."""


def find_culprit(finding: Finding, check: FileCheck, graph_path: Path) -> onnx.NodeProto | None:
    """`graph_path` is the checked file with external data, in a folder that may be written to."""
    if finding.is_loaded and finding.probe is None:
        return None
    context.progress(f"Looking for the operator at which {finding.target.description} goes wrong")
    model = store.load(graph_path, weights=False)
    feed = None
    if finding.probe:
        names = [info.name for info in interface.inputs_of(model)]
        feed = dict(zip(names, check.inputs_for(finding.probe), strict=True))
    limit = min(max((finding.error or 1) / 10, _ROUNDING), _PLAIN_DIFFERENCE)
    cuts = _Cuts(model, GraphFacts(model), graph_path, finding.target, check.runtime, feed, limit)
    # A tensor that no input leads to may not be allowed as an output, so no cut ends at one.
    ends = [
        n for n, node in enumerate(model.graph.node) if any(map(cuts.facts.varies, node.output))
    ]
    first = bisect.bisect_left(ends, True, key=cuts.is_wrong_after)
    if first == len(ends):
        return None
    culprit = model.graph.node[ends[first]]
    # The cut also brought in the nodes that compute this one's constants, as by splitting a weight.
    constants = [name for name in culprit.input if not cuts.facts.varies(name)]
    earlier = (n for n in ancestors(model.graph, constants) if n.op_type != "Constant")
    return next((node for node in earlier if cuts.is_wrong_at(node.output)), culprit)


@dataclass(frozen=True)
class _Cuts:
    model: onnx.ModelProto
    facts: GraphFacts
    graph_path: Path
    target: Runtime
    reference: Runtime
    feed: Mapping[str, Array] | None
    """None if the question is only whether the target loads the graph."""
    limit: float

    def is_wrong_after(self, position: int) -> bool:
        graph = self.model.graph
        wanted = {name for node in graph.node[position + 1 :] for name in inputs_read(node)}
        wanted |= {value.name for value in graph.output}
        made = [name for node in graph.node[: position + 1] for name in node.output]
        return self.is_wrong_at([n for n in made if n in wanted and self.facts.varies(n)])

    def is_wrong_at(self, names: Sequence[str]) -> bool:
        # A sequence has no element type here. Its nodes come in with the first that reads it.
        if not (tensors := list(filter(self.facts.element_type, names))):
            return False
        part = self._computing(tensors)
        path = self.graph_path.with_stem("cut")
        file = ModelFile.pack(store.save(part, path), path).path
        inputs = [self.feed[value.name] for value in part.graph.input] if self.feed else None
        try:
            expected = _run(self.reference, file, inputs)
        except (CannotLoad, InferenceFailed):
            return False
        try:
            actual = _run(self.target, file, inputs)
        except (CannotLoad, InferenceFailed):
            return True
        return any(map(self._differs, expected, actual))

    def _computing(self, crossing: Sequence[str]) -> onnx.ModelProto:
        facts = self.facts
        part = onnx.ModelProto()
        part.CopyFrom(self.model)
        del part.graph.output[:]
        for name in crossing:
            shape = None if (rank := facts.rank(name)) is None else [None] * rank
            part.graph.output.append(
                helper.make_tensor_value_info(name, facts.element_type(name), shape)
            )
        part = with_only_outputs(part, crossing)
        read = {name for node in part.graph.node for name in inputs_read(node)}
        used = [value for value in part.graph.input if value.name in read]
        used = [value for value in used if not facts.is_stored(value.name)]
        del part.graph.input[:]
        part.graph.input.extend(used)
        part.functions.extend(self.model.functions)
        return part

    def _differs(self, expected: Array, actual: Array) -> bool:
        if expected.size != actual.size:
            return True
        actual = actual.reshape(expected.shape)
        if not is_float(expected.dtype):
            return not np.array_equal(expected, actual)
        return bool(
            np.max(distance(expected, actual), initial=0) > self.limit * magnitude(expected)
        )


def _run(runtime: Runtime, file: Path, inputs: Sequence[Array] | None) -> list[Array]:
    with active(runtime, file):
        return [] if inputs is None else runtime.infer(inputs)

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
import onnx_ir as ir
from onnx import helper

from onnxport._support import context
from onnxport._support.arrays import is_float
from onnxport.comparing.scale import distance, magnitude
from onnxport.graph import editing, store
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import Facts, ancestors, inputs_of, name_of, values_read
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.spec import Array
from onnxport.targeting.check import Finding
from onnxport.verifying.check import FileCheck

_PLAIN_DIFFERENCE = 1e-3
"""A difference of this share of a tensor's largest value is no rounding."""
_ROUNDING = 1e-5
"""One of this share may be, so a smaller fault is blamed on no node."""


def find_culprit(finding: Finding, check: FileCheck, graph_path: Path) -> onnx.NodeProto | None:
    """Return the first node at which a target goes wrong, or None if no node is to blame.

    `graph_path` is the checked file with external data, in a folder that may be written to.
    """
    if finding.is_loaded and finding.probe is None:
        return None
    context.progress(f"Looking for the operator at which {finding.target.description} goes wrong")
    facts = Facts(editing.load(graph_path))
    graph, feed = facts.model.graph, None
    if finding.probe:
        names = [name_of(value) for value in graph.inputs if not value.is_initializer()]
        feed = dict(zip(names, check.inputs_for(finding.probe), strict=True))
    limit = min(max((finding.error or 1) / 10, _ROUNDING), _PLAIN_DIFFERENCE)
    cuts = _Cuts(facts, graph_path, finding.target, check.runtime, feed, limit)
    # A tensor that no input leads to may not be allowed as an output, so no cut ends at one.
    ends = [n for n, node in enumerate(graph) if any(map(facts.varies, node.outputs))]
    first = bisect.bisect_left(ends, True, key=cuts.is_wrong_after)
    if first == len(ends):
        return None
    last = graph[ends[first]]
    # The cut also brought in the nodes that compute this one's constants, as by splitting a weight.
    constants = [value for value in inputs_of(last) if not facts.varies(value)]
    earlier = (node for node in ancestors(graph, constants) if node.op_type != "Constant")
    culprit = next((node for node in earlier if cuts.is_wrong_at(node.outputs)), last)
    return ir.serde.serialize_node(culprit)


@dataclass(frozen=True)
class _Cuts:
    facts: Facts
    graph_path: Path
    target: Runtime
    reference: Runtime
    feed: Mapping[str, Array] | None
    """None if the question is only whether the target loads the graph."""
    limit: float

    def is_wrong_after(self, position: int) -> bool:
        graph = self.facts.model.graph
        nodes = list(graph)
        wanted = {value for node in nodes[position + 1 :] for value in values_read(node)}
        wanted.update(graph.outputs)
        made = [value for node in nodes[: position + 1] for value in node.outputs]
        return self.is_wrong_at([v for v in made if v in wanted and self.facts.varies(v)])

    def is_wrong_at(self, values: Sequence[ir.Value]) -> bool:
        # A sequence has no element type here. Its nodes come in with the first that reads it.
        if not (tensors := list(filter(self.facts.dtype, values))):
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

    def _computing(self, crossing: Sequence[ir.Value]) -> onnx.ModelProto:
        """Return a model that computes these tensors, and has only the inputs that they need."""
        model, outputs = self.facts.model, []
        for value in crossing:
            shape = None if (rank := self.facts.rank(value)) is None else [None] * rank
            element = int(self.facts.dtype(value) or 0)
            outputs.append(helper.make_tensor_value_info(name_of(value), element, shape))
        nodes = ancestors(model.graph, crossing)
        read = {value for node in nodes for value in values_read(node)}
        used = [v for v in model.graph.inputs if v in read and not v.is_initializer()]
        inputs = list(map(ir.serde.serialize_value, used))
        return editing.part_as_proto(model, nodes, inputs, outputs)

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

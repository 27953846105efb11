"""Changes a joined graph so that it takes one path on any input, for that path to be checked."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper

from onnxport.graph import store
from onnxport.graph.joining.expressions import Branch


def force(model: onnx.ModelProto, outcomes: Mapping[Branch, bool]) -> None:
    """Make the If nodes of these branches go the given way, whatever their conditions say."""
    by_name = {branch.name: outcome for branch, outcome in outcomes.items()}
    for node in store.nodes(model):
        outcome = by_name.get(node.name.partition("/")[0])
        if node.op_type == "If" and outcome is not None:
            node.input[0] = f"{node.name}/forced"
            constant = helper.make_tensor(node.input[0], onnx.TensorProto.BOOL, [], [outcome])
            model.graph.initializer.append(constant)


def select_nothing(model: onnx.ModelProto) -> None:
    """Give each NonZero a mask that is all false."""
    for graph in list(store.graphs(model.graph)):
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "NonZero":
                mask, cleared = f"{node.output[0]}/mask", f"{node.output[0]}/cleared"
                cast = helper.make_node("Cast", node.input, [mask], to=onnx.TensorProto.BOOL)
                node.input[0] = cleared
                graph.node.insert(index, helper.make_node("Xor", [mask, mask], [cleared]))
                graph.node.insert(index, cast)

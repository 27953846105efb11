"""Writes expressions as an ONNX graph with If nodes, and forces those for a check of one path."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_

import onnx
from onnx import helper

from onnxport.graph import store
from onnxport.graph.joining.expressions import Branch, Operation, Value, renamed, upstream

_MAX_SETTING_LENGTH = 16

_Names = dict[Value, str]
"""What each value is called that has been computed in a graph, or in one around it."""


def as_model(template: onnx.ModelProto, outputs: Mapping[str, Value]) -> onnx.ModelProto:
    """Write a model with the inputs and opsets of `template`. The outputs have no shapes yet."""
    graph = _Writer(template.graph.input, outputs).graph()
    return helper.make_model(
        graph,
        ir_version=template.ir_version,
        opset_imports=template.opset_import,
        producer_name=template.producer_name,
        producer_version=template.producer_version,
    )


def _is_setting(operation: Operation) -> bool:
    """Tell whether an operation is a constant as small as a shape or a list of axes."""
    form = operation.form
    return isinstance(form, onnx.TensorProto) and math.prod(form.dims) <= _MAX_SETTING_LENGTH


class _Writer:
    def __init__(self, inputs: Iterable[onnx.ValueInfoProto], outputs: Mapping[str, Value]) -> None:
        self._inputs, self._outputs = list(inputs), outputs
        self._taken = {*outputs, *(value.name for value in self._inputs)}
        self._repeats = Counter[str]()
        self._operations = upstream(outputs.values())
        self._certain: dict[Operation, int] = {}
        """For each operation, a bit for each one that it needs whichever way its choices go."""
        for operation in self._operations:
            needs = [self._certain[value.operation] for value in operation.inputs]
            if isinstance(operation.form, Branch):
                condition, if_true, if_false = needs
                needs = [condition, if_true & if_false]
            self._certain[operation] = reduce(or_, needs, 1 << operation.number)

    def graph(self) -> onnx.GraphProto:
        names: _Names = {}
        constants = []
        for operation in self._operations:
            if isinstance(operation.form, onnx.ValueInfoProto):
                names[Value(operation)] = operation.form.name
            elif isinstance(operation.form, onnx.TensorProto) and not _is_setting(operation):
                constants.append(self._initializer(operation, names))
        graph = self._graph("main_graph", self._outputs, names)
        graph.input.extend(self._inputs)
        graph.initializer.extend(constants)
        return graph

    def _graph(self, title: str, outputs: Mapping[str, Value], outer: _Names) -> onnx.GraphProto:
        names, nodes, constants = dict(outer), [], []
        for step in self._steps(list(outputs.values()), names):
            form = step[0].form
            if isinstance(form, onnx.TensorProto):
                constants.append(self._initializer(step[0], names))
                continue
            if isinstance(form, onnx.NodeProto):
                node = renamed(form, [names[value] for value in step[0].inputs], self._new_name)
                names |= {Value(step[0], index): name for index, name in enumerate(node.output)}
            else:
                node = self._if(step, names)
                names |= dict(zip(map(Value, step), node.output, strict=True))
            nodes.append(node)
        nodes += [
            helper.make_node("Identity", [names[value]], [name], self._new_name("Identity"))
            for name, value in outputs.items()
        ]
        declared = [
            helper.make_tensor_value_info(name, value.element_type, None)
            for name, value in outputs.items()
        ]
        return helper.make_graph(nodes, title, [], declared, constants)

    def _initializer(self, constant: Operation, names: _Names) -> onnx.TensorProto:
        tensor = onnx.TensorProto()
        assert isinstance(constant.form, onnx.TensorProto)
        tensor.CopyFrom(constant.form)
        tensor.name = names[Value(constant)] = self._new_name(tensor.name or "constant")
        return tensor

    def _steps(self, wanted: Sequence[Value], known: _Names) -> list[list[Operation]]:
        """List what the values need for certain. Each step is a node, or the choices of one If.

        Choices share an If where they can, since their sides often share their work. They can if
        the same number of choices comes before each, because then none depends on another.
        """
        certain = reduce(or_, (self._certain[value.operation] for value in wanted))
        depths: dict[Operation, int] = {}
        steps: dict[tuple[int, bool, object], list[Operation]] = defaultdict(list)
        for operation in upstream(wanted, known.__contains__):
            is_choice = isinstance(operation.form, Branch)
            before = (depths.get(value.operation, 0) for value in operation.inputs)
            depth = depths[operation] = max(before, default=0) + is_choice
            if certain >> operation.number & 1:
                group = (operation.form, operation.inputs[0]) if is_choice else operation
                steps[depth, not is_choice, group].append(operation)
        return [steps[key] for key in sorted(steps, key=lambda key: key[:2])]

    def _if(self, choices: Sequence[Operation], names: _Names) -> onnx.NodeProto:
        branch = choices[0].form
        assert isinstance(branch, Branch)
        name = self._new_name(f"{branch.name}/If")
        bodies = {}
        # Shape inference does not read the constants of an outer graph, so a body gets its own.
        outer = {value: text for value, text in names.items() if not _is_setting(value.operation)}
        for side, title in ((1, "then_branch"), (2, "else_branch")):
            outputs = {self._new_name(f"{name}/{title}"): c.inputs[side] for c in choices}
            bodies[title] = self._graph(f"{name}/{title}", outputs, outer)
        results = [self._new_name(f"{name}_output") for _ in choices]
        condition = names[choices[0].inputs[0]]
        return helper.make_node("If", [condition], results, name, **bodies)

    def _new_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name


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

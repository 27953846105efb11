"""Folds the marked regions of a flat trace into Loop and If nodes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import onnx
from onnx import TensorProto, helper

from onnxport._support.arrays import numpy_dtype
from onnxport.errors import ExportError
from onnxport.graph import store
from onnxport.graph.joining.expressions import outer_inputs, renamed
from onnxport.graph.marks import DOMAIN, Mark

Node = onnx.NodeProto
_MOST_VALUES_COPIED = 16
"""Shape inference reads no constant of an outer graph, so a body gets its own small ones."""


def fold_regions(model: onnx.ModelProto) -> None:
    """Replace each mark of a model, in place. Inner regions end first, and so are folded first."""
    folder = _Folder(model.graph)
    for node in list(folder.nodes):
        role = mark.role if (mark := Mark.of(node)) else ""
        if role == "loop":
            folder.fold_loop(node)
        elif role == "branch":
            folder.fold_branch(node)
    folder.finish()
    imports = [entry for entry in model.opset_import if entry.domain != DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(imports)


def regions_in(model: onnx.ModelProto) -> list[tuple[onnx.GraphProto, Node, str]]:
    """Return each Loop and If with the graph that it is in, and the name of its region."""
    nodes = ((graph, node) for graph in store.graphs(model.graph) for node in graph.node)
    return [(g, n, n.name.partition("/")[0]) for g, n in nodes if n.op_type in ("Loop", "If")]


class _Folder:
    """Each body gets copies of the nodes that it needs. At the end, the unused originals go."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._numbers = graph, itertools.count()
        self._marks = {n.output[0]: mark for n in graph.node if (mark := Mark.of(n))}
        self.nodes = [_as_standard(node) for node in graph.node]
        self._inside = {node.output[0] for node in self.nodes if _is_small_constant(node)}
        """The first output of each node that is computed only where a body needs it."""

    def fold_loop(self, end: Node) -> None:
        count, goes_on, index, goes_on_again, *values = end.input
        name, half, results = self._name_for(end), len(values) // 2, self._results_of(end)
        made = {value: node for node in self.nodes for value in node.output}
        pairs = list(zip(values[:half], values[half:], strict=True))
        self._take_turn(self._between(made[index], end), {index, *values[:half]})
        kept, before = sorted(results), None
        while kept != before:
            wanted = [goes_on_again, *(pairs[n][1] for n in kept)]
            nodes = self._needed_inside(wanted)
            read = Counter(itertools.chain(wanted, *map(outer_inputs, nodes)))
            before, kept = kept, [n for n in range(half) if n in results or pairs[n][0] in read]
        stacked = [n for n in results if self._is_only_stacked(*pairs[n], results[n], read, made)]
        carried = [n for n in kept if n not in stacked]
        inputs = {
            index: helper.make_tensor_type_proto(TensorProto.INT64, []),
            "goes on": helper.make_tensor_type_proto(TensorProto.BOOL, []),
            **{pairs[n][0]: _type_of(self._marks[pairs[n][0]]) for n in carried},
        }
        outputs = [*(pairs[n][1] for n in carried), *(made[pairs[n][1]].input[1] for n in stacked)]
        body = self._body(f"{name}/turn", inputs, [goes_on_again, *outputs])
        first = [made[pairs[n][0]].input[0] for n in carried]
        names = [results.get(n, f"{name}/unused{n}") for n in (*carried, *stacked)]
        self._replace(
            end, helper.make_node("Loop", [count, goes_on, *first], names, name, body=body)
        )
        for n in stacked:
            self._read_stacked(results[n])

    def fold_branch(self, end: Node) -> None:
        condition, start, *values = end.input
        name, half, results = self._name_for(end), len(values) // 2, self._results_of(end)
        first = next(node for node in self.nodes if start in node.output)
        self._inside.update(n.output[0] for n in self._between(first, end) if not _is_constant(n))
        true, false = (
            self._body(f"{name}/{title}", {}, [values[offset + n] for n in results])
            for title, offset in (("then", 0), ("else", half))
        )
        sides = {"then_branch": true, "else_branch": false}
        self._replace(
            end, helper.make_node("If", [condition], list(results.values()), name, **sides)
        )

    def finish(self) -> None:
        graph = self._graph
        nodes = _needed(self.nodes, [value.name for value in graph.output])
        if any(node.domain == DOMAIN for node in nodes):
            raise ExportError("A tensor leaves a loop by a way that cannot be followed.")
        folded = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(folded.node)

    def _take_turn(self, nodes: list[Node], turning: set[str]) -> None:
        """Put the nodes of a turn inside, but for arithmetic on sizes that no turn changes."""
        steady = {node.output[0] for node in self.nodes if _is_constant(node)}
        for node in nodes:
            reads = outer_inputs(node)
            is_size = node.op_type == "Shape" and turning.isdisjoint(reads)
            if node.output[0] not in self._inside and (is_size or steady.issuperset(reads)):
                steady.update(node.output if node.domain != DOMAIN else ())
            elif not _is_constant(node):
                turning.update(node.output)
                self._inside.update(node.output[: node.domain != DOMAIN])

    def _needed_inside(self, wanted: Iterable[str]) -> list[Node]:
        return _needed([node for node in self.nodes if node.output[0] in self._inside], wanted)

    def _body(
        self, name: str, inputs: dict[str, onnx.TypeProto], outputs: Sequence[str]
    ) -> onnx.GraphProto:
        number = next(self._numbers)

        def new_name(old: str) -> str:
            return f"{old}.{number}"

        names, nodes = {old: f"{name}/in{n}" for n, old in enumerate(inputs)}, list[Node]()
        for node in self._needed_inside(outputs):
            nodes.append(renamed(node, [names.get(n, n) for n in outer_inputs(node)], new_name))
            names.update(zip(node.output, nodes[-1].output, strict=True))
            # An error finds a node's line by its name.
            for original, copy in zip(_with_inner(node), _with_inner(nodes[-1]), strict=True):
                copy.name = original.name
        # The outputs of a body must be its own, and differ from each other.
        ends, own = list[str](), {value for node in nodes for value in node.output}
        for position, old in enumerate(outputs):
            if (end := names.get(old, old)) not in own or end in ends:
                source, end = end, f"{name}/out{position}"
                nodes += _copied(source, end, self._marks.get(old))
            ends.append(end)
        declared = [helper.make_value_info(names[old], kind) for old, kind in inputs.items()]
        return helper.make_graph(nodes, name, declared, [onnx.ValueInfoProto(name=n) for n in ends])

    def _is_only_stacked(
        self, carried: str, after: str, result: str, read: Counter[str], made: dict[str, Node]
    ) -> bool:
        """Return whether a list starts empty, gets one item in each turn, and is then stacked.

        A Loop can gather those itself, which is faster and needs no sequence.
        """
        insert, first = made.get(after), made.get(made[carried].input[0])
        if not (insert and first and first.op_type == "SequenceEmpty"):
            return False
        readers = (node for node in self.nodes if result in outer_inputs(node))
        roles = {self._marks.get(node.output[0], Mark("")).role for node in readers}
        is_appended = insert.op_type == "SequenceInsert" and insert.input[::2] == [carried]
        return is_appended and roles == {"Stack"} and read[carried] == read[after] == 1

    def _read_stacked(self, result: str) -> None:
        for node in self.nodes:
            if result in node.input:
                mark = self._marks[node.output[0]]
                order = list(range(1, mark.rank))
                order.insert(mark.position, 0)
                node.op_type = "Transpose" if mark.position else "Identity"
                del node.attribute[:]
                node.attribute.extend([helper.make_attribute("perm", order)][: mark.position])

    def _results_of(self, end: Node) -> dict[int, str]:
        """Take the marks of a region's results out of the graph, and return those that are read."""
        marks = [node for node in self.nodes if node.input[:1] == [end.output[0]]]
        ids = set(map(id, marks))
        self.nodes = [node for node in self.nodes if id(node) not in ids]
        return {self._marks[node.output[0]].position: node.output[0] for node in marks}

    def _name_for(self, end: Node) -> str:
        mark = self._marks[end.output[0]]
        return f"{mark.region}/{mark.position}/{next(self._numbers)}"

    def _replace(self, end: Node, node: Node) -> None:
        position = self._position(end)
        self.nodes[position : position + 1] = [node] if node.output else []

    def _between(self, first: Node, last: Node) -> list[Node]:
        return self.nodes[self._position(first) + 1 : self._position(last)]

    def _position(self, node: Node) -> int:
        return next(position for position, other in enumerate(self.nodes) if other is node)


def _as_standard(node: Node) -> Node:
    """Return the operator on sequences that a mark stands for, or else the node itself."""
    if (mark := Mark.of(node)) is None or not mark.role[0].isupper():
        return node
    operator, attributes = mark.role, dict[str, int]()
    if operator == "SequenceEmpty":
        attributes = {"dtype": element_type(mark)}
    elif operator in ("Stack", "Concat"):
        attributes = {"axis": mark.position, "new_axis": int(operator == "Stack")}
        operator = "ConcatFromSequence"
    standard = helper.make_node(operator, node.input, node.output, node.name, node.doc_string)
    standard.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return standard


def _copied(source: str, name: str, mark: Mark | None) -> list[Node]:
    if not (mark and mark.is_sequence):
        return [helper.make_node("Identity", [source], [name], name)]
    # ONNX Runtime's Identity copies each tensor of a sequence, and these two share them.
    item = helper.make_tensor("", element_type(mark), [1] * (mark.rank - 1), [0])
    return [
        helper.make_node("Constant", [], [f"{name}/item"], value=item),
        helper.make_node("SequenceInsert", [source, f"{name}/item"], [f"{name}/longer"]),
        helper.make_node("SequenceErase", [f"{name}/longer"], [name], name),
    ]


def _with_inner(node: Node) -> list[Node]:
    bodies = (body for a in node.attribute if a.HasField("g") for body in store.graphs(a.g))
    return [node, *(inner for body in bodies for inner in body.node)]


def _needed(nodes: Sequence[Node], wanted: Iterable[str]) -> list[Node]:
    """Return those of the nodes that the wanted values are computed by, in their order."""
    names, found = set(wanted), []
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            found.append(node)
            names.update(outer_inputs(node))
    return found[::-1]


def _is_constant(node: Node) -> bool:
    return node.op_type == "Constant"


def _is_small_constant(node: Node) -> bool:
    return _is_constant(node) and math.prod(node.attribute[0].t.dims) <= _MOST_VALUES_COPIED


def _type_of(mark: Mark) -> onnx.TypeProto:
    tensor = helper.make_tensor_type_proto(
        element_type(mark), [None] * (mark.rank - mark.is_sequence)
    )
    return helper.make_sequence_type_proto(tensor) if mark.is_sequence else tensor


def element_type(mark: Mark) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(mark.dtype))

"""The one kind of graph rewrite, and the engine that applies it.

A rule names the operators that it looks at, checks each such node, and rewrites those that pass:

    def _as_product(builder: Builder, node: ir.Node) -> Expr:
        return builder.input(0) * builder.input(0)

    def _is_square(facts: Facts, node: ir.Node) -> bool:
        return np.array_equal(constant(node.inputs[1]), 2)

    SQUARES = Rule("wrote a square as a product", {"Pow"}, each_node(_as_product), _is_square)

The engine looks inside If and Loop as well. It reads no weights, and infers no shapes unless a rule
asks for one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxport.graph import editing, store
from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, nodes_in

Check = Callable[[Facts, ir.Node], bool]
Rewrite = Callable[[Facts, Sequence[ir.Node]], bool]
"""Edits `facts.model` in place, given the nodes that passed the check in the graph's order, and
tells whether it changed anything. `each_node` makes the usual kind. A rewrite of the whole graph is
a plain function, which must leave the nodes in an order in which they can run."""
Outputs = Expr | Sequence[Expr | None] | None
"""What takes the place of a node's outputs, with None for an unused one. None keeps the node."""


@dataclass(frozen=True)
class Rule:
    description: str
    """What the rule did, in the past tense, for the summary."""
    operators: Collection[str] | None
    """The standard operators that it looks at, or None for every node."""
    rewrite: Rewrite
    check: Check | None = None
    """Tells whether the rule can serve a node, such as one of that dtype."""

    def looks_at(self, node: ir.Node) -> bool:
        return self.operators is None or (node.op_type in self.operators and not node.domain)

    def is_for(self, node: onnx.NodeProto) -> bool:
        """Tell whether the rule looks at this node of a finished file, or at one in its bodies."""
        graphs = store.graphs(onnx.GraphProto(node=[node]))
        operators = {inner.op_type for graph in graphs for inner in graph.node}
        return self.operators is None or not operators.isdisjoint(self.operators)


def apply_rules(model: ir.Model, rules: Iterable[Rule]) -> list[Rule]:
    """Apply each rule once, in order and in place, and return those that changed something.

    What a rule leaves unused is removed.
    """
    applied, facts, nodes = [], Facts(model), list(nodes_in(model.graph))
    for rule in rules:
        matches = [node for node in nodes if rule.looks_at(node)]
        if rule.check:
            matches = [node for node in matches if rule.check(facts, node)]
        if matches and rule.rewrite(facts, matches):
            editing.remove_unused(model)
            applied.append(rule)
            facts, nodes = Facts(model), list(nodes_in(model.graph))
    return applied


def rewritten(model: ir.Model, rules: Sequence[Rule]) -> tuple[ir.Model, list[Rule]]:
    """Apply rules to a copy, and return it with those that changed something.

    If none did, the model itself is returned. It is not even copied if no node passes a check.
    """
    facts = Facts(model)
    for node in nodes_in(model.graph):
        if any(r.looks_at(node) and (not r.check or r.check(facts, node)) for r in rules):
            copy = editing.copy(model)
            applied = apply_rules(copy, rules)
            return copy if applied else model, applied
    return model, []


def each_node(write: Callable[[Builder, ir.Node], Outputs]) -> Rewrite:
    """Make a rewrite that replaces each node by what `write` builds. Its outputs keep their names.

    All nodes are built before any is replaced, so `write` sees the graph as the rule found it.
    """

    def rewrite(facts: Facts, nodes: Sequence[ir.Node]) -> bool:
        replacements = []
        for node in nodes:
            builder = Builder(facts, node)
            if (outputs := write(builder, node)) is None:
                for unwanted in builder.nodes:
                    editing.disconnect(unwanted)
            else:
                replacements.append((node, builder, _successors(builder, node, outputs)))
        for node, builder, successors in replacements:
            _replace(node, builder.nodes, successors)
        return bool(replacements)

    return rewrite


def _successors(
    builder: Builder, node: ir.Node, outputs: Expr | Sequence[Expr | None]
) -> dict[ir.Value, ir.Value]:
    """Pair each output of a node with a new value of its own, which can take over its name."""
    successors: dict[ir.Value, ir.Value] = {}
    results = [outputs] if isinstance(outputs, Expr) else outputs
    for old, new in zip(node.outputs, results, strict=False):
        if new is not None and old.name:
            is_free = new.value.producer() in builder.nodes and new.value not in successors.values()
            successors[old] = (new if is_free else new.op("Identity")).value
    return successors


def _replace(node: ir.Node, nodes: list[ir.Node], successors: dict[ir.Value, ir.Value]) -> None:
    assert node.graph is not None
    old, new = list(successors), list(successors.values())
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, old, new)

"""The conditions on sizes that `torch.export` assumed while it captured a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Guard:
    """One comparison of sizes, such as `0.1 * length <= 1000`, which held for the example."""

    relation: Any
    axis_of_symbol: Mapping[Any, str]

    @property
    def axes(self) -> list[str]:
        return sorted({self.axis_of_symbol[symbol] for symbol in self.relation.free_symbols})

    def side(self, sizes: Mapping[str, int]) -> int | None:
        """-1, 0 or 1 as the left side is below, at or above the right. None if it has no value."""
        import sympy

        values = {s: sympy.Integer(sizes[axis]) for s, axis in self.axis_of_symbol.items()}
        try:
            left, right = (float(part.xreplace(values)) for part in self.relation.args)
        except (ArithmeticError, AssertionError, TypeError, ValueError):
            return None
        return (left > right) - (left < right)


def size_guards(
    program: torch.export.ExportedProgram, shapes: Sequence[Sequence[int | str]]
) -> list[Guard] | None:
    """`shapes` names the dynamic axes of each input. None if this torch hides its guards."""
    from sympy.core.relational import Relational

    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    try:
        nodes: list[tuple[Any, str]] = [
            (size.node, axis)
            for tensor, shape in zip(inputs, shapes, strict=True)
            # A complex input has one more axis than its declared shape.
            for size, axis in zip(tensor.shape, shape, strict=False)
            if isinstance(size, torch.SymInt) and isinstance(axis, str)
        ]
        # A guard may use a symbol that was later replaced by an equal one, so both count.
        symbols = {e: axis for n, axis in nodes for e in (n._expr, n.expr) if e.is_Symbol}
        conditions = [guard.expr for node, _ in nodes[:1] for guard in node.shape_env.guards]
    except AttributeError:
        return None
    relations = {relation for condition in conditions for relation in condition.atoms(Relational)}
    return [
        Guard(relation, {symbol: symbols[symbol] for symbol in relation.free_symbols})
        for relation in sorted(relations, key=str)
        if relation.free_symbols and relation.free_symbols <= symbols.keys()
    ]

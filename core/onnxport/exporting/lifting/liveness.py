"""Finds the variables that a loop or a branch sets and that nothing reads afterwards.

A region need not hand those on, so they may hold anything, and differ in kind between its sides.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnxport.exporting.lifting.jumps import SCOPES, blocks_of, own_nodes

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def mark_dead_variables(body: Sequence[ast.stmt], declared: Iterable[str]) -> None:
    """Give each `if` and each loop of a body without jumps its `dead`, the names of those.

    The `declared` names are global or nonlocal, and may be read anywhere.
    """
    functions = (n for statement in body for n in own_nodes(statement) if isinstance(n, SCOPES))
    always = {*declared, *(name for function in functions for name in _loaded(function))}
    _Liveness(always).before(body, set())


def stored_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the variables of their function that these statements bind or delete."""
    return {name for node in nodes for name in _stored(node)}


class _Liveness:
    def __init__(self, always: set[str]) -> None:
        self._always = always

    def before(self, block: Sequence[ast.stmt], after: set[str]) -> set[str]:
        """Return what is live before a block, given what is live after it."""
        for statement in reversed(block):
            after = self._before(statement, after)
        return after

    def _before(self, node: Any, after: set[str]) -> set[str]:
        if isinstance(node, ast.If):
            self._mark(node, after)
            sides = self.before(node.body, after) | self.before(node.orelse, after)
            return sides | _loaded(node.test)
        if isinstance(node, ast.For | ast.While):
            return self._before_loop(node, after)
        if isinstance(node, ast.With):
            return self.before(node.body, after).union(*map(_loaded, node.items))
        if blocks := blocks_of(node):
            # An exception may leave a block anywhere.
            live = after | _loaded(node)
            for block in blocks:
                _Liveness(self._always | live).before(block, live)
            return live
        is_binding = isinstance(node, ast.Assign) or (
            getattr(node, "annotation", None) and node.value
        )
        return after - (stored_names([node]) if is_binding else set()) | _loaded(node)

    def _before_loop(self, node: Any, after: set[str]) -> set[str]:
        is_for = isinstance(node, ast.For)
        tests = filter(None, [node.goes_on, node.target if is_for else node.test])
        at_head, bound = (
            after.union(*map(_loaded, tests)),
            stored_names([node.target] if is_for else []),
        )
        while not (needed := self.before(node.body, at_head) - bound) <= at_head:
            at_head = at_head | needed
        self._mark(node, at_head)
        return at_head | _loaded(node.iter) if is_for else at_head

    def _mark(self, node: Any, live: set[str]) -> None:
        is_if = isinstance(node, ast.If)
        node.dead = (
            stored_names([*node.body, *node.orelse] if is_if else [node]) - live - self._always
        )


def _loaded(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set[str]().union(*map(_loaded, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign):
        return names | stored_names([node.target])
    if isinstance(node, _COMPREHENSIONS):
        own = stored_names(generator.target for generator in node.generators)
        return names - own | _loaded(node.generators[0].iter)
    if isinstance(node, ast.Lambda | ast.FunctionDef):
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        return names - parameters | _loaded(node.args)
    return names


def _stored(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif name := getattr(node, "name", None) or getattr(node, "rest", None):
        yield name  # That of a function, a class, a caught exception or a pattern.
    for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
        if not (isinstance(node, ast.comprehension) and child is node.target):
            yield from _stored(child)

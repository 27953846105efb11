"""Rewrites `break`, `continue` and `return` as assignments to flags, which a graph can carry.

    for row in x:                   stop = False
        if done(row):               for row in x:    # while not stop
            break                       if done(row):
        use(row)                            stop = True
                                        else:
                                            use(row)

What follows a jump moves into the other side of its `if`, or else behind a test of a flag.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

PREFIX = "_onnxport_"
_RETURNED, _RESULT = f"{PREFIX}returned", f"{PREFIX}result"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Break, ast.Continue, ast.Return)


@dataclass(frozen=True)
class _Loop:
    stop: str
    """The flag that ends the loop."""
    skip: str
    """The flag that ends this turn."""


def without_jumps(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return a function's body with one `return`, at its end.

    Each loop gets a `goes_on`, the test of its flag or None. A test of a flag has `is_guard`.
    """
    first, last = body[0], body[-1]
    ended = [*body, ast.copy_location(ast.Return(None), last)]
    end = ast.copy_location(ast.Return(ast.Name(_RESULT, ast.Load())), last)
    return [_assign(_RETURNED, False, first), *_Lowering().block(ended, ()), end]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and all inside it, but for the insides of functions and classes."""
    yield node
    for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
        yield from own_nodes(child)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Return the lists of statements directly inside a compound statement."""
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    names = () if isinstance(statement, SCOPES) else ("body", "orelse", "finalbody")
    return [block for part in parts for name in names if (block := getattr(part, name, None))]


class _Lowering:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def block(self, statements: Sequence[ast.stmt], loops: tuple[_Loop, ...]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rest = list(statements[position + 1 :])
            is_last, may_jump = _always_jumps([statement]), _may_jump(statement)
            if isinstance(statement, ast.If) and may_jump and not is_last:
                sides = statement.body, statement.orelse
                for side, other in (sides, sides[::-1]):
                    if rest and _always_jumps(side):
                        other += rest
                        rest = []
            done += self._statement(statement, loops)
            if is_last or not rest:
                break
            if may_jump:
                return [*done, *self._guarded(rest, _flag_of_jumps(loops), loops)]
        return done

    def _guarded(self, block: list[ast.stmt], flag: str, loops: tuple[_Loop, ...]) -> list[Any]:
        if not block:
            return []
        guard: Any = ast.If(_is_unset(flag, block[0]), self.block(block, loops), [])
        guard.is_guard = True
        return [ast.copy_location(guard, block[0])]

    def _statement(self, node: ast.stmt, loops: tuple[_Loop, ...]) -> list[ast.stmt]:
        if isinstance(node, ast.Return):
            flags = [_RETURNED, *(flag for loop in loops for flag in (loop.stop, loop.skip))]
            return [_assign(_RESULT, node.value, node), *(_assign(f, True, node) for f in flags)]
        if isinstance(node, ast.Break):
            return [_assign(loops[-1].stop, True, node), _assign(loops[-1].skip, True, node)]
        if isinstance(node, ast.Continue):
            return [_assign(loops[-1].skip, True, node)]
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, loops)
        if isinstance(node, ast.Try) and any(map(_may_jump, node.body)):
            orelse, node.orelse = node.orelse, []
            self._statement_blocks(node, loops)
            node.orelse = self._guarded(orelse, _flag_of_jumps(loops), loops)
        else:
            self._statement_blocks(node, loops)
        return [node]

    def _statement_blocks(self, node: ast.stmt, loops: tuple[_Loop, ...]) -> None:
        for block in blocks_of(node):
            block[:] = self.block(block, loops)

    def _loop(self, node: Any, loops: tuple[_Loop, ...]) -> list[ast.stmt]:
        number = next(self._numbers)
        loop = _Loop(f"{PREFIX}stop{number}", f"{PREFIX}skip{number}")
        may_stop = any(_may_jump(statement, (ast.Break, ast.Return)) for statement in node.body)
        node.goes_on = _is_unset(loop.stop, node) if may_stop else None
        node.body = [_assign(loop.skip, False, node), *self.block(node.body, (*loops, loop))]
        orelse, node.orelse = node.orelse, []
        return [_assign(loop.stop, False, node), node, *self._guarded(orelse, loop.stop, loops)]


def _flag_of_jumps(loops: tuple[_Loop, ...]) -> str:
    return loops[-1].skip if loops else _RETURNED


def _may_jump(node: ast.stmt, jumps: tuple[type, ...] = _JUMPS) -> bool:
    """Return whether a statement may leave the block that it is in, by one of these jumps."""
    if isinstance(node, ast.For | ast.While):
        returns = any(_may_jump(statement, (ast.Return,)) for statement in node.body)
        return returns or any(_may_jump(statement, jumps) for statement in node.orelse)
    inner = (statement for block in blocks_of(node) for statement in block)
    return isinstance(node, jumps) or any(_may_jump(statement, jumps) for statement in inner)


def _always_jumps(block: Sequence[ast.stmt]) -> bool:
    return any(map(_never_falls_through, block))


def _never_falls_through(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return _always_jumps(node.body) and _always_jumps(node.orelse)
    if isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value:
        return not any(_has_break(statement) for statement in node.body)
    return isinstance(node, (*_JUMPS, ast.Raise))


def _has_break(node: ast.stmt) -> bool:
    blocks = [node.orelse] if isinstance(node, ast.For | ast.While) else blocks_of(node)
    return isinstance(node, ast.Break) or any(_has_break(s) for block in blocks for s in block)


def _assign(name: str, value: ast.expr | bool | None, place: ast.AST) -> ast.stmt:
    expression = value if isinstance(value, ast.expr) else ast.Constant(value)
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], expression), place)


def _is_unset(flag: str, place: ast.AST) -> ast.expr:
    name = ast.copy_location(ast.Name(flag, ast.Load()), place)
    return ast.copy_location(ast.UnaryOp(ast.Not(), name), place)

"""Reads from the model's source whether a statement only reports, or catches errors."""

from __future__ import annotations

import ast
import linecache
import re
from functools import lru_cache
from types import FrameType
from typing import Any

from onnxport.building.model.location import Location

_REPORTING_CALL = re.compile(
    r"print|warnings\.warn|\w+\.testing\.assert\w*|(torch\.)?_(assert|check\w*)"
    r"|(.*\.)?(_?log|\w*logg\w+)(\(.*\))?\.(debug|info|warn\w*|error|critical|log)",
    re.IGNORECASE,
)


@lru_cache(maxsize=64)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _enclosing(file: str, line: int, column: int | None = None) -> list[Any]:
    """The statements around a place, outermost first."""
    found: list[Any] = []
    children = list(ast.iter_child_nodes(_parse("".join(linecache.getlines(file)))))
    while children:
        node = children.pop()
        if isinstance(node, ast.stmt):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            inside = node.lineno <= line <= (node.end_lineno or 0)
            if inside and (column is None or start <= (line, column) <= end):
                found.append(node)
                children = list(ast.iter_child_nodes(node))
        elif not isinstance(node, ast.expr):
            children += ast.iter_child_nodes(node)
    return found


def only_reports(location: Location) -> bool:
    """Whether the statement there can do nothing but raise or log."""
    statements = _enclosing(location.file, location.line, location.column)
    if not statements:
        return False
    # A walrus or an in-place call such as `x.clamp_()` has an effect even inside an assert.
    has_effect = any(
        isinstance(node, ast.NamedExpr)
        or (isinstance(node, ast.Call) and re.fullmatch(r"[a-z]\w*[a-z]_", _called(node)))
        for node in ast.walk(statements[-1])
    )
    return not has_effect and _reports(statements[-1])


def ends_a_loop(location: Location) -> bool:
    """Whether the place is the test of a `while`, or of an `if` that may leave a loop."""
    *outer, last = [None, *_enclosing(location.file, location.line, location.column)]
    if isinstance(last, ast.If) and any(isinstance(node, ast.For | ast.While) for node in outer):
        return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(last))
    return isinstance(last, ast.While)


def statements_around(file: str, line: int) -> set[tuple[str, int]]:
    """Return the line with the first line of each statement that it lies in."""
    return {(file, line), *((file, node.lineno) for node in _enclosing(file, line))}


def is_in_a_while(frame: FrameType) -> bool:
    return _is_in_a_while(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=256)
def _is_in_a_while(file: str, line: int) -> bool:
    return any(isinstance(node, ast.While) for node in _enclosing(file, line))


def is_inside_try(frame: FrameType) -> bool:
    """Whether a handler around the running line would catch an error and carry on."""
    # A function without a table of handlers needs no parsing.
    has_handlers = bool(frame.f_code.co_exceptiontable)
    statements = _enclosing(frame.f_code.co_filename, frame.f_lineno) if has_handlers else []
    return any(_catches(node, frame.f_lineno) for node in statements)


def _catches(node: ast.stmt, line: int) -> bool:
    if isinstance(node, ast.With):
        managers = (item.context_expr for item in node.items)
        return any(isinstance(m, ast.Call) and _called(m) == "suppress" for m in managers)
    return (
        isinstance(node, ast.Try)
        and line <= (node.body[-1].end_lineno or 0)
        and not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
    )


def _reports(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return all(
            _always_raises(block) or all(map(_reports, block)) for block in (node.body, node.orelse)
        )
    if isinstance(node, ast.For):
        return all(map(_reports, node.body))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(_REPORTING_CALL.fullmatch(ast.unparse(node.value.func)))
    return isinstance(node, ast.Assert | ast.Raise | ast.Pass)


def _always_raises(block: list[ast.stmt]) -> bool:
    exits = (node for statement in block for node in ast.walk(statement))
    leaves_early = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in exits)
    return bool(block) and isinstance(block[-1], ast.Raise) and not leaves_early


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")

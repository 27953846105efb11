"""Reads the model's source around a line that lets a value or a size out."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

from onnxport.building.model.location import Location

_REPORTING_CALLS = {
    *("print", "warn", "warning", "warning_once", "info", "debug", "error", "critical"),
    *("_assert", "_check", "_check_is_size"),
}
_COMPARING_CALLS = {"min", "max", "range", "log", "isclose", "allclose"}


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


def is_inside_try(frame: FrameType) -> bool:
    """Whether a handler around the running line would catch an error and carry on."""
    return any(
        isinstance(node, ast.Try)
        and frame.f_lineno <= (node.body[-1].end_lineno or 0)
        and not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        for node in _enclosing(frame.f_code.co_filename, frame.f_lineno)
    )


def _reports(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return all(
            _always_raises(block) or all(map(_reports, block)) for block in (node.body, node.orelse)
        )
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _called(node.value) in _REPORTING_CALLS
    return isinstance(node, ast.Assert | ast.Raise | ast.Pass)


def _always_raises(block: list[ast.stmt]) -> bool:
    exits = (node for statement in block for node in ast.walk(statement))
    leaves_early = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in exits)
    return bool(block) and isinstance(block[-1], ast.Raise) and not leaves_early


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def nearby_constants(frames: Iterable[FrameType]) -> set[float]:
    """The numbers that the running functions compare things with, or divide them by."""
    found: set[float] = set()
    for frame in frames:
        statements = _enclosing(frame.f_code.co_filename, frame.f_lineno)
        functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
        if not functions:  # Without the source, any constant may be one.
            found.update(_numbers(frame.f_code.co_consts))
            continue
        for operand in _operands(functions[-1]):
            for node in ast.walk(operand):
                found.update(_numbers(_value(node, frame)))
    return found


def _operands(function: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(function):
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.If | ast.IfExp) and isinstance(node.test, ast.Call):
            # The comparison may be inside that function.
            yield from node.test.args
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv | ast.Div):
            yield node.right
        elif isinstance(node, ast.Call) and _called(node) in _COMPARING_CALLS:
            yield from node.args
        elif isinstance(node, ast.Subscript):
            # This may be a table with an entry for some sizes, whose keys then count.
            yield node.value
        elif isinstance(node, ast.Call) and _called(node) == "get":
            yield node.func


def _value(node: ast.AST, frame: FrameType) -> Any:
    """What a constant, a name or an attribute stands for. Nothing is called."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return [-number for number in _numbers(_value(node.operand, frame))]
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, frame)
        inherited = getattr(type(owner), node.attr, None)
        return getattr(owner, "__dict__", {}).get(node.attr, inherited)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Pow):
        left, right = _value(node.left, frame), _value(node.right, frame)
        if type(left) is type(right) is int:
            return left * right if isinstance(node.op, ast.Mult) else left ** min(abs(right), 64)
    return None


def _numbers(value: Any) -> list[float]:
    items = (
        list(value)[:16] if isinstance(value, list | tuple | set | frozenset | dict) else [value]
    )
    return [item for item in items if type(item) in (int, float) and abs(item) < 1e18]

"""Rewrites a function so that each of its blocks is a closure, which `hooks` decides how to run.

    if mask.any():          def side():
        out = out + y           nonlocal out
                                out = out + y
                            hooks.branch(site, hooks.truth(site, mask.any()), side, None, dead)

Every node keeps its place in the source, so messages and the analysis name the user's own lines.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from onnxport.exporting.lifting.jumps import PREFIX, own_nodes, without_jumps
from onnxport.exporting.lifting.liveness import mark_dead_variables, stored_names
from onnxport.following.instrumenting import AddHooks, hook_call

_ITEM, _ITEMS = f"{PREFIX}item", f"{PREFIX}items"
_TIED_TO_A_SCOPE = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
"""These would mean something else inside a lambda."""


def lift_syntax(tree: ast.AST, file: str) -> ast.AST:
    """Rewrite each function of a file."""
    tree = _Functions().visit(tree)
    for node in ast.walk(tree):
        if hasattr(node, "fields"):
            node.value = (file, *node.fields)  # type: ignore[attr-defined]
    return tree


class _Functions(ast.NodeTransformer):
    """Leaves the statements of modules and classes as they are."""

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return _Closures().visit(node)

    visit_Lambda = visit_FunctionDef


class _Closures(AddHooks):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._globals: set[str] = set()
        self._first_parameter: str | None = None
        self._splits_blocks = False

    # Functions.

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        inner, nodes = _Closures(), [n for statement in node.body for n in own_nodes(statement)]
        inner._first_parameter = next(
            (a.arg for a in (*node.args.posonlyargs, *node.args.args)), None
        )
        # The blocks of a generator cannot be functions of their own.
        inner._splits_blocks = not any(isinstance(n, ast.Yield | ast.YieldFrom) for n in nodes)
        inner._globals = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
        outer = {name for n in nodes if isinstance(n, ast.Nonlocal) for name in n.names}
        if inner._splits_blocks:
            node.body = without_jumps(node.body)
            mark_dead_variables(node.body, inner._globals | outer)
        own = sorted(stored_names(node.body) - inner._globals - outer)
        # A closure can only share a variable that the function itself binds somewhere.
        targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in own]
        binding = ast.If(ast.Constant(False), [ast.Assign(targets, ast.Constant(None))], [])
        start = [*inner._declarations(inner._globals | outer), *([binding] if own else [])]
        node.body = [*(ast.copy_location(s, node) for s in start), *inner._block(node.body)]
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return _Functions().generic_visit(node) if isinstance(node, ast.ClassDef) else node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(plain, node))

    def _declarations(self, names: set[str]) -> list[ast.stmt]:
        kinds = (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals)
        return [kind(sorted(own)) for kind, own in kinds if own]

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(list(statements), [])).body  # type: ignore[attr-defined]

    def _closure(self, body: list[ast.stmt], place: ast.stmt, *parameters: str) -> ast.FunctionDef:
        declared = self._declarations(stored_names(body))
        name, block = f"{PREFIX}block{next(self._numbers)}", [*declared, *self._block(body)]
        function = ast.FunctionDef(name, _parameters(*parameters), block or [ast.Pass()], [])
        return ast.copy_location(function, place)

    # Statements.

    def visit_If(self, node: Any) -> Any:
        if not self._splits_blocks:
            return self.generic_visit(node)
        site = _site(node.test, is_guard=hasattr(node, "is_guard"))
        sides = [self._closure(side, node) for side in (node.body, node.orelse)]
        test = self.visit(_tested(node.test))
        return [
            *sides,
            _statement("branch", node.test, site, test, *map(_named, sides), _dead(node)),
        ]

    def visit_For(self, node: Any) -> Any:
        if not self._splits_blocks:
            return self.generic_visit(node)
        binding = ast.copy_location(
            ast.Assign([node.target], ast.Name(_ITEM, ast.Load())), node.target
        )
        turn = self._closure([binding, *node.body], node, _ITEM)
        goes_on = self.visit(_lambda(_tested(node.goes_on))) if node.goes_on else ast.Constant(None)
        site, items = _site(node.iter, start=node), self.visit(node.iter)
        return [
            turn,
            _statement("loop", node.iter, site, items, _named(turn), goes_on, _dead(node)),
        ]

    def visit_While(self, node: Any) -> Any:
        if not self._splits_blocks:
            return self.generic_visit(node)
        place = test = node.test
        if node.goes_on:
            test = ast.copy_location(ast.BoolOp(ast.And(), [node.goes_on, test]), place)
            test.is_guard = True  # type: ignore[attr-defined]
        turn = self._closure(node.body, node, _ITEM)
        goes_on = self._closure([ast.copy_location(ast.Return(_tested(test)), place)], node)
        arguments = _site(place), ast.Constant(...), _named(turn), _named(goes_on), _dead(node)
        return [turn, goes_on, _statement("loop", place, *arguments)]

    # Expressions.

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            # Without arguments it looks at the running function, which is now a closure.
            names = ("__class__", self._first_parameter) if self._first_parameter else ()
            node.args = [ast.Name(name, ast.Load()) for name in names]
            return node
        if hasattr(node, "is_hook"):
            return self.generic_visit(node)
        if isinstance(method := node.func, ast.Attribute) and method.attr == "get":
            method.value = _unvisited(
                "get_from", method.value, _site(node, kind="lookup"), method.value
            )
        return super().visit_Call(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = hook_call("items_of", node.value, _site(node, kind="lookup"), node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not isinstance(node.op, ast.Mult):
            return super().visit_BinOp(node)
        return hook_call("times", node, _site(node), self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return hook_call("negated", node, self.visit(_tested(node.operand)))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        terms = [node.left, *node.comparators]
        is_identity = isinstance(node.ops[0], ast.Is | ast.IsNot)
        if is_identity and type(getattr(terms[1], "value", None)) is bool:
            node.left = _unvisited("plain_bool", node.left, node.left)
        if len(terms) == 2 and isinstance(node.ops[0], ast.In | ast.NotIn):
            test = hook_call("contains", node, _site(node), *map(self.visit, terms))
            return test if isinstance(node.ops[0], ast.In) else hook_call("negated", node, test)
        if len(terms) == 2 or not all(isinstance(term, ast.Name) for term in terms[1:-1]):
            return super().visit_Compare(node)
        pairs = zip(terms, node.ops, terms[1:], strict=False)
        tests: Any = [ast.copy_location(ast.Compare(a, [op], [b]), node) for a, op, b in pairs]
        return self.visit(ast.copy_location(ast.BoolOp(ast.And(), tests), node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if _is_tied(node):
            return self.generic_visit(node)
        first, *others = node.values
        rest = (
            others[0] if len(others) == 1 else ast.copy_location(ast.BoolOp(node.op, others), node)
        )
        site, name = _site(first, hasattr(node, "is_guard")), type(node.op).__name__.lower()
        return hook_call(f"{name}_", first, site, self.visit(first), self.visit(_lambda(rest)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _is_tied(node):
            return self.generic_visit(node)
        parts = map(self.visit, (_tested(node.test), _lambda(node.body), _lambda(node.orelse)))
        return hook_call("branch", node.test, _site(node.test), *parts)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        if _is_tied(node) or any(generator.is_async for generator in node.generators):
            return self.generic_visit(node)
        # Each level gives a list for one item, so that it can be a turn of a loop.
        items: ast.expr = ast.copy_location(ast.List([node.elt], ast.Load()), node.elt)
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                items = ast.copy_location(ast.IfExp(test, items, ast.List([], ast.Load())), test)
            own = ast.comprehension(generator.target, ast.Name(_ITEMS, ast.Load()), [], 0)
            parts = ast.copy_location(ast.ListComp(items, [own]), node)
            parts.is_native = True  # type: ignore[attr-defined]
            is_lazy = ast.Constant(
                isinstance(node, ast.GeneratorExp) and generator is node.generators[0]
            )
            arguments = (
                _site(generator.iter, start=node),
                generator.iter,
                _lambda(parts, _ITEMS),
                is_lazy,
            )
            items = _unvisited("each", generator.iter, *arguments)
        return self.visit(items)

    visit_GeneratorExp = visit_ListComp


def _tested(test: ast.expr) -> ast.expr:
    """Return an expression for the truth of a test, which asks each operand only once."""
    if isinstance(test, ast.BoolOp):
        test.values = list(map(_tested, test.values))
        return test
    is_truth = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
    is_flag = isinstance(test, ast.Name) and test.id.startswith(PREFIX)
    return test if is_truth else _unvisited("truth", test, _site(test, is_flag), test)


def _unvisited(name: str, place: ast.expr, *arguments: ast.expr) -> ast.expr:
    """Return the call of a hook whose arguments have yet to be rewritten."""
    call = hook_call(name, place, *arguments)
    call.is_hook = True
    return call


def _is_tied(node: ast.expr) -> bool:
    is_native = hasattr(node, "is_native")
    return is_native or any(isinstance(inner, _TIED_TO_A_SCOPE) for inner in ast.walk(node))


def _site(node: ast.expr, is_guard: bool = False, start: Any = None, kind: str = "") -> ast.expr:
    """Return a constant that will hold the fields of a `Site`. Its lines may `start` earlier."""
    constant: Any = ast.Constant(None)
    lines = (start or node).lineno, node.end_lineno
    constant.fields = *lines, node.col_offset, node.end_col_offset, is_guard, kind
    return constant


def _dead(node: Any) -> ast.expr:
    names: Any = tuple(sorted(node.dead))
    return ast.Constant(names)


def _statement(name: str, place: ast.expr, *arguments: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(hook_call(name, place, *arguments)), place)


def _named(function: ast.FunctionDef) -> ast.expr:
    return ast.Name(function.name, ast.Load())


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(*parameters), body), body)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])

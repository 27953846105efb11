"""Compiles a function of the model again, with its calls and lookups going through `hooks`.

    int(n * rate)      becomes   hooks.callee(int)(n * rate)
    gains[n]           becomes   hooks.table(gains)[n]
    f"head_{n}"        becomes   hooks.callee("head_{0:{1}}".format)(n, "")

Only the functions in which a number was lost are treated so, and only while they are analysed or
exported path by path. The model that a file is compared with always runs its own code.
"""

from __future__ import annotations

import ast
import gc
import linecache
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from onnxport.building.model.source_files import is_user_code
from onnxport.following import hooks

_HOOKS = "__onnxport_hooks__"
"""The constant that stands for `hooks` until the code is compiled. No namespace is touched."""


Transform = Callable[[ast.AST, str], ast.AST]
"""Takes the tree of a file and its name, and returns a tree that calls hooks."""


def _add_hooks(tree: ast.AST, file: str) -> ast.AST:
    return AddHooks().visit(tree)


class Instrumented:
    """The functions that run with hooks. There are more of them as more numbers get lost."""

    def __init__(self, transform: Transform = _add_hooks, module: ModuleType = hooks) -> None:
        self._transform, self._module = transform, module
        self._seen: set[CodeType] = set()
        self._functions: list[tuple[FunctionType, CodeType]] = []

    def __len__(self) -> int:
        return len(self._functions)

    @property
    def first_lines(self) -> list[tuple[str, int]]:
        return [(code.co_filename, code.co_firstlineno) for _, code in self._functions]

    def add(self, codes: Iterable[CodeType], among: Iterable[object] | None = None) -> bool:
        """Instrument the functions that have these codes, and return whether any is new.

        A caller that has found those functions gives them as `among`, which spares a search.
        """
        # Each `isinstance` in a hook would call this method, and so that hook again.
        codes = (code for code in codes if code.co_name != "__getattribute__")
        new = {code for code in codes if _hooks_of(code) is None} - self._seen
        forms = {code: form for code in new if (form := self._with_hooks(code))}
        self._seen |= new | set(forms.values())
        before = len(self)
        if among is None:
            among = gc.get_referrers(*forms) if forms else ()
        for holder in among:
            if type(holder) is FunctionType and holder.__code__ in forms:
                self._functions.append((holder, forms[holder.__code__]))
        return len(self) > before

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as undo:
            for function, code in self._functions:
                # Hooks of any other kind do the work of these as well.
                if _hooks_of(function.__code__) in (None, hooks):
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            yield

    def _with_hooks(self, code: CodeType) -> CodeType | None:
        """Return the instrumented form of a function's code, or None if it has no source."""
        file, key = code.co_filename, attrgetter("co_name", "co_firstlineno", "co_freevars")
        compiled = _compiled(file, "".join(linecache.getlines(file)), self._transform, self._module)
        same = [other for other in compiled if key(other) == key(code)]
        # Several lambdas may share a line.
        positions = set(code.co_positions())
        return max(same, key=lambda other: len(positions & set(other.co_positions())), default=None)


def running_code(frames: list[FrameType]) -> list[CodeType]:
    """Return the code of the innermost frame, and of the running functions that define it."""
    codes = [frame.f_code for frame in frames[:1]]
    for frame in frames[1:]:
        if any(constant is codes[-1] for constant in frame.f_code.co_consts):
            codes.append(frame.f_code)
    return codes


@contextmanager
def collecting_calls() -> Iterator[set[CodeType]]:
    """Yield a set that gets the code of each of the user's functions that is called."""
    codes: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and is_user_code(frame.f_code.co_filename):
            codes.add(frame.f_code)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield codes
    finally:
        sys.setprofile(before if callable(before) else None)


@lru_cache(maxsize=32)
def _compiled(file: str, source: str, transform: Transform, module: ModuleType) -> list[CodeType]:
    """Compile the whole file, so that each function keeps its closure and its class."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree: Any = ast.fix_missing_locations(transform(ast.parse(source), file))
            code = compile(tree, file, "exec", dont_inherit=True)
            return list(nested_codes(_linked(module, code)))
    except (SyntaxError, ValueError):
        return []


def _linked(module: ModuleType, value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.replace(co_consts=tuple(_linked(module, own) for own in value.co_consts))
    return module if isinstance(value, str) and value == _HOOKS else value


def _hooks_of(code: CodeType) -> ModuleType | None:
    return next((value for value in code.co_consts if isinstance(value, ModuleType)), None)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


class AddHooks(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        function = node.func
        if isinstance(function, ast.Attribute) and function.end_lineno != node.lineno:
            # Python puts the call of a method on the line of its name.
            node.lineno = function.end_lineno or node.lineno
            node.col_offset = (function.end_col_offset or 0) - len(function.attr)
        node.func = _hook("callee", function)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Del) and not isinstance(node.slice, ast.Constant):
            node.value = _hook("table", node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ops[-1], ast.In | ast.NotIn):
            node.comparators[-1] = _hook("table", node.comparators[-1])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_template = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        if is_template and isinstance(node.op, ast.Mod):
            return _method_call(node, node.left, "__mod__", [node.right])
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        self.generic_visit(node)
        template, values = "", list[ast.expr]()
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
                template += f"{{{len(values)}{conversion}:{{{len(values) + 1}}}}}"
                values += [part.value, part.format_spec or ast.Constant("")]
            elif isinstance(part, ast.Constant):
                template += str(part.value).replace("{", "{{").replace("}", "}}")
        return _method_call(node, ast.Constant(template), "format", values)


def hook_call(name: str, place: ast.AST, *arguments: ast.expr) -> Any:
    function = ast.Attribute(ast.Constant(_HOOKS), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _hook(name: str, value: ast.expr) -> Any:
    return hook_call(name, value, value)


def _method_call(place: ast.expr, owner: ast.expr, name: str, args: list[ast.expr]) -> ast.AST:
    method = ast.copy_location(ast.Attribute(owner, name, ast.Load()), place)
    return ast.copy_location(ast.Call(_hook("callee", method), args, []), place)

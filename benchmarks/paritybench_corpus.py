"""Lists and loads the cases of a ParityBench checkout, with stand-ins for what they import."""

from __future__ import annotations

import ast
import builtins
import importlib
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

REAL_PACKAGES = {"torch", "torchvision", "numpy", "scipy", *sys.stdlib_module_names}
"""Any other package gets a stand-in even if it is installed, so a seed gives the same sample."""
COMMON_IMPORT_FILES = 40


@dataclass(frozen=True)
class Entry:
    """One row of the `TESTCASES` list of a generated file."""

    path: Path
    index: int
    class_name: str

    @property
    def name(self) -> str:
        return f"{self.path.stem.removeprefix('test_')}:{self.class_name}"


def entries(checkout: Path) -> dict[str, Entry]:
    """Every case by name. It reads the files and runs none of them."""
    found = []
    for path in sorted(checkout.resolve().glob("generated/test_*.py")):
        table = path.read_text("utf-8").partition("\nTESTCASES = [")[2]
        names = re.findall(r"^    \((\w+),", table, re.MULTILINE)
        found += [Entry(path, index, name) for index, name in enumerate(names)]
    return {entry.name: entry for entry in found}


def import_common_packages(paths: Iterable[Path]) -> None:
    """Import what many files need, so that their forks find it loaded."""
    counts: Counter[str] = Counter()
    for path in paths:
        counts.update(set(re.findall(r"\n(?:import|from) ([\w.]+)", path.read_text("utf-8"))))
    for name, count in counts.items():
        if count >= COMMON_IMPORT_FILES and name.partition(".")[0] in REAL_PACKAGES:
            with suppress(ImportError):
                importlib.import_module(name)


def load(entry: Entry) -> tuple[Any, Any, Any]:
    """The class, and the functions that give the arguments of its constructor and of `forward`.

    This runs the corpus's code. A file joins all the sources of one project, so a statement that
    fails is skipped: it rarely has to do with the case.
    """
    module = sys.modules[entry.path.stem] = ModuleType(entry.path.stem)
    scope = vars(module)
    scope.update(__file__=str(entry.path), __builtins__=vars(builtins) | {"__import__": _import})
    for statement in ast.parse(entry.path.read_text("utf-8")).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="TESTCASES")], value=ast.List(elts=rows)):
                row = ast.Expression(rows[entry.index])
                return eval(compile(row, entry.path, "eval"), scope)[:3]
        with suppress(Exception):
            code = compile(ast.Module([statement], []), entry.path, "exec", dont_inherit=True)
            exec(code, scope)
    raise LookupError(f"{entry.path.name} has no TESTCASES")


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level=0) -> Any:
    """Only the corpus imports through this, so torch never takes a stand-in for a real package."""
    if name == "_paritybench_helpers":
        return _HELPERS
    if name.partition(".")[0] in REAL_PACKAGES:
        with suppress(ImportError):
            return builtins.__import__(name, globals, locals, fromlist, level)
        if "." in name and not fromlist:
            raise ImportError(f"A stand-in for {name} would hide its parent package.")
    return _Absent()


class _Absent:
    """Stands for a package and all that is in it. A module that computes with it fails to run."""

    def __getattr__(self, name: str) -> _Absent:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> _Absent:
        return self

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return ()


class _Settings(dict):
    """A project's configuration object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _any_layer(in_features: Any = None, out_features: Any = None, *_: Any, **options: Any) -> Any:
    """What the corpus passes where a constructor wants a layer, or a class of layers."""
    if in_features and out_features:
        return nn.Linear(in_features, out_features, **options)
    activation = nn.ReLU()
    activation.expansion = 1  # ResNets read this from their blocks.
    return activation


def _join_functionals() -> None:
    """A joined file can import both of these as `F`, so each gets the names that it lacks."""
    for source, target in ((torch.functional, nn.functional), (nn.functional, torch.functional)):
        for name, value in list(vars(source).items()):
            if name[0].islower():
                vars(target).setdefault(name, value)


_HELPERS = SimpleNamespace(
    _mock_config=_Settings,
    _mock_layer=_any_layer,
    patch_functional=_join_functionals,
    _paritybench_base=object,
    _fails_compile=_Absent(),
)

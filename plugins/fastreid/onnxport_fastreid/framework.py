"""Finds FastReID, which upstream does not package, and makes it importable on today's Python."""

from __future__ import annotations

import collections
import collections.abc
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxport
from onnxport import InputError

_HOW_TO_GET = (
    "Run: pip install --no-deps fastreid==1.4.0\n"
    "Or clone https://github.com/JDAI-CV/fast-reid and pass --checkout DIR."
)


def import_fastreid(checkout: Path | None, config_file: Path) -> None:
    """A checkout comes before an installed copy, since people edit theirs."""
    if checkout and not _is_checkout(checkout):
        raise InputError(f"--checkout {checkout} has no fastreid/modeling folder.", _HOW_TO_GET)
    candidates = [*config_file.resolve().parents, Path.cwd(), *Path.cwd().parents]
    found = checkout or next(filter(_is_checkout, candidates), None)
    if found:
        onnxport.import_code(found / "fastreid")
        if root() != found.resolve():
            raise InputError(
                f"FastReID is already imported from {root()}, so {found} cannot be used.",
                "Export in a new process.",
            )
    elif importlib.util.find_spec("fastreid") is None:
        raise InputError("FastReID is not installed, and no checkout was found.", _HOW_TO_GET)
    with old_collections(), _without_old_torchvision():
        onnxport.import_code("fastreid.modeling")
    _forget_stale_registrations()


def root() -> Path:
    """The folder that holds the `fastreid` package."""
    return Path(next(iter(sys.modules["fastreid"].__path__))).resolve().parent


def _is_checkout(folder: Path) -> bool:
    return (folder / "fastreid" / "modeling").is_dir()


@contextmanager
def old_collections() -> Iterator[None]:
    """Parts of FastReID import `collections.Mapping`, which Python 3.10 removed."""
    names = vars(collections)
    was_there = "Mapping" in names
    names.setdefault("Mapping", collections.abc.Mapping)
    try:
        yield
    finally:
        if not was_there:
            del names["Mapping"]


@contextmanager
def _without_old_torchvision() -> Iterator[None]:
    """FastReID tries a module that torchvision 0.11 removed. Fail at once, to save a second."""
    name = "torchvision.models.utils"
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


def _forget_stale_registrations() -> None:
    """A project is imported anew for each run, and a registry refuses a name twice."""
    from fastreid.utils.registry import Registry

    modules = [module for name, module in sys.modules.items() if name.startswith("fastreid.")]
    values = [value for module in modules for value in vars(module).values()]
    for registry in [value for value in values if isinstance(value, Registry)]:
        entries = registry._obj_map.items()
        registry._obj_map = {name: item for name, item in entries if item.__module__ in sys.modules}

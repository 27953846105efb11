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
    above = [*config_file.resolve().parents, Path.cwd(), *Path.cwd().parents]
    found = checkout or next(filter(_is_checkout, above), None)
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
    """FastReID tries a module that torchvision dropped in 0.11, which costs a second to learn."""
    sys.modules[name := "torchvision.models.utils"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


def _forget_stale_registrations() -> None:
    """A project is imported anew for each run, and a registry refuses a name twice."""
    from fastreid.utils.registry import Registry

    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("fastreid.") else ():
            if isinstance(value, Registry):
                entries = value._obj_map.items()
                value._obj_map = {k: v for k, v in entries if v.__module__ in sys.modules}

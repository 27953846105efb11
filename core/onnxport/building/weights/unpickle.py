"""Loads a torch checkpoint without running code from it.

torch's own restricted unpickler does the reading. What training leaves beside the weights is
mapped to inert stand-ins, so the real classes are never imported or called.
"""

from __future__ import annotations

import collections
import pickle
import re
import sys
import zipfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from onnxport.errors import InputError


class Skipped:
    """Takes the place of an object that has nothing to do with the weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


class _AsMapping:
    def __new__(cls, *args: Any) -> Any:
        return collections.OrderedDict()


class _AsList:
    def __new__(cls, *args: Any) -> Any:
        return []


_STAND_INS: dict[type, tuple[str, ...]] = {
    _AsMapping: (
        "*.defaultdict",
        "*.dict",
        "*.CfgNode",
        "*.ConfigDict",
        "*.Att*Dict",
        "*.EasyDict",
    ),
    _AsList: ("collections.deque", "builtins.list"),
    Skipped: (
        *("*Namespace", "*Buffer", "*Meter", "pathlib.*", "datetime.*", "omegaconf.*", "typing.*"),
        *("numpy.random.*", "torch.optim.*", "builtins.getattr", "functools.partial"),
        *(f"builtins.{name}" for name in ("int", "float", "str", "bool", "tuple", "object")),
        *(f"builtins.{name}" for name in ("range", "slice", "frozenset", "long", "unicode")),
    ),
}
_NUMPY_FUNCTIONS = {
    "_reconstruct": np.empty(0).__reduce__()[0],
    "scalar": np.int8(0).__reduce__()[0],
}
_NUMPY_TYPES: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdgFDSUO"},
]
_LAYER_FUNCTIONS = ("torch.nn.functional", "torch._C._nn")
TRUST = "If you trust its author, pass --trust-pickle, which lets the file run code."


def load(path: Path, trusted: bool, code: Sequence[ModuleType]) -> Any:
    """`code` holds the user's modules, whose model classes the file may use."""
    options: dict[str, Any] = {"map_location": "cpu", "mmap": _can_be_mapped(path)}
    if trusted:
        return torch.load(path, weights_only=False, pickle_module=_finding_in(code), **options)
    allowed: dict[str, Any] = {}
    while True:
        stand_ins = [(value, name) for name, value in allowed.items()]
        try:
            with torch.serialization.safe_globals([*_NUMPY_TYPES, *stand_ins]):
                return torch.load(path, weights_only=True, **options)
        except pickle.UnpicklingError as error:
            if "not in the zipfile format" in str(error):
                raise InputError(
                    f"{path} is in torch's old format, which torch {torch.__version__} can no "
                    "longer load safely.",
                    f"Load and save it once with torch 2.14 or older. {TRUST}",
                ) from error
            wanted = re.search(r"GLOBAL (\S+) ", str(error))
            name = wanted and (wanted[1] if "." in wanted[1] else f"builtins.{wanted[1]}")
            if not name or name in allowed:
                reason = re.search(r"error:\s*(.+)", str(error))
                raise InputError(
                    f"{path} cannot be loaded safely: {reason[1] if reason else 'unknown format'}",
                    f"Save its state_dict() with torch.save and default settings. {TRUST}",
                ) from error
            allowed[name] = _resolve(path, name, code)


def _can_be_mapped(path: Path) -> bool:
    """torch would take the bytes of a compressed member for the weights."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _resolve(path: Path, full: str, code: Sequence[ModuleType]) -> Any:
    home, _, name = full.rpartition(".")
    if home in ("numpy.core.multiarray", "numpy._core.multiarray") and name in _NUMPY_FUNCTIONS:
        return _NUMPY_FUNCTIONS[name]
    if (found := _model_part(home, name, code)) is not None:
        return found
    for stand_in, patterns in _STAND_INS.items():
        if any(fnmatchcase(full, pattern) for pattern in patterns):
            return stand_in
    raise InputError(
        f"{path} needs {full} to load, and that could run code.",
        f"If it is a class of your model, name the file that defines it. {TRUST}",
    )


def _model_part(home: str, name: str, code: Sequence[ModuleType]) -> Any:
    """A layer of torch or of the user's code. Nothing is imported on the file's say-so."""
    found = getattr(sys.modules.get(home), "__dict__", {}).get(name)
    if home in _LAYER_FUNCTIONS and name in vars(nn.functional) and not name.startswith("_"):
        return found if getattr(found, "__module__", None) in _LAYER_FUNCTIONS else None
    if _is_layer(found) and found.__module__.startswith("torch.nn.modules."):
        return found
    for module in code:
        folder = Path(module.__file__ or "").parent
        for candidate in (found, vars(module).get(name)):
            source = getattr(sys.modules.get(getattr(candidate, "__module__", "")), "__file__", "")
            if _is_layer(candidate) and source and Path(source).is_relative_to(folder):
                return candidate
    return None


def _is_layer(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _finding_in(code: Sequence[ModuleType]) -> Any:
    """A pickle module that finds `__main__.Net` in the user's file."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                for candidate in code:
                    if hasattr(candidate, name):
                        return getattr(candidate, name)
                raise

    module = ModuleType("pickle")
    vars(module).update(load=pickle.load, Unpickler=Unpickler)
    return module

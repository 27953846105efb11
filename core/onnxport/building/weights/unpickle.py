"""Loads a torch checkpoint without running code from it.

torch's own restricted unpickler does the reading. What training leaves beside the weights is
mapped to inert stand-ins, so the real classes are never imported or called.
"""

from __future__ import annotations

import collections
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from onnxport._support import context
from onnxport._torch.archives import restricted_unpickler_is_flawed
from onnxport._torch.layers import FUNCTIONAL_MODULES
from onnxport.building.weights import restoring
from onnxport.building.weights.checkpoint import FindClass
from onnxport.errors import InputError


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
    restoring.NotNeeded: (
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
TRUST = "If you trust its author, pass --trust-pickle, which lets the file run code."
FLAWED_UNPICKLER = (
    "Before torch 2.10, a crafted checkpoint can get past the guard on pickles (CVE-2026-24747). "
    "For a file that you do not trust, use a newer torch or safetensors."
)


def load(
    source: Path | IO[bytes],
    path: Path,
    trusted: bool,
    code: Sequence[ModuleType],
    find_class: FindClass | None = None,
) -> Any:
    """Read a stream, or map a file if `source` is a path.

    `path` names the checkpoint in errors. `code` holds the user's modules, whose model classes
    the file may use. `find_class` gives those of a framework, as in `read_checkpoint`.
    """
    if trusted:
        pickle_module = _pickle_module_for(code, find_class)
        return _torch_load(source, weights_only=False, pickle_module=pickle_module)
    if find_class:
        restorer = restoring.Restorer(partial(could_run_code, path))
        resolve = partial(_resolve_for_framework, path, find_class, restorer)
        contents = load_restricted(source, path, resolve, TRUST)
        restorer.restore()
        return contents
    fix = f"Save its state_dict() with torch.save and default settings. {TRUST}"
    return load_restricted(source, path, lambda name: _resolve(path, name, code), fix)


def _torch_load(source: Path | IO[bytes], **options: Any) -> Any:
    if not isinstance(source, Path):
        source.seek(0)
    return torch.load(source, map_location="cpu", mmap=isinstance(source, Path), **options)


def load_restricted(
    source: Path | IO[bytes], path: Path, resolve: Callable[[str], Any], fix: str
) -> Any:
    """Load a checkpoint with torch's restricted unpickler.

    `resolve` gives what stands for a name that torch does not allow, or raises.
    """
    if restricted_unpickler_is_flawed():
        context.notice(FLAWED_UNPICKLER)
    # torch stops at the first name that it does not allow. If the names cannot be listed
    # beforehand, each attempt resolves one more.
    allowed = {name: resolve(name) for name in _names_to_resolve(source)}
    while True:
        stand_ins = [(value, name) for name, value in allowed.items()]
        try:
            with torch.serialization.safe_globals([*_NUMPY_TYPES, *stand_ins]):
                return _torch_load(source, weights_only=True)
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
                    fix,
                ) from error
            allowed[name] = resolve(name)


def _names_to_resolve(source: Path | IO[bytes]) -> list[str]:
    """List the names that torch does not allow by itself. Its old format cannot be listed."""
    if not isinstance(source, Path):
        source.seek(0)
    with (
        suppress(ValueError, pickle.UnpicklingError),
        torch.serialization.safe_globals(_NUMPY_TYPES),
    ):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source))
    return []


def could_run_code(path: Path, name: str, advice: str = "") -> InputError:
    return InputError(
        f"{path} needs {name} to load, and that could run code.", f"{advice} {TRUST}".strip()
    )


def numpy_function(qualified_name: str) -> Any:
    """Return one of the functions that rebuild NumPy's arrays and scalars, or None."""
    module_name, _, name = qualified_name.rpartition(".")
    is_numpy = module_name in ("numpy.core.multiarray", "numpy._core.multiarray")
    return _NUMPY_FUNCTIONS.get(name) if is_numpy else None


def _resolve(path: Path, qualified_name: str, code: Sequence[ModuleType]) -> Any:
    if found := _find_layer(qualified_name, code) or _find_inert(qualified_name):
        return found
    raise could_run_code(
        path, qualified_name, "If it is a class of your model, name the file that defines it."
    )


def _resolve_for_framework(
    path: Path, find_class: FindClass, restorer: restoring.Restorer, qualified_name: str
) -> Any:
    if qualified_name == "builtins.getattr":
        return restoring.member
    found = find_class(qualified_name) or _find_layer(qualified_name, ())
    if found is object:
        return restoring.NotNeeded
    if isinstance(found, type):
        return restorer.stand_in_for(found)
    if found := found or _find_inert(qualified_name):
        return found
    raise could_run_code(path, qualified_name)


def _find_inert(qualified_name: str) -> Any:
    """Find a function that rebuilds NumPy's values, or a stand-in for what training leaves."""
    for stand_in, patterns in _STAND_INS.items():
        if any(fnmatchcase(qualified_name, pattern) for pattern in patterns):
            return stand_in
    return numpy_function(qualified_name)


def _find_layer(qualified_name: str, code: Sequence[ModuleType]) -> Any:
    """Find a layer of torch or of the user's code. No module is imported, since that runs code."""
    module_name, _, name = qualified_name.rpartition(".")
    found = _already_imported(module_name, name)
    if (
        module_name in FUNCTIONAL_MODULES
        and name in vars(nn.functional)
        and not name.startswith("_")
    ):
        return found if getattr(found, "__module__", None) in FUNCTIONAL_MODULES else None
    if _is_layer(found) and found.__module__.startswith("torch.nn.modules."):
        return found
    return find_in_code(qualified_name, code, _is_layer)


def _already_imported(module_name: str, name: str) -> Any:
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(name)


def find_in_code(
    qualified_name: str, code: Sequence[ModuleType], is_allowed: Callable[[Any], bool]
) -> Any:
    """Return a class that is defined in the folder of one of these modules, or None."""
    module_name, _, name = qualified_name.rpartition(".")
    found = _already_imported(module_name, name)
    for module in code:
        folder = Path(module.__file__ or "").parent
        for candidate in (found, vars(module).get(name)):
            source = getattr(sys.modules.get(getattr(candidate, "__module__", "")), "__file__", "")
            if is_allowed(candidate) and source and Path(source).is_relative_to(folder):
                return candidate
    return None


def _is_layer(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _pickle_module_for(code: Sequence[ModuleType], find_moved: FindClass | None) -> Any:
    """Return a pickle module that finds `__main__.Net` in the user's file, and moved classes."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                for candidate in code:
                    if hasattr(candidate, name):
                        return getattr(candidate, name)
                if found := find_moved and find_moved(f"{module}.{name}"):
                    return restoring.NotNeeded if found is object else found
                raise

    module = ModuleType("pickle")
    vars(module).update(load=pickle.load, Unpickler=Unpickler)
    return module

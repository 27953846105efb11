"""Whose code a source file is: the user's own, a library's, torch's or ours."""

from __future__ import annotations

import sysconfig
from functools import cache
from pathlib import Path

import numpy
import torch

_CORE = Path(__file__).parents[2]
_TORCH = Path(torch.__file__).parent
_LIBRARIES = (_CORE, _TORCH, Path(numpy.__file__).parent)
_STDLIB = Path(sysconfig.get_path("stdlib"))


@cache
def is_user_code(file: str) -> bool:
    """Return whether a file belongs to the model or its framework, and not to torch or to us."""
    path, is_installed = Path(file), _is_installed(file)
    is_stdlib = file.startswith("<frozen") or (path.is_relative_to(_STDLIB) and not is_installed)
    return not is_stdlib and not any(map(path.is_relative_to, _LIBRARIES))


@cache
def is_own_code(file: str) -> bool:
    """Return whether a file is the user's own, and not of an installed library."""
    return is_user_code(file) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@cache
def is_torch_layer(file: str) -> bool:
    return Path(file).is_relative_to(_TORCH / "nn" / "modules")


@cache
def is_torch_code(file: str) -> bool:
    """Return whether a file is torch's, and not that of a container, which only holds layers."""
    return Path(file).is_relative_to(_TORCH) and Path(file).name != "container.py"


@cache
def is_core_code(file: str) -> bool:
    return Path(file).is_relative_to(_CORE)

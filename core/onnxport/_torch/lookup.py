"""Finds parts of torch that a release may have moved or removed."""

from __future__ import annotations

import pkgutil
from typing import Any

import torch

from onnxport.errors import InputError


def optional(*names: str) -> Any:
    """The first of the `MODULE:ATTRIBUTE` names that this torch has, or None."""
    for name in names:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
    return None


def required(*names: str) -> Any:
    """Like `optional`, for a part that onnxport cannot work without."""
    if (found := optional(*names)) is None:
        raise InputError(
            f"onnxport needs {names[0].replace(':', '.')}, which torch {torch.__version__} lacks.",
            "Install a newer onnxport, or an older torch.",
        )
    return found

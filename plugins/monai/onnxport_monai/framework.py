"""Imports MONAI, also on a torch that is newer than it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch


def import_monai() -> str:
    """Import MONAI and return its version.

    MONAI 1.6 uses two TorchScript decorators that torch 2.16 removed. They matter only when a
    network is scripted, so they are replaced for the import by one that does nothing.
    """
    import torch

    with ExitStack() as stack:
        for name in ("interface", "script"):
            if hasattr(torch, "jit") and not hasattr(torch.jit, name):
                stack.enter_context(patch.object(torch.jit, name, _unchanged, create=True))
        import monai.bundle

    return monai.__version__


def _unchanged(decorated: Any) -> Any:
    return decorated

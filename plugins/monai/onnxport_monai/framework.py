"""Imports MONAI, also on a torch that is newer than it."""

from __future__ import annotations

from contextlib import ExitStack
from unittest.mock import patch


def import_monai() -> str:
    """Its version. MONAI 1.6 decorates with two names that torch 2.16 keeps only in private."""
    import torch

    with ExitStack() as stack:
        for name in ("interface", "script"):
            if not hasattr(torch.jit, name):
                private = getattr(torch.jit._script, name)
                stack.enter_context(patch.object(torch.jit, name, private, create=True))
        import monai.bundle

    return monai.__version__

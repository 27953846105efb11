"""torch's loaders for archives that hold a whole model. Both run code from the archive."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable
from typing import IO, Any
from unittest.mock import patch

import torch

from onnxport.errors import InputError


def restricted_unpickler_is_flawed() -> bool:
    """Whether a crafted file can corrupt memory in spite of `weights_only` (CVE-2026-24747).

    This goes by the version, since trying it would corrupt memory.
    """
    return torch.__version__ < "2.10"


def can_load_torchscript() -> bool:
    return _torchscript_loader() is not None


def load_torchscript(stream: IO[bytes], name: str) -> torch.nn.Module:
    if (load := _torchscript_loader()) is None:
        raise InputError(
            f"{name} is a TorchScript archive, and torch {torch.__version__} can no longer run "
            "one. Its weights can still be read.",
            "Build the model from its class and give this file as --weights, or install an "
            "older torch.",
        )
    return load(stream, map_location="cpu")


def _torchscript_loader() -> Callable[..., torch.nn.Module] | None:
    if not hasattr(torch._C, "import_ir_module_from_buffer"):
        return None
    for module in ("torch.jit._serialization", "torch.jit"):  # 2.16 dropped the public name
        try:
            return importlib.import_module(module).load
        except (ImportError, AttributeError):
            continue
    return None


def load_exported_program(stream: IO[bytes], unpickle: Callable[[IO[bytes]], Any]) -> Any:
    """Call `torch.export.load`, with `unpickle` reading the pickles inside the archive.

    torch reads them with `torch.load(weights_only=False)`, and has no option to change that.
    Replacing that function covers the archive layouts of all versions.
    """
    real_load = torch.load

    def guarded_load(member: IO[bytes], *args: Any, **kwargs: Any) -> Any:
        with patch.object(torch, "load", real_load):
            return unpickle(member)

    with patch.object(torch, "load", guarded_load):
        return torch.export.load(stream)


class TorchScriptUnpickler(pickle._Unpickler):
    """An unpickler for TorchScript's dialect, which passes an enum's value without a tuple.

    Only Python's own implementation of pickle lets a subclass change how a call is made.
    """

    stack: list[Any]

    def _call(self) -> None:
        arguments = self.stack.pop()
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        self.stack[-1] = self.stack[-1](*arguments)

    dispatch = pickle._Unpickler.dispatch | {pickle.REDUCE[0]: _call}  # type: ignore[assignment]

"""Imports onnx-ir without sympy, which takes nineteen twentieths of that import's time.

onnx-ir uses sympy only for arithmetic on symbolic sizes, which no rule does, and nothing else in a
TorchScript export needs it either. So onnx-ir is given a stand-in, which imports the real module
on its first use. If a release of onnx-ir uses more of sympy as it loads, only the saving is lost.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_LISTED_AT_IMPORT = ("Max", "Min", "Mod", "floor", "sqrt")
"""The functions that onnx-ir puts into a table as it loads, and calls only later."""


def import_onnx_ir() -> None:
    """Import onnx-ir quickly. This saves time only before the first plain import of it."""
    stand_in = _DeferredSympy("sympy")
    sys.modules.setdefault("sympy", stand_in)
    try:
        importlib.import_module("onnx_ir")
    finally:
        stand_in.withdraw()


class _DeferredSympy(ModuleType):
    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]

    def __getattr__(self, name: str) -> Any:
        if name in _LISTED_AT_IMPORT and sys.modules.get("sympy") is self:
            return lambda *arguments: getattr(self, name)(*arguments)
        self.withdraw()
        return getattr(importlib.import_module("sympy"), name)

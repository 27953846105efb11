"""Finds what a plugin imports as it loads. This module itself imports nothing heavy."""

from __future__ import annotations

import sys

from onnxport.host import discovery

_HEAVY = {"torch", "onnx", "onnxruntime", "tensorflow", "jax"}


def heavy_imports_of(plugin: str) -> list[str]:
    """Meaningful only in a new process."""
    discovery.load(plugin)
    return sorted(_HEAVY & sys.modules.keys())

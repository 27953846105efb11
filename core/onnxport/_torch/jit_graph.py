"""Reads the graph that the TorchScript exporter hands to a symbolic function."""

from __future__ import annotations

from typing import Any

_KEEPS_SIGN = {"Add", "Mul", "Div", "Mod", "Cast", "Identity", "Concat"}
_PICKS_FROM_FIRST_INPUT = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "ReduceProd"}
_MAX_DEPTH = 16


def is_never_negative(value: Any, depth: int = 0) -> bool:
    """Whether the value is built from sizes and constants in a way that cannot go below zero."""
    node = value.node()
    operator, sources = node.kind().removeprefix("onnx::"), list(node.inputs())
    if operator == "Constant":
        return bool((node.t("value") >= 0).all())
    if operator in ("Shape", "Size"):
        return True
    if operator == "Mod" and not (node.hasAttribute("fmod") and node.i("fmod")):
        sources = sources[1:]
    elif operator in _PICKS_FROM_FIRST_INPUT:
        sources = sources[:1]
    elif operator not in _KEEPS_SIGN:
        return False
    return depth < _MAX_DEPTH and all(is_never_negative(source, depth + 1) for source in sources)


def holds_floats(value: Any) -> bool:
    """False where the dtype is not known."""
    kind = value.type()
    name = kind.scalarType() if kind.kind() == "TensorType" else None
    return name in ("Half", "BFloat16", "Float", "Double") or kind.kind() == "FloatType"

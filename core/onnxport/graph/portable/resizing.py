"""Resizing with antialiasing, which several runtimes take for resizing without it."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto

from onnxport.graph.facts import attributes_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form

_CENTRED = ("half_pixel", "pytorch_half_pixel")


def _antialiased(builder: Builder, node: NodeProto) -> Value | None:
    """An image's rows and columns are each multiplied by a matrix of weights."""
    settings, values = attributes_of(node), builder.tensor(node.input[0])
    is_usual = (
        settings.get("coordinate_transformation_mode", "half_pixel") in _CENTRED
        and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and settings.get("mode") in ("linear", "cubic")
    )
    if not (settings.get("antialias") and is_usual and values.dtype.kind == "f"):
        return None
    if builder.facts.rank(values.name) not in (4, None) or "axes" in settings:
        return None
    scales, sizes = builder.input(2), builder.input(3)
    matrices = []
    for axis in (2, 3):
        old = values.size(axis)
        if sizes:
            new = sizes.sliced(0, axis, axis + 1)
            step = old.to("float32") / new.to("float32")
        else:
            assert scales is not None
            scale = scales.sliced(0, axis, axis + 1)
            new, step = (old.to("float32") * scale).to("int64"), scale.op("Reciprocal")
        matrices.append(_weights(old, new, step, settings).to(values.dtype))
    return matrices[0] @ (values @ matrices[1].transposed(1, 0))


def _weights(old: Value, new: Value, step: Value, settings: dict[str, Any]) -> Value:
    """For each new pixel, how much it takes of each old one. `step` is a new one's width."""
    builder = old.builder
    centres = (builder.counting(new).to("float32").unsqueezed(1) + 0.5) * step
    # The filter widens when the image shrinks, and that is the antialiasing.
    x = (builder.counting(old).to("float32") - centres + 0.5).op("Abs") / step.at_least(1)
    if settings["mode"] == "linear":
        weights = (1 - x).op("Relu")
    else:
        a = settings.get("cubic_coeff_a", -0.75)
        near, far = (x * (a + 2) - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
        weights = near.where(x < 1, far.where(x < 2, 0))
    return weights / weights.summed(1)


AS_PRODUCTS = Form("wrote an antialiased Resize as matrix products", {"Resize": _antialiased})

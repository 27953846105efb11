"""Rules for folding, resizing, pooling and adding images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.graph.builder import Builder, Expr
from onnxport.graph.queries import Facts, attributes_of, constant, has_more_outputs
from onnxport.graph.rules import Rule, each_node

_CENTRED = ("half_pixel", "pytorch_half_pixel")


def _col2im(builder: Builder, node: ir.Node) -> Expr | None:
    """Write torch's `fold` as a transposed convolution whose kernels each hold a single 1."""
    if (given := constant(node.inputs[2])) is None:
        return None
    block, settings = given.tolist(), attributes_of(node)
    columns, image = builder.input(0), builder.input(1)
    axes, taps = len(block), math.prod(block)
    strides, dilations = (settings.get(name, [1] * axes) for name in ("strides", "dilations"))
    before, after = np.reshape(settings.get("pads", [0] * 2 * axes), (2, axes))
    spans = np.multiply(dilations, np.subtract(block, 1)) + 1
    places = (image + builder.constant(before + after - spans)) / builder.constant(strides) + 1
    kernels = builder.constant(np.eye(taps).reshape(taps, 1, *block), columns.dtype)
    added = columns.reshaped(-1, taps, places).op(
        "ConvTranspose", kernels, kernel_shape=block, strides=strides, dilations=dilations
    )
    # The last patch may end up to a stride before the image does.
    whole = added.op("Pad", builder.constant([0] * (axes + 4) + list(strides)))
    start = builder.constant(before)
    cropped = whole.op("Slice", start, start + image, builder.constant(range(2, 2 + axes)))
    return cropped.reshaped(columns.size(0), columns.size(1) / taps, image)


def _is_antialiased(facts: Facts, node: ir.Node) -> bool:
    settings = attributes_of(node)
    is_usual = (
        settings.get("coordinate_transformation_mode", "half_pixel") in _CENTRED
        and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and settings.get("mode") in ("linear", "cubic")
        and "axes" not in settings
    )
    if not (settings.get("antialias") and is_usual):
        return False
    is_float = (facts.dtype(node.inputs[0]) or ir.DataType.FLOAT).numpy().kind == "f"
    return is_float and facts.rank(node.inputs[0]) in (4, None)


def _resize_as_products(builder: Builder, node: ir.Node) -> Expr:
    """Multiply an image's rows and its columns each by a matrix of weights.

    Several runtimes take resizing with antialiasing for resizing without it.
    """
    settings, values = attributes_of(node), builder.input(0)
    scales, sizes = builder.optional_input(2), builder.optional_input(3)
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


def _weights(old: Expr, new: Expr, step: Expr, settings: dict[str, Any]) -> Expr:
    """Return how much each new pixel takes of each old one. `step` is a new one's width."""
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


def _has_ceil_mode(facts: Facts, node: ir.Node) -> bool:
    settings = attributes_of(node)
    is_plain = settings.get("auto_pad", "NOTSET") == "NOTSET" and not has_more_outputs(node)
    return bool(settings.get("ceil_mode")) and is_plain and max(settings.get("dilations", [1])) == 1


def _without_ceil_mode(builder: Builder, node: ir.Node) -> Expr:
    """Pad a pool more at the end, which gives the windows of `ceil_mode` at every size.

    Each runtime treats the last of those windows in its own way.
    """
    settings, values = attributes_of(node), builder.input(0)
    del settings["ceil_mode"]
    kernel = np.array(settings["kernel_shape"])
    before, after = np.reshape(settings.get("pads", [0] * 2 * len(kernel)), (2, -1))
    strides = settings.get("strides", [1] * len(kernel))
    # A window may reach past the padding, but it must start before that.
    end = np.minimum(after + strides - 1, kernel - 1)
    pooled = values.op(node.op_type, **settings | {"pads": [*before.tolist(), *end.tolist()]})
    if not settings.get("count_include_pad"):
        return pooled
    # The stated padding counts towards the mean, and what was added here must not.
    windows = pooled.shape()
    for axis, (width, stride) in enumerate(zip(kernel.tolist(), strides, strict=True)):
        starts = builder.counting(windows.sliced(0, axis + 2, axis + 3)) * stride
        left = values.size(axis + 2) + int(before[axis] + after[axis]) - starts
        share = left.at_most(width).to(values.dtype) / width
        pooled = pooled / share.reshaped(-1, *[1] * (len(kernel) - axis - 1))
    return pooled


def _adds_to_each_channel(facts: Facts, node: ir.Node) -> bool:
    """Tell whether a node adds one computed value for each channel to a whole image."""
    one, other = node.inputs
    is_broadcast = _is_one_pixel(facts, one) != _is_one_pixel(facts, other)
    has_one_rank = facts.rank(one) == facts.rank(other)
    return is_broadcast and has_one_rank and facts.varies(one) and facts.varies(other)


def _is_one_pixel(facts: Facts, value: ir.Value | None) -> bool:
    return set((facts.shape(value) or [])[2:]) == {1}


def _expanded_first(builder: Builder, node: ir.Node) -> Expr:
    """Expand the smaller summand, since a runtime may fuse the broadcast wrongly."""
    pixel, image = builder.input(0), builder.input(1)
    if not _is_one_pixel(builder.facts, pixel.value):
        pixel, image = image, pixel
    return image + pixel.op("Expand", image.shape())


COL2IM_AS_CONVOLUTION = Rule(
    "wrote Col2Im as a transposed convolution", {"Col2Im"}, each_node(_col2im)
)
RESIZE_AS_PRODUCTS = Rule(
    "wrote an antialiased Resize as matrix products",
    {"Resize"},
    each_node(_resize_as_products),
    _is_antialiased,
)
POOL_WITHOUT_CEIL_MODE = Rule(
    "wrote a pool's ceil_mode as padding",
    {"AveragePool", "MaxPool"},
    each_node(_without_ceil_mode),
    _has_ceil_mode,
)
SUMMAND_EXPANDED = Rule(
    "expanded a summand to the image's size",
    {"Add"},
    each_node(_expanded_first),
    _adds_to_each_channel,
)

"""Col2Im, which is torch's `fold`."""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto

from onnxport.graph.facts import attributes_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form


def _col2im(builder: Builder, node: NodeProto) -> Value | None:
    """A transposed convolution whose kernels each hold a single 1 adds the patches up."""
    if (given := builder.facts.constant(node.input[2])) is None:
        return None
    block, settings = given.tolist(), attributes_of(node)
    columns, image = builder.tensor(node.input[0]), builder.tensor(node.input[1])
    axes, taps = len(block), math.prod(block)
    strides, dilations = (settings.get(name, [1] * axes) for name in ("strides", "dilations"))
    before, after = np.reshape(settings.get("pads", [0] * 2 * axes), (2, axes))
    spans = np.multiply(dilations, np.subtract(block, 1)) + 1
    places = (image + builder.numbers(before + after - spans)) / builder.numbers(strides) + 1
    kernels = builder.numbers(np.eye(taps).reshape(taps, 1, *block), columns.dtype)
    added = columns.reshaped(-1, taps, places).op(
        "ConvTranspose", kernels, kernel_shape=block, strides=strides, dilations=dilations
    )
    # The last patch may end up to a stride before the image does.
    whole = added.op("Pad", builder.numbers([0] * (axes + 4) + list(strides)))
    start = builder.numbers(before)
    cropped = whole.op("Slice", start, start + image, builder.numbers(range(2, 2 + axes)))
    return cropped.reshaped(columns.size(0), columns.size(1) / taps, image)


AS_CONVOLUTION = Form("wrote Col2Im as a transposed convolution", {"Col2Im": _col2im})

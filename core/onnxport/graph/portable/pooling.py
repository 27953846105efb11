"""Pooling with `ceil_mode`, whose last window each runtime treats in its own way."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from onnxport.graph.facts import attributes_of
from onnxport.graph.portable.builder import Builder, Value
from onnxport.graph.portable.form import Form


def _without_ceil_mode(builder: Builder, node: NodeProto) -> Value | None:
    """More padding at the end gives the same windows, at every size."""
    settings, values = attributes_of(node), builder.tensor(node.input[0])
    is_plain = settings.get("auto_pad", "NOTSET") == "NOTSET" and not any(node.output[1:])
    if not (settings.pop("ceil_mode", 0) and is_plain) or max(settings.get("dilations", [1])) > 1:
        return None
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


WITHOUT_CEIL_MODE = Form(
    "wrote a pool's ceil_mode as padding",
    dict.fromkeys(("AveragePool", "MaxPool"), _without_ceil_mode),
)

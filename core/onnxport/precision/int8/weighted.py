"""A node with stored weights, seen as the matrix product that it is."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from onnxport.graph.facts import GraphFacts, attributes_of, input_of
from onnxport.spec import Array


@dataclass(frozen=True)
class Weighted:
    node: onnx.NodeProto
    shape: tuple[int, ...]
    """Of the weight."""
    output_axis: int
    """The weight's axis that has an entry for each output channel."""
    groups: int = 1

    @classmethod
    def of(cls, node: onnx.NodeProto, facts: GraphFacts) -> Weighted | None:
        """None unless the node is a convolution or a product whose weights can be quantized."""
        if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return None
        stored = [name for name in node.input[1:] if name]
        is_float = facts.element_type(node.input[1]) == onnx.TensorProto.FLOAT
        if not (is_float and facts.varies(node.input[0]) and all(map(facts.is_stored, stored))):
            return None
        settings = attributes_of(node)
        shape = tuple(size or 0 for size in facts.shape(node.input[1]) or ())
        if 0 in shape:
            return None
        if node.op_type == "Conv":
            return cls(node, shape, 0, settings.get("group", 1))
        if node.op_type == "ConvTranspose":
            # In groups, no axis of its weight has an entry for each output channel.
            return cls(node, shape, 1) if settings.get("group", 1) == 1 else None
        layer = cls(node, shape, 0 if settings.get("transB") else 1)
        is_scaled = (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1)
        if len(shape) != 2 or is_scaled or settings.get("transA"):
            return None
        return layer if not layer.bias or facts.shape(layer.bias) == [layer.outputs] else None

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def channel_axis(self) -> int:
        """Of its input and its output, counted from the end."""
        return 1 - len(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    @property
    def channels(self) -> int:
        """Of its input."""
        return self.shape[1 - self.output_axis] * self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def bias(self) -> str:
        return input_of(self.node, 2)

    def matrices(self, facts: GraphFacts) -> Array:
        """[groups, outputs of a group, input channels of a group times taps]."""
        weight = facts.constant(self.node.input[1])
        assert weight is not None
        rows = np.moveaxis(weight, self.output_axis, 0)
        return rows.reshape(self.groups, self.outputs // self.groups, -1)

    def as_weight(self, matrices: Array) -> Array:
        rows = matrices.reshape(self.outputs, -1, *self.shape[2:])
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.output_axis))

    def per_column(self, per_channel: Array) -> Array:
        """[groups, 1, columns], from one value for each input channel."""
        return np.repeat(per_channel, self.taps).reshape(self.groups, 1, -1)

    def patches(self, values: Array, count: int, rng: np.random.Generator) -> Array | None:
        """Up to `count` of the vectors that the matrices are multiplied with, one in each row."""
        if self.node.op_type == "ConvTranspose" or not values.size:
            return None
        if not self.is_convolution:
            rows = values.reshape(-1, self.channels)
            return rows[rng.choice(len(rows), min(count, len(rows)), replace=False)]
        axes = len(self.shape) - 2
        dilations = attributes_of(self.node).get("dilations", [1] * axes)
        spans = [
            (size - 1) * step + 1 for size, step in zip(self.shape[2:], dilations, strict=True)
        ]
        pads = np.reshape(attributes_of(self.node).get("pads", [0] * 2 * axes), (2, axes))
        # With `auto_pad`, the input alone may be smaller than the kernel.
        pads[1] += np.maximum(spans - pads.sum(0) - values.shape[2:], 0)
        padded = np.pad(values, [(0, 0), (0, 0), *pads.T]) if pads.any() else values
        windows: Any = sliding_window_view(padded, spans, tuple(range(2, 2 + axes)))
        windows = windows[(..., *(slice(None, None, step) for step in dilations))]
        places = (len(values), *windows.shape[2 : 2 + axes])
        total = math.prod(places)
        batch, *spots = np.unravel_index(
            rng.choice(total, min(count, total), replace=False), places
        )
        return windows[(batch, slice(None), *spots)].reshape(len(batch), -1)

"""The weights of a layer, and the integers that they can be held in."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

from onnxport.graph.queries import Facts, attributes_of, constant, input_of, inputs_of, is_stored
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import active
from onnxport.spec import Array


@dataclass(frozen=True)
class Weighted:
    """A node with stored weights, seen as the matrix product that it is."""

    node: ir.Node
    shape: tuple[int, ...]
    """The weight's shape."""
    output_axis: int
    """The weight's axis that has an entry for each output channel."""
    groups: int = 1

    @classmethod
    def of(cls, node: ir.Node, facts: Facts) -> Weighted | None:
        """Describe a convolution or a product. Return None unless its weights can be quantized."""
        if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return None
        data, *weights = inputs_of(node)
        is_float = facts.dtype(weights[0]) == ir.DataType.FLOAT
        if not (is_float and facts.varies(data) and all(map(is_stored, weights))):
            return None
        settings = attributes_of(node)
        shape = tuple(size or 0 for size in facts.shape(weights[0]) or ())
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
        return layer if layer.bias is None or facts.shape(layer.bias) == [layer.outputs] else None

    @property
    def input(self) -> ir.Value:
        return inputs_of(self.node)[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def channel_axis(self) -> int:
        """The axis of channels in its input and its output, counted from the end."""
        return 1 - len(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    @property
    def channels(self) -> int:
        """The number of channels in its input."""
        return self.shape[1 - self.output_axis] * self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def bias(self) -> ir.Value | None:
        return input_of(self.node, 2)

    def matrices(self) -> Array:
        """Read the weight as [groups, outputs of a group, its input channels times taps]."""
        weight = constant(self.node.inputs[1])
        assert weight is not None
        rows = np.moveaxis(weight, self.output_axis, 0)
        return rows.reshape(self.groups, self.outputs // self.groups, -1)

    def biases(self) -> Array:
        stored = constant(self.bias)
        return np.zeros(self.outputs, np.float32) if stored is None else stored

    def as_weight(self, matrices: Array) -> Array:
        rows = matrices.reshape(self.outputs, -1, *self.shape[2:])
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.output_axis))

    def per_column(self, per_channel: Array) -> Array:
        """Spread one value for each input channel over [groups, 1, columns]."""
        return np.repeat(per_channel, self.taps).reshape(self.groups, 1, -1)

    def patches(self, values: Array, count: int, rng: np.random.Generator) -> Array | None:
        """Pick up to `count` of the vectors that the matrices are multiplied with, as rows."""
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


@dataclass(frozen=True)
class WeightKind:
    label: str
    dtype: type[np.int8 | np.uint8]
    largest: int
    zero: int = 0


SIGNED = WeightKind("signed weights", np.int8, 127)
SEVEN_BITS = WeightKind("7-bit weights", np.int8, 63)
UNSIGNED = WeightKind("unsigned weights", np.uint8, 127, zero=128)


def kinds_to_try(symmetric: bool) -> list[WeightKind]:
    """Return the kinds of weights that are worth a trial on this CPU, the fastest first.

    On x86 without VNNI, int8 kernels add pairs of products in 16 bits, which can saturate with
    signed weights. 7-bit or unsigned weights avoid that, and elsewhere have nothing to offer.
    """
    if not _saturates():
        return [SIGNED]
    return [SIGNED, SEVEN_BITS] if symmetric else [SIGNED, SEVEN_BITS, UNSIGNED]


@functools.cache
def _saturates() -> bool:
    inputs, weights = np.full((16, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, inputs.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, inputs.shape)],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    with active(OnnxRuntime(threads=1, is_isolated=False), model.SerializeToString()) as runtime:
        return bool((runtime.infer([inputs])[0] != 16 * 255 * 127).any())

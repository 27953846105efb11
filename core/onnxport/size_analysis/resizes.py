"""Compares a Resize node alone with `F.interpolate`, and gives an exact form for one that differs.

Both compute in float32 which pixel is nearest, but torch multiplies by `input / output` and the
runtime divides by `output / input`. And torch computes the output's size from a scale factor in
float64. So they disagree at scattered sizes.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch.nn import functional

from onnxport.graph.node_writer import NodeWriter
from onnxport.runtimes.protocol import InferenceFailed
from onnxport.size_analysis.arithmetic import as_written
from onnxport.size_analysis.fragments import Fragment
from onnxport.size_analysis.walker import UNKNOWN, Tensors
from onnxport.spec import Array

OLDEST_OPSET = 11
"""Before it, Resize has another definition, and there is no Range for an exact form."""
_SCALES, _SIZES = 2, 3
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
ALLOWED_SHIFT = 0.01
"""In pixels. Interpolation between pixels moves this little from rounding alone."""


@dataclass(frozen=True)
class Resize:
    """A Resize node, read as the call of `F.interpolate` that it came from."""

    node: onnx.NodeProto
    rank: int
    factors: tuple[float, ...] | None
    """For each axis, the scale factor as the model wrote it. None if it gave the output's size."""

    @classmethod
    def read(
        cls, node: onnx.NodeProto, tensors: Tensors, python_floats: Collection[float]
    ) -> Resize | None:
        """None if no call of torch's gives such a node, or its rank is not known."""
        settings = _settings(node)
        if node.op_type != "Resize" or "axes" in settings:
            return None
        if _mode(node) == "nearest" and settings.get("nearest_mode") != "floor":
            return None
        if _takes_sizes(node):
            rank = tensors[node.input[_SIZES]].count or len(tensors[node.input[0]].shape or ())
            return cls(node, rank, None) if rank in _LINEAR_MODES else None
        scales = tensors[node.input[_SCALES]].value
        if scales is None or len(scales) not in _LINEAR_MODES or (scales[:2] != 1).any():
            return None
        return cls(node, len(scales), tuple(as_written(s, python_floats) for s in scales.tolist()))

    @property
    def is_always_exact(self) -> bool:
        """Dividing by a power of two never rounds, and nor does a size times a whole number."""
        if self.factors is None:
            return False
        if _mode(self.node) == "nearest":
            return all(math.log2(factor).is_integer() and factor >= 1 for factor in self.factors)
        return all(factor.is_integer() for factor in self.factors)

    @property
    def axes(self) -> list[int]:
        return [a for a in range(2, self.rank) if self.factors is None or self.factors[a] != 1]

    def lengths(self, tensors: Tensors) -> list[tuple[int, int, int]] | None:
        """Each resized axis with its length before and after, or None if those are not known."""
        shape = tensors[self.node.input[0]].shape or (None,) * self.rank
        sizes = UNKNOWN.value if self.factors else tensors[self.node.input[_SIZES]].value
        found = []
        for axis in self.axes:
            if (before := shape[axis]) is None:
                return None
            if self.factors:
                found.append((axis, before, math.floor(before * self.factors[axis])))
            elif sizes is not None:
                found.append((axis, before, int(sizes[axis])))
            else:
                return None
        return found

    def exact_nodes(self) -> list[onnx.NodeProto]:
        writer = NodeWriter(f"{self.node.output[0]}/exact")
        if _mode(self.node) == "nearest":
            self.write_gathers(writer)
        else:
            self._write_interpolation(writer)
        return writer.ending_in(self.node.output[0])

    def write_gathers(self, writer: NodeWriter) -> None:
        """Compute the index of each nearest pixel with torch's own steps."""
        add, image = writer.add, self.node.input[0]
        shape = add("Shape", image)
        sizes = self._scaled_sizes(writer, shape) if self.factors else self.node.input[_SIZES]
        for axis in self.axes:
            index = writer.constant(axis)
            before, count = (
                writer.cast(add("Gather", shape, index), np.float32),
                add("Gather", sizes, index),
            )
            if self.factors:
                step = writer.constant(1 / self.factors[axis], np.float32)
            else:
                step = add("Div", before, writer.cast(count, np.float32))
            targets = add("Range", writer.constant(0), count, writer.constant(1))
            sources = add("Mul", writer.cast(targets, np.float32), step)
            sources = add("Min", sources, add("Sub", before, writer.constant(1, np.float32)))
            image = add("Gather", image, writer.cast(sources, np.int64), axis=axis)

    def _write_interpolation(self, writer: NodeWriter) -> None:
        assert self.factors is not None
        add, image, settings = writer.add, self.node.input[0], _settings(self.node)
        shape, nothing = add("Shape", image), writer.constant([], np.float32)
        sizes = self._scaled_sizes(writer, shape)
        if _aligns_corners(self.node):
            # Then torch uses the factors for nothing but the output's size.
            add("Resize", image, nothing, nothing, sizes, **settings)
            return
        # Rounded up, the factors never give too few pixels. One too many is cut off.
        rounded = np.array(self.factors, np.float32)
        larger = np.nextafter(rounded, np.float32(np.inf))
        scales = writer.constant(np.where(rounded < self.factors, larger, rounded), np.float32)
        if any(1 < factor < 2 for factor in self.factors) and _mode(self.node) == "linear":
            # torch copies an axis that is too short to gain a pixel.
            ones = writer.constant([1] * self.rank, np.float32)
            scales = add("Where", add("Equal", sizes, shape), ones, scales)
        resized = add("Resize", image, nothing, scales, **settings)
        add("Slice", resized, writer.constant([0] * self.rank), sizes)

    def _scaled_sizes(self, writer: NodeWriter, shape: str) -> str:
        factors = writer.constant(self.factors, np.float64)
        return writer.cast(writer.add("Mul", writer.cast(shape, np.float64), factors), np.int64)


class AxisTrial:
    """Runs one axis of a Resize, as exported and in its exact form, on pixels that are numbered."""

    def __init__(self, resize: Resize, axis: int, opset: int) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(resize.node)
        factors = resize.factors and tuple(
            factor if index == axis else 1.0 for index, factor in enumerate(resize.factors)
        )
        self._constants = NodeWriter("constant")
        nothing = self._constants.constant([], np.float32)
        last = [self._constants.constant(factors, np.float32)] if factors else [nothing, "sizes"]
        del node.input[:]
        node.input.extend(["image", nothing, *last])
        self._resize, self._axis = replace(resize, node=node, factors=factors), axis
        self._opset = opset
        self._verdicts: dict[tuple[int, int, bool], bool] = {}

    def agrees(self, before: int, after: int, exact: bool) -> bool:
        key = before, after, exact
        if key not in self._verdicts:
            # torch refuses an empty axis, so that is no size of the model.
            self._verdicts[key] = min(before, after) < 1 or self._agrees(before, after, exact)
        return self._verdicts[key]

    def case(self, before: int, after: int) -> tuple[list[Array], Array]:
        """The image and the sizes, and what torch makes of them."""
        image = np.arange(before, dtype=np.float32).reshape(self._shape(before))
        return [image, np.array(self._shape(after), np.int64)], self._in_torch(image, after)

    def as_model(self) -> onnx.ModelProto:
        """The node as exported. It takes the sizes only if it has no factors."""
        node, rank, value = self._resize.node, self._resize.rank, helper.make_tensor_value_info
        shape = [None if axis == self._axis else 1 for axis in range(rank)]
        inputs = [value("image", onnx.TensorProto.FLOAT, shape)]
        inputs += [] if self._resize.factors else [value("sizes", onnx.TensorProto.INT64, [rank])]
        output = value(node.output[0], onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph([*self._constants.nodes, node], "resize", inputs, [output])
        return helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", self._opset)]
        )

    def _agrees(self, before: int, after: int, exact: bool) -> bool:
        inputs, expected = self.case(before, after)
        try:
            fragment = self._exact if exact else self._exported
            actual = fragment.run(inputs)[0]
        except InferenceFailed:
            return False
        rounding = 0 if _mode(self._resize.node) == "nearest" else 1e-6 * before
        return actual.shape == expected.shape and bool(
            np.abs(actual - expected).max() < ALLOWED_SHIFT + rounding
        )

    def _shape(self, length: int) -> list[int]:
        return [length if axis == self._axis else 1 for axis in range(self._resize.rank)]

    def _in_torch(self, image: Array, after: int) -> Array:
        node, factors = self._resize.node, self._resize.factors
        modes = {"linear": _LINEAR_MODES[self._resize.rank], "cubic": "bicubic"}
        return functional.interpolate(
            torch.from_numpy(image),
            size=None if factors else self._shape(after)[2:],
            scale_factor=factors and factors[2:],
            mode=modes.get(_mode(node), "nearest"),
            align_corners=True if _aligns_corners(node) else None,
            antialias=bool(_settings(node).get("antialias")),
        ).numpy()

    @cached_property
    def _exported(self) -> Fragment:
        return self._fragment([self._resize.node])

    @cached_property
    def _exact(self) -> Fragment:
        return self._fragment(self._resize.exact_nodes())

    def _fragment(self, nodes: list[onnx.NodeProto]) -> Fragment:
        inputs: dict[str, np.dtype[Any]] = {
            "image": np.dtype(np.float32),
            "sizes": np.dtype(np.int64),
        }
        outputs = self._resize.node.output
        return Fragment([*self._constants.nodes, *nodes], inputs, outputs, self._opset)


def may_round(node: onnx.NodeProto) -> bool:
    """Interpolating to a given size rounds nothing to a whole number."""
    is_resize = node.op_type in ("Resize", "Upsample") and not node.domain
    return is_resize and (_mode(node) == "nearest" or not _takes_sizes(node))


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _mode(node: onnx.NodeProto) -> str:
    return next((a.s.decode() for a in node.attribute if a.name == "mode"), "nearest")


def _aligns_corners(node: onnx.NodeProto) -> bool:
    return _settings(node).get("coordinate_transformation_mode") == "align_corners"


def _takes_sizes(node: onnx.NodeProto) -> bool:
    return len(node.input) > _SIZES and bool(node.input[_SIZES])

"""Compares a Resize node alone with `F.interpolate`, and gives an exact form for one that differs.

Both compute in float32 which pixel is nearest, but torch multiplies by `input / output` and the
runtime divides by `output / input`. And torch computes the output's size from a scale factor in
float64. So they disagree at scattered sizes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper
from torch.nn import functional

from onnxport.graph import editing
from onnxport.graph.builder import INT64, Builder, Expr
from onnxport.graph.queries import as_written, attributes_of, input_of, inputs_of, name_of
from onnxport.graph.rules import Rule, apply_rules, each_node
from onnxport.runtimes.protocol import InferenceFailed
from onnxport.size_analysis.walker import Fragment, Tensors
from onnxport.spec import Array

OLDEST_OPSET = 11
"""Before it, Resize has another definition, and there is no Range for an exact form."""
SCALES, SIZES = 2, 3
"""Positions among a Resize's inputs."""
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
_RESULT = "resized"
ALLOWED_SHIFT = 0.01
"""In pixels. Interpolation between pixels moves this little from rounding alone."""


@dataclass(frozen=True)
class Resize:
    """A Resize node, read as the call of `F.interpolate` that it came from."""

    node: ir.Node
    rank: int
    factors: tuple[float, ...] | None
    """For each axis, the scale factor as the model wrote it. None if it gave the output's size."""

    @classmethod
    def read(
        cls, node: ir.Node, tensors: Tensors, python_floats: Collection[float]
    ) -> Resize | None:
        """Read a node. Return None if no call of torch's gives it, or its rank is not known."""
        settings, names = attributes_of(node), _input_names(node)
        if node.op_type != "Resize" or "axes" in settings:
            return None
        if _mode(node) == "nearest" and settings.get("nearest_mode") != "floor":
            return None
        if _takes_sizes(node):
            rank = tensors[names[SIZES]].count or len(tensors[names[0]].shape or ())
            return cls(node, rank, None) if rank in _LINEAR_MODES else None
        scales = tensors[names[SCALES]].value
        if scales is None or len(scales) not in _LINEAR_MODES or (scales[:2] != 1).any():
            return None
        return cls(node, len(scales), tuple(as_written(s, python_floats) for s in scales.tolist()))

    @cached_property
    def name(self) -> str:
        """The name of its output."""
        return name_of(self.node.outputs[0])

    @cached_property
    def inputs(self) -> list[str]:
        """The names of its inputs, with an empty one for each that is left out."""
        return _input_names(self.node)

    @property
    def is_always_exact(self) -> bool:
        """Whether it only divides by powers of two, or multiplies sizes by whole numbers."""
        if self.factors is None:
            return False
        if _mode(self.node) == "nearest":
            return all(math.log2(factor).is_integer() and factor >= 1 for factor in self.factors)
        return all(factor.is_integer() for factor in self.factors)

    @property
    def axes(self) -> list[int]:
        return [a for a in range(2, self.rank) if self.factors is None or self.factors[a] != 1]

    def lengths(self, tensors: Tensors) -> list[tuple[int, int, int]] | None:
        """Return each resized axis with its length before and after, or None if not known."""
        shape = tensors[self.inputs[0]].shape or (None,) * self.rank
        sizes = None if self.factors else tensors[self.inputs[SIZES]].value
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

    def write_exact(self, builder: Builder) -> Expr:
        """Write nodes that round as torch does."""
        is_nearest = _mode(self.node) == "nearest"
        return self._write_gathers(builder) if is_nearest else self._write_interpolation(builder)

    def _write_gathers(self, builder: Builder) -> Expr:
        """Compute the index of each nearest pixel with torch's own steps."""
        image = builder.input(0)
        shape = image.shape()
        sizes = self._scaled_sizes(shape) if self.factors else builder.input(SIZES, INT64)
        for axis in self.axes:
            index = builder.constant(axis)
            before, count = shape.op("Gather", index).to(np.float32), sizes.op("Gather", index)
            step = 1 / self.factors[axis] if self.factors else before / count.to(np.float32)
            targets = builder.constant(0).op("Range", count, 1).to(np.float32)
            sources = (targets * step).op("Min", before - 1)
            image = image.op("Gather", sources.to(INT64), axis=axis)
        return image

    def _write_interpolation(self, builder: Builder) -> Expr:
        assert self.factors is not None
        image, settings = builder.input(0), attributes_of(self.node)
        shape, nothing = image.shape(), builder.constant([], np.float32)
        sizes = self._scaled_sizes(shape)
        if _aligns_corners(self.node):
            # Then torch uses the factors for nothing but the output's size.
            return image.op("Resize", nothing, nothing, sizes, **settings)
        # Rounded up, the factors never give too few pixels. One too many is cut off.
        rounded = np.array(self.factors, np.float32)
        larger = np.nextafter(rounded, np.float32(np.inf))
        scales = builder.constant(np.where(rounded < self.factors, larger, rounded), np.float32)
        if any(1 < factor < 2 for factor in self.factors) and _mode(self.node) == "linear":
            # torch copies an axis that is too short to gain a pixel.
            ones = builder.constant([1] * self.rank, np.float32)
            scales = ones.where(sizes.test("Equal", shape), scales)
        resized = image.op("Resize", nothing, scales, **settings)
        return resized.op("Slice", builder.constant([0] * self.rank), sizes)

    def _scaled_sizes(self, shape: Expr) -> Expr:
        return (shape.to(np.float64) * shape.builder.constant(self.factors, np.float64)).to(INT64)


def exact_resize_rule(resizes: Collection[Resize]) -> Rule:
    """Return the rule that writes these in their exact form, in their model or a copy of it."""
    by_name = {resize.name: resize for resize in resizes}
    return Rule(
        "made resizing round as torch does",
        {"Resize"},
        each_node(lambda builder, node: by_name[name_of(node.outputs[0])].write_exact(builder)),
        lambda _, node: node.outputs[0].name in by_name,
    )


class AxisTrial:
    """Runs one axis of a Resize, as exported and in its exact form, on pixels that are numbered."""

    def __init__(self, resize: Resize, axis: int, opset: int) -> None:
        factors = resize.factors and tuple(
            factor if index == axis else 1.0 for index, factor in enumerate(resize.factors)
        )
        self._resize, self._axis = replace(resize, factors=factors), axis
        self._opset = opset
        self._verdicts: dict[tuple[int, int, bool], bool] = {}

    def agrees(self, before: int, after: int, exact: bool) -> bool:
        key = before, after, exact
        if key not in self._verdicts:
            # torch refuses an empty axis, so that is no size of the model.
            self._verdicts[key] = min(before, after) < 1 or self._agrees(before, after, exact)
        return self._verdicts[key]

    def case(self, before: int, after: int) -> tuple[list[Array], Array]:
        """Return the image and the sizes, and what torch makes of them."""
        image = np.arange(before, dtype=np.float32).reshape(self._shape(before))
        return [image, np.array(self._shape(after), np.int64)], self._in_torch(image, after)

    def as_model(self) -> onnx.ModelProto:
        """Return the node as exported. It takes the sizes only if it has no factors."""
        resize, declared = self._resize, helper.make_tensor_value_info
        shape = [None if axis == self._axis else 1 for axis in range(resize.rank)]
        inputs = [declared("image", onnx.TensorProto.FLOAT, shape)]
        nodes = [_constant("nothing", ())]
        if resize.factors:
            nodes.append(_constant("scales", resize.factors))
        else:
            inputs.append(declared("sizes", onnx.TensorProto.INT64, [resize.rank]))
        names = ["image", "nothing", *(["scales"] if resize.factors else ["nothing", "sizes"])]
        nodes.append(helper.make_node("Resize", names, [_RESULT], **attributes_of(resize.node)))
        output = declared(_RESULT, onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(nodes, "resize", inputs, [output])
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
            antialias=bool(node.attributes.get_int("antialias")),
        ).numpy()

    @cached_property
    def _exported(self) -> Fragment:
        return self._fragment(self.as_model())

    @cached_property
    def _exact(self) -> Fragment:
        model = editing.from_proto(self.as_model())
        apply_rules(model, [exact_resize_rule([replace(self._resize, node=model.graph[-1])])])
        return self._fragment(editing.to_proto(model))

    def _fragment(self, model: onnx.ModelProto) -> Fragment:
        inputs: Mapping[str, np.dtype[Any]] = {"image": np.dtype(np.float32), "sizes": INT64}
        return Fragment(model.graph.node, inputs, [_RESULT], self._opset)


def may_round(node: ir.Node) -> bool:
    """Tell whether a node resizes and rounds. Interpolating to a given size rounds nothing."""
    is_resize = node.op_type in ("Resize", "Upsample") and not node.domain
    return is_resize and (_mode(node) == "nearest" or not _takes_sizes(node))


def names_read(nodes: Collection[ir.Node]) -> list[str]:
    return [name_of(value) for node in nodes for value in inputs_of(node)]


def _constant(name: str, numbers: tuple[float, ...]) -> onnx.NodeProto:
    tensor = onnx.numpy_helper.from_array(np.array(numbers, np.float32))
    return helper.make_node("Constant", [], [name], value=tensor)


def _input_names(node: ir.Node) -> list[str]:
    return ["" if value is None else name_of(value) for value in node.inputs]


def _mode(node: ir.Node) -> str:
    return node.attributes.get_string("mode", "nearest")


def _aligns_corners(node: ir.Node) -> bool:
    return node.attributes.get_string("coordinate_transformation_mode") == "align_corners"


def _takes_sizes(node: ir.Node) -> bool:
    return input_of(node, SIZES) is not None

"""Translations that the TorchScript exporter lacks or gets wrong, as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from onnxport._torch.lookup import required
from onnxport.exporting.primitives import recurrent_node
from onnxport.exporting.protocol import UnsupportedOperator
from onnxport.graph.marks import DOMAIN, OPERATOR, Mark

_DEFORM_CONV_OPSET = 19
_SLICE_WITH_INPUTS_OPSET = 10
_END = 2**62
_KEEPS_SIGN = {"Add", "Mul", "Div", "Mod", "Cast", "Identity", "Concat"}
_PICKS_FROM_FIRST_INPUT = {"Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "ReduceProd"}
_MAX_DEPTH = 16


def _deform_conv(
    graph: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *rest: Any
) -> Any:
    if graph.opset < _DEFORM_CONV_OPSET:
        raise UnsupportedOperator("deform_conv2d", _DEFORM_CONV_OPSET)
    *window, groups, offset_groups, has_mask = map(_constant_int, rest)
    return graph.op(
        "DeformConv",
        *(x, weight, offset, bias, mask)[: 5 if has_mask else 4],
        strides_i=window[0:2],
        pads_i=window[2:4] * 2,
        dilations_i=window[4:6],
        group_i=groups,
        offset_group_i=offset_groups,
    )


def _floor_divide(graph: Any, dividend: Any, divisor: Any) -> Any:
    """Round down. The exporter's own translation rounds towards zero, so `-1 // 8` would be 0."""
    if _holds_floats(dividend) or _holds_floats(divisor):
        # Only scripted code gets here, since the rewrites cannot enter it.
        return graph.op("Floor", graph.op("Div", dividend, divisor))
    if not (_is_never_negative(dividend) and _is_never_negative(divisor)):
        dividend = graph.op("Sub", dividend, graph.op("Mod", dividend, divisor))
    return graph.op("Div", dividend, divisor)


def _alias_copy(graph: Any, x: Any, out: Any = None) -> Any:
    return graph.op("Identity", x)


def _unary(operator: str, graph: Any, x: Any) -> Any:
    if not _holds_floats(x):
        raise UnsupportedOperator(operator.lower())
    return graph.op(operator, x)


def _convolution(graph: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """Also take a kernel of unknown size, which the exporter refuses and ONNX allows."""
    sizes = weight.type().varyingSizes()
    if sizes and None not in sizes[2:]:
        own = required(
            "torch.onnx._internal.torchscript_exporter.symbolic_opset9:_convolution",
            "torch.onnx.symbolic_opset9:_convolution",
        )
        return own(graph, x, weight, bias, *rest)
    strides, pads, dilations, is_transposed, extras, groups = map(
        _constant, rest, ("is", "is", "is", "i", "is", "i")
    )
    return graph.op(
        "ConvTranspose" if is_transposed else "Conv",
        *(x, weight, bias)[: 2 if bias.node().mustBeNone() else 3],
        strides_i=strides,
        pads_i=pads * 2,
        dilations_i=dilations,
        group_i=groups,
        **({"output_padding_i": extras} if any(extras) else {}),
    )


def _diagonal(graph: Any, x: Any, offset: Any, first: Any, second: Any) -> Any:
    """Pick the diagonal out of the flattened square that holds it.

    The exporter multiplies by an identity matrix, which takes only floats, and gives NaN wherever
    an element beside the diagonal is infinite.
    """
    if graph.opset < _SLICE_WITH_INPUTS_OPSET:
        raise UnsupportedOperator("diagonal", _SLICE_WITH_INPUTS_OPSET)

    def vector(*numbers: int) -> Any:
        return graph.op("Constant", value_t=torch.tensor(numbers))

    def sizes(value: Any, *axes: int) -> Any:
        return graph.op("Gather", graph.op("Shape", value), vector(*axes))

    if (rank := x.type().dim()) is None:
        raise UnsupportedOperator("diagonal")
    pair, shift = [_constant_int(first) % rank, _constant_int(second) % rank], _constant_int(offset)
    x = graph.op("Transpose", x, perm_i=[*(n for n in range(rank) if n not in pair), *pair])
    rows, columns = rank - 2, rank - 1
    starts = vector(max(-shift, 0), max(shift, 0))
    x = graph.op("Slice", x, starts, vector(_END, _END), vector(rows, columns))
    x = graph.op("Slice", x, vector(0, 0), sizes(x, columns, rows), vector(rows, columns))
    side = sizes(x, rows)
    shape = graph.op("Concat", *[vector(0)] * rows, graph.op("Mul", side, side), axis_i=0)
    step = graph.op("Add", side, vector(1))
    flat = graph.op("Reshape", x, shape).setType(x.type().with_sizes([None] * columns))
    picked = graph.op("Slice", flat, vector(0), vector(_END), vector(rows), step)
    return picked.setType(flat.type())


def _recurrent(graph: Any, *args: Any) -> Any:
    *inputs, cell, mode, size, directions = args
    operator, attributes = recurrent_node(
        _constant_text(mode), _constant_int(size), _constant_int(directions)
    )
    typed = {f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in attributes.items()}
    if operator == "LSTM":
        return graph.op(operator, *inputs, cell, outputs=3, **typed)
    return *graph.op(operator, *inputs, outputs=2, **typed), cell


def _dft(graph: Any, pairs: Any) -> Any:
    # The default axis is 1 up to opset 19 and -2 from then on, which is the same one here.
    return graph.op("DFT", pairs)


def _quantized(graph: Any, x: Any, scale: Any, zero_point: Any, axis: Any) -> Any:
    # The attribute came with opset 13, and 1 is its default.
    attributes = {} if _constant_int(axis) == 1 else {"axis_i": _constant_int(axis)}
    integers = graph.op("QuantizeLinear", x, scale, zero_point, **attributes)
    return graph.op("DequantizeLinear", integers, scale, zero_point, **attributes).setType(x.type())


def _logical(operator: str, graph: Any, left: Any, right: Any) -> Any:
    """Translate `done |= hit` and its like."""
    if {left.type().scalarType(), right.type().scalarType()} != {"Bool"}:
        raise UnsupportedOperator(f"bitwise_{operator.lower()}_")
    return graph.op(operator, left, right)


def _marked(graph: Any, value: Any, sources: Any, text: Any, serial: Any) -> Any:
    mark, inputs = Mark.parse(_constant_text(text)), list(sources.node().inputs())
    shape = mark.shape([source.type().varyingSizes() for source in inputs])
    node = graph.op(
        f"{DOMAIN}::{OPERATOR}", *inputs, mark_s=mark.text, serial_i=_constant_int(serial)
    )
    return node.setType(value.type().with_dtype(getattr(torch, mark.dtype)).with_sizes(shape))


def _is_never_negative(value: Any, depth: int = 0) -> bool:
    """Return whether the value is built from sizes and constants and cannot go below zero."""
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
    return depth < _MAX_DEPTH and all(_is_never_negative(source, depth + 1) for source in sources)


def _holds_floats(value: Any) -> bool:
    """Return whether the value is known to hold floats."""
    kind = value.type()
    name = kind.scalarType() if kind.kind() == "TensorType" else None
    return name in ("Half", "BFloat16", "Float", "Double") or kind.kind() == "FloatType"


def _constant_int(value: Any) -> int:
    return _constant(value, "i")


def _constant(value: Any, kind: str) -> Any:
    """Return the number that a graph value holds, or the list of them if `kind` is "is"."""
    parse = required(
        "torch.onnx._internal.torchscript_exporter.symbolic_helper:_parse_arg",
        "torch.onnx.symbolic_helper:_parse_arg",
    )
    return parse(value, kind)


def _constant_text(value: Any) -> str:
    """Return the string that a graph value holds."""
    return value.node().s("value")


SYMBOLICS: dict[str, Callable[..., Any]] = {
    "torchvision::deform_conv2d": _deform_conv,
    **{
        f"aten::{operator.lower()}": partial(_unary, operator)
        for operator in ("Acosh", "Asinh", "Atanh", "Cosh", "Sinh")
    },
    "aten::_convolution": _convolution,
    "aten::alias_copy": _alias_copy,
    "aten::diagonal": _diagonal,
    "aten::floor_divide": _floor_divide,
    "aten::floordiv": _floor_divide,
    **{f"aten::__i{name.lower()}_": partial(_logical, name) for name in ("And", "Or", "Xor")},
    "onnxport::marked": _marked,
    "onnxport::become": lambda graph, target, source: source,
    "onnxport::dft": _dft,
    "onnxport::recurrent": _recurrent,
    "onnxport::quantized": _quantized,
}

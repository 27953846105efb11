"""Translations that the TorchScript exporter lacks or gets wrong, as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onnxport._torch.lookup import required
from onnxport.exporting.primitives import recurrent_node
from onnxport.exporting.protocol import UnsupportedOperator
from onnxport.graph.marks import DOMAIN, OPERATOR, Mark

_DEFORM_CONV_OPSET = 19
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
    """Return the number that a graph value holds."""
    parse = required(
        "torch.onnx._internal.torchscript_exporter.symbolic_helper:_parse_arg",
        "torch.onnx.symbolic_helper:_parse_arg",
    )
    return parse(value, "i")


def _constant_text(value: Any) -> str:
    """Return the string that a graph value holds."""
    return value.node().s("value")


SYMBOLICS: dict[str, Callable[..., Any]] = {
    "torchvision::deform_conv2d": _deform_conv,
    "aten::floor_divide": _floor_divide,
    "aten::floordiv": _floor_divide,
    "onnxport::marked": _marked,
    "onnxport::become": lambda graph, target, source: source,
    "onnxport::dft": _dft,
    "onnxport::recurrent": _recurrent,
    "onnxport::quantized": _quantized,
}

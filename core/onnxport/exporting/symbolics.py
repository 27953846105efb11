"""Translations that the TorchScript exporter lacks or gets wrong, as ONNX operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxport._torch.jit_graph import holds_floats, is_never_negative
from onnxport._torch.legacy_exporter import constant_int
from onnxport.exporting.protocol import UnsupportedOperator

_DEFORM_CONV_OPSET = 19


def _deform_conv(
    graph: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *rest: Any
) -> Any:
    if graph.opset < _DEFORM_CONV_OPSET:
        raise UnsupportedOperator("deform_conv2d", _DEFORM_CONV_OPSET)
    *window, groups, offset_groups, has_mask = map(constant_int, rest)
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
    """The exporter's own translation rounds towards zero, so `-1 // 8` would be 0."""
    if holds_floats(dividend) or holds_floats(divisor):
        # Only scripted code gets here, since the rewrites cannot enter it.
        return graph.op("Floor", graph.op("Div", dividend, divisor))
    if not (is_never_negative(dividend) and is_never_negative(divisor)):
        dividend = graph.op("Sub", dividend, graph.op("Mod", dividend, divisor))
    return graph.op("Div", dividend, divisor)


SYMBOLICS: dict[str, Callable[..., Any]] = {
    "torchvision::deform_conv2d": _deform_conv,
    "aten::floor_divide": _floor_divide,
    "aten::floordiv": _floor_divide,
}

"""Translations that the TorchScript exporter lacks, though ONNX has the operator."""

from __future__ import annotations

from typing import Any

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


SYMBOLICS = {"torchvision::deform_conv2d": _deform_conv}

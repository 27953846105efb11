"""Translations that the TorchScript exporter lacks, though ONNX has the operator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onnxport.exporting.base import Unsupported

_DEFORM_CONV = "torchvision::deform_conv2d"
_DEFORM_CONV_OPSET = 19


@contextmanager
def registered(opset: int) -> Iterator[None]:
    torch.onnx.register_custom_op_symbolic(_DEFORM_CONV, _deform_conv, opset)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(_DEFORM_CONV, opset)


def _deform_conv(
    graph: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *rest: Any
) -> Any:
    from torch.onnx.symbolic_helper import _parse_arg

    if graph.opset < _DEFORM_CONV_OPSET:
        raise Unsupported("deform_conv2d", _DEFORM_CONV_OPSET)
    *window, groups, offset_groups, has_mask = (_parse_arg(value, "i") for value in rest)
    return graph.op(
        "DeformConv",
        *(x, weight, offset, bias, mask)[: 5 if has_mask else 4],
        strides_i=window[0:2],
        pads_i=window[2:4] * 2,
        dilations_i=window[4:6],
        group_i=groups,
        offset_group_i=offset_groups,
    )

"""Works around faults of MMOCR. Each workaround acts only where its fault is present."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

import onnxport
from onnxport_mmocr._openmmlab import frameworks

MMOCR = frameworks.Framework("MMOCR", "mmocr")


def import_framework() -> None:
    with MMOCR.importing():
        # `register_all_modules` would import the data transforms too. They use np.sctypes, which
        # NumPy 2 dropped.
        importlib.import_module("mmdet.models")
        onnxport.import_code("mmocr.models")
    if not frameworks.has_compiled_operators():
        # Without these, mmcv-lite could not run the reference model. They stay for good, and a
        # second run finds them in place.
        for module, name, function in _missing_replacements():
            setattr(module, name, function)


@contextmanager
def exportable_operators() -> Iterator[None]:
    """Export through torchvision's operators. A compiled mmcv still computes the reference."""
    with ExitStack() as stack:
        for module, name, function in _missing_replacements():
            stack.enter_context(patch.object(module, name, function))
        yield


def _missing_replacements() -> list[tuple[Any, str, Any]]:
    """Each deformable convolution of mmcv that is not yet replaced by torchvision's."""
    from mmcv.ops import deform_conv, modulated_deform_conv

    replacements = [
        (deform_conv, "deform_conv2d", _deform_conv2d),
        (modulated_deform_conv, "modulated_deform_conv2d", _modulated_deform_conv2d),
    ]
    return [
        (module, name, function)
        for module, name, function in replacements
        if getattr(module, name) is not function
    ]


def _deform_conv2d(x: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return _modulated_deform_conv2d(x, offset, None, weight, None, *settings)


def _modulated_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *settings: Any,
) -> Tensor:
    from torchvision.ops import deform_conv2d

    # mmcv also passes the numbers of groups, which torchvision infers from the shapes.
    stride, padding, dilation = settings[:3]
    return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask=mask)

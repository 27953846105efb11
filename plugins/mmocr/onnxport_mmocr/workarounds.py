"""What it takes to run MMOCR today. Each step acts only where its fault is present."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

import onnxport
from onnxport import InputError

_INSTALL = "In the onnxport checkout, run: pip install './plugins/mmocr[framework]'"


def import_framework() -> None:
    try:
        import mmengine.config.config
        import mmocr

        if mmocr.__version__ < "1":
            raise ImportError("MMOCR 1.x is needed, also for 0.x configs")
        # mmcv-lite has no compiled operators, and mmocr.models asks for them.
        if "mmcv._ext" not in sys.modules and not find_spec("mmcv._ext"):
            onnxport.stand_in_module(
                "mmcv._ext", "Install the compiled mmcv in place of mmcv-lite."
            )
        # `_base_ = "mmocr::..."` looks packages up with pkg_resources, which setuptools dropped.
        if not find_spec("pkg_resources"):
            vars(mmengine.config.config).update(
                is_installed=bool, get_installed_path=package_folder
            )
        # Not register_all_modules: the data transforms use np.sctypes, which NumPy dropped.
        importlib.import_module("mmdet.models")
        onnxport.import_code("mmocr.models")
    except (ImportError, AssertionError) as error:  # the versions are checked with asserts
        raise InputError(f"MMOCR cannot be imported: {error}", _cure(error)) from error
    _stand_in_for_compiled_operators()
    from mmocr.registry import MODELS

    # `custom_imports` are imported anew for each run, and a registry refuses a name twice.
    for name in [n for n, kind in MODELS.module_dict.items() if kind.__module__ not in sys.modules]:
        del MODELS.module_dict[name]


@cache
def _stand_in_for_compiled_operators() -> None:
    if not hasattr(sys.modules["mmcv._ext"], "__file__"):
        for replacement in _deformable_convolutions():
            replacement.start()


def _cure(error: Exception) -> str:
    return "OpenCV needs libGL. Run: apt install libgl1" if "libGL" in str(error) else _INSTALL


def package_folder(name: str = "mmocr") -> Path:
    return Path(importlib.import_module(name.removesuffix("2")).__path__[0])


def mend(model: nn.Module) -> None:
    """mmcv's own RoIAlign is a compiled operator that ONNX Runtime does not have."""
    module: Any
    for module in model.modules():
        if type(module).__name__ == "RoIAlign" and module.pool_mode == "avg":
            module.use_torchvision = True


@contextmanager
def exportable_operators() -> Iterator[None]:
    """Compiled mmcv stays the reference, and the export goes through torchvision all the same."""
    modulated, plain = _deformable_convolutions()
    with modulated, plain:
        yield


def _deformable_convolutions() -> list[Any]:
    from torchvision.ops import deform_conv2d

    def modulated(
        x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Any, *rest: Any
    ) -> Any:
        return deform_conv2d(x, offset, weight, bias, *rest[:3], mask=mask)

    def plain(x: Tensor, offset: Tensor, weight: Tensor, *rest: Any) -> Any:
        return deform_conv2d(x, offset, weight, None, *rest[:3])

    return [
        patch("mmcv.ops.modulated_deform_conv.modulated_deform_conv2d", modulated),
        patch("mmcv.ops.deform_conv.deform_conv2d", plain),
    ]

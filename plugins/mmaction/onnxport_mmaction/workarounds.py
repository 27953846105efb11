"""What it takes to import MMAction2 today. Each step acts only where its fault is present."""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import onnxport
from onnxport import InputError

_INSTALL = "In the onnxport checkout, run: pip install './plugins/mmaction[framework]'"


def import_framework() -> None:
    try:
        import mmaction.utils.dependency
        import mmengine.config.config

        if not hasattr(mmaction.utils, "register_all_modules") or mmaction.__version__ < "1":
            raise ImportError("MMAction2 1.x is needed, also for 0.x configs")
        # mmcv-lite has no compiled operators, and importing any of mmcv.ops asks for them.
        if "mmcv._ext" not in sys.modules and not find_spec("mmcv._ext"):
            onnxport.stand_in_module(
                "mmcv._ext", "Install the compiled mmcv in place of mmcv-lite."
            )
        # The wheel lacks this subpackage, and its own code imports it.
        if not (package_folder() / "models" / "localizers" / "drn").exists():
            for name in ("drn", "drn.drn"):
                onnxport.stand_in_module(f"mmaction.models.localizers.{name}", "Use a checkout.")
        # Its multimodal models import names that transformers has dropped.
        if "mmaction.models" not in sys.modules:
            mmaction.utils.dependency.WITH_MULTIMODAL = False
        # `_base_ = "mmaction::..."` looks packages up with pkg_resources, which setuptools dropped.
        if not find_spec("pkg_resources"):
            vars(mmengine.config.config).update(
                is_installed=bool, get_installed_path=package_folder
            )
        onnxport.import_code("mmaction.models")
    except (ImportError, AssertionError) as error:  # the versions are checked with asserts
        raise InputError(f"MMAction2 cannot be imported: {error}", _cure(error)) from error
    _forget_stale_registrations()


def _cure(error: Exception) -> str:
    return "OpenCV needs libGL. Run: apt install libgl1" if "libGL" in str(error) else _INSTALL


def package_folder(name: str = "mmaction") -> Path:
    return Path(importlib.import_module(name.removesuffix("2")).__path__[0])


def _forget_stale_registrations() -> None:
    """`custom_imports` are imported anew for each run, and a registry refuses a name twice."""
    from mmaction.registry import MODELS

    for name, registered in list(MODELS.module_dict.items()):
        if registered.__module__ not in sys.modules:
            del MODELS.module_dict[name]


def mend(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        # mmcv's own RoIAlign is a compiled operator that ONNX Runtime does not have.
        if type(module).__name__ == "RoIAlign" and module.pool_mode == "avg":
            module.use_torchvision = True
        if type(module).__name__ == "RelationModuleMultiScale":
            _fix_relations(module)


def _fix_relations(module: Any) -> None:
    """TRN draws a few of its frame relations at random on every call, also in testing."""
    for scale, count in enumerate(module.subsample_scales):
        relations = module.relations_scales[scale]
        module.relations_scales[scale] = relations[:: len(relations) // count][:count]
    onnxport.notice("TRN samples its frame relations at random. The file has one fixed sample.")


def adaptive_kernels(x: Tensor, kernels: Tensor, *args: Any, **kwargs: Any) -> Any:
    """TANet convolves over time with a group for each channel of each video. ONNX fixes groups."""
    if not isinstance(kwargs.get("groups"), Tensor):  # only a traced size is a tensor
        return NotImplemented
    margin = kwargs["padding"][0]
    padded = nn.functional.pad(x, (0, 0, margin, margin))
    return sum(
        padded[:, :, tap : tap - 2 * margin or None] * kernels[:, 0, tap, :, None]
        for tap in range(2 * margin + 1)
    )

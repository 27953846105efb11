"""Builds a model from its settings, and reads what every OpenMMLab model has in common."""

from __future__ import annotations

import traceback
from typing import Any

import onnxport
from onnxport import InputError

from .frameworks import Framework

EMA_KEYS = "ema_*"
"""Checkpoint keys to ignore. The EMA hook saves the averaged weights as the model's own."""


def build(framework: Framework, settings: Any) -> Any:
    """The model that a config's `model` describes, in evaluation mode and without its weights."""
    from mmengine import DefaultScope

    try:
        with (
            DefaultScope.overwrite_default_scope(framework.package),
            onnxport.without_downloads("Switch that off with --cfg-options."),
        ):
            model = framework.registry.build(settings)
    except (KeyError, TypeError, ValueError, AssertionError, ImportError, OSError) as error:
        # Many of the frameworks' assertions have no message, and then their code has to do.
        reason = str(error).partition(". ")[0] or traceback.extract_tb(error.__traceback__)[-1].line
        raise InputError(
            f"{framework.name} cannot build {settings.get('type')}: {reason}",
            "Check the config's model. Name modules of your own in its custom_imports.",
        ) from error
    use_torchvision_roi_align(model)
    model.eval()
    return model


def use_torchvision_roi_align(model: Any) -> None:
    """mmcv's own RoIAlign is a compiled operator that ONNX Runtime does not have."""
    for module in model.modules():
        if type(module).__name__ == "RoIAlign" and module.pool_mode == "avg":
            module.use_torchvision = True


def normalization(model: Any) -> dict[str, list[float]]:
    """The `mean` and `std` of the model's preprocessor, or nothing if it does not normalize."""
    preprocessor = model.data_preprocessor
    if not getattr(preprocessor, "_enable_normalize", False):
        return {}
    return {
        "mean": preprocessor.mean.flatten().tolist(),
        "std": preprocessor.std.flatten().tolist(),
    }


def require_normalization(model: Any) -> None:
    """`--with-preprocessing` moves the normalization into the graph, so there must be one."""
    if not normalization(model):
        raise InputError("This config has no normalization.", "Drop --with-preprocessing.")

"""From a config to a model with its weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

import onnxport
from onnxport_mmaction import legacy
from onnxport_mmaction._openmmlab import configs, models
from onnxport_mmaction.options import Options
from onnxport_mmaction.pipeline import test_pipeline
from onnxport_mmaction.workarounds import MMACTION, freeze_random_relations


def load_config(options: Options) -> Any:
    config = configs.read(MMACTION, options.config, options.cfg_options)
    if legacy.is_legacy(config):
        legacy.translate(config, test_pipeline(config))
    return config


def build(config: Any, options: Options) -> nn.Module:
    settings = _without_pretraining(config.model)
    if settings.get("test_cfg"):
        # This setting only saves memory, with a loop over the views that an export would unroll.
        settings["test_cfg"].pop("max_testing_views", None)
    model = models.build(MMACTION, settings)
    freeze_random_relations(model)

    def with_computed_mask(state: dict[str, Tensor]) -> dict[str, Tensor]:
        """BMN computes this buffer itself, and 0.x did not store it."""
        return {"bm_mask": model.bm_mask, **state} if hasattr(model, "bm_mask") else state

    onnxport.load_weights(model, options, ignore=[models.EMA_KEYS], convert=with_computed_mask)
    return model


def _without_pretraining(settings: Any) -> Any:
    """The checkpoint replaces the pretrained weights, so they need not be downloaded."""
    for key, value in list(settings.items()):
        if key == "pretrained":
            settings[key] = False if isinstance(value, bool) else None
        elif isinstance(value, dict):
            _without_pretraining(value)
    return settings

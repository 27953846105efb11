"""From a config to a model with its weights."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import onnxport
from onnxport_mmocr import legacy
from onnxport_mmocr._openmmlab import configs, models
from onnxport_mmocr.options import Options
from onnxport_mmocr.workarounds import MMOCR


@dataclass
class Built:
    model: Any
    pipeline: list[dict[str, Any]]
    is_legacy: bool
    """Whether the weights are from 0.x."""


def build(options: Options) -> Built:
    config = configs.read(MMOCR, options.config, options.cfg_options)
    dataset = config.get("data", {}).get("test", {})
    pipeline = _flatten(config.get("test_pipeline") or dataset.get("pipeline") or [])
    is_old_config = legacy.is_legacy(config)
    with tempfile.TemporaryDirectory() as folder:
        if is_old_config:
            legacy.translate(config, pipeline, Path(folder))
        built = Built(models.build(MMOCR, config.model), pipeline, is_old_config)

    if options.random_weights:
        return built
    checkpoint = onnxport.read_checkpoint(options)

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        # Weights from 0.x load without error under a 1.x config, but number the characters
        # differently. So the checkpoint decides whether they are translated, not the config.
        built.is_legacy = legacy.has_old_weights(checkpoint, state, is_old_config)
        return legacy.translate_weights(state, built.model) if built.is_legacy else state

    onnxport.load_weights(
        built.model, options, checkpoint, ignore=[models.EMA_KEYS], convert=convert
    )
    return built


def _flatten(steps: list[Any]) -> list[dict[str, Any]]:
    """0.x nests the steps of the test pipeline inside its test-time augmentation."""
    flat = []
    for entry in steps:
        # A list holds the alternatives of an augmentation, of which the first is enough.
        step = entry[0] if isinstance(entry, list) else entry
        flat.append({key: value for key, value in step.items() if key != "transforms"})
        flat += _flatten(step.get("transforms", []))
    return flat

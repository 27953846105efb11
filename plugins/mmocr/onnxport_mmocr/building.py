"""From a config to a model with its weights."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import onnxport
from onnxport_mmocr import legacy, legacy_pipeline
from onnxport_mmocr._openmmlab import configs, models, pipelines
from onnxport_mmocr.options import Options
from onnxport_mmocr.workarounds import MMOCR


@dataclass
class Built:
    model: Any
    pipeline: list[dict[str, Any]]
    """As the config has it."""
    inference_pipeline: list[dict[str, Any]]
    """In the terms of 1.x, and without the loading of annotations."""
    is_legacy: bool
    """Whether the weights are from 0.x."""
    config: Any


@dataclass(frozen=True, kw_only=True)
class Context(onnxport.Inputs):
    built: Built


def build(options: Options) -> Built:
    config = configs.read(MMOCR, options.config, options.cfg_options)
    pipeline, is_old_config = _test_pipeline(config), legacy.is_legacy(config)
    current = legacy_pipeline.translate(pipeline, config.model) if is_old_config else pipeline
    current = [step for step in current if "Annot" not in pipelines.name_of(step)]
    with tempfile.TemporaryDirectory() as folder:
        if is_old_config:
            legacy.translate(config, pipeline, Path(folder))
        built = Built(models.build(MMOCR, config.model), pipeline, current, is_old_config, config)

    if options.random_weights:
        return built
    checkpoint = onnxport.read_checkpoint(options)

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        # Weights from 0.x load without error under a 1.x config, but number the characters
        # differently. So the checkpoint decides whether they are translated, not the config.
        built.is_legacy = legacy.has_old_weights(
            checkpoint, state, built.model, is_old_config, options.weights_version
        )
        return legacy.translate_weights(state, built.model) if built.is_legacy else state

    onnxport.load_weights(
        built.model, options, checkpoint, ignore=[models.EMA_KEYS], convert=convert
    )
    return built


def _test_pipeline(config: Any) -> list[dict[str, Any]]:
    """The data set's comes first. Some configs change it and leave `test_pipeline` behind."""
    loader = config.get("test_dataloader") or {}
    dataset = loader.get("dataset") or config.get("data", {}).get("test")
    dataset = next(iter(dataset), {}) if isinstance(dataset, list) else dataset or {}
    return _flatten(dataset.get("pipeline") or config.get("test_pipeline") or [])


def _flatten(steps: list[Any]) -> list[dict[str, Any]]:
    """0.x nests the steps of the test pipeline inside its test-time augmentation."""
    flat = []
    for entry in steps:
        # A list holds the alternatives of an augmentation, of which the first is enough.
        step = entry[0] if isinstance(entry, list) else entry
        flat.append({key: value for key, value in step.items() if key != "transforms"})
        flat += _flatten(step.get("transforms", []))
    return flat

"""From a config to a model with its weights."""

from __future__ import annotations

import tempfile
from argparse import ArgumentParser
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmengine import Config, DefaultScope, DictAction
from mmocr.registry import MODELS
from torch import Tensor

import onnxport
from onnxport import InputError
from onnxport_mmocr import legacy, workarounds
from onnxport_mmocr.options import Options


@dataclass
class Built:
    model: Any
    pipeline: list[dict[str, Any]]
    is_legacy: bool
    """Whether the weights are from 0.x."""


def build(options: Options) -> Built:
    config = _read(options)
    dataset = config.get("data", {}).get("test", {})
    pipeline = _flat(config.get("test_pipeline") or dataset.get("pipeline") or [])
    is_old_config = legacy.is_legacy(config)
    with tempfile.TemporaryDirectory() as folder:
        if is_old_config:
            legacy.translate(config, pipeline, Path(folder))
        built = Built(_model(config.model), pipeline, is_old_config)
    workarounds.mend(built.model)

    if options.random_weights:
        return built
    checkpoint = onnxport.read_checkpoint(options)

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        # Either generation's weights load under either config, and mean other characters.
        built.is_legacy = legacy.has_old_weights(checkpoint, state, is_old_config)
        return legacy.translate_weights(state, built.model) if built.is_legacy else state

    onnxport.load_weights(built.model, options, checkpoint, ignore=["ema_*"], convert=convert)
    return built


def _read(options: Options) -> Any:
    path = options.config
    if not path.is_file():
        shipped = {
            file.stem: file for file in workarounds.package_folder().glob(".mim/configs/**/*.py")
        }
        if not (found := shipped.get(str(path).removesuffix(".py"))):
            close = get_close_matches(path.stem, shipped, n=1)
            hint = f"Did you mean {close[0]}?" if close else "Check the path."
            raise InputError(f"{path} is neither a file nor a config that MMOCR ships.", hint)
        path = found
    overrides = ArgumentParser()
    overrides.add_argument("values", nargs="*", action=DictAction)
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(overrides.parse_args(options.cfg_options).values or {})
    except Exception as error:
        fix = "Check it, its _base_ files, and --cfg-options KEY=VALUE."
        raise InputError(f"The config {path} cannot be read: {error!r}", fix) from error
    if (scope := config.get("default_scope", "mmocr")) != "mmocr" or "model" not in config:
        hint = "" if scope == "mmocr" else f"It may be for --plugin {scope}."
        raise InputError(f"{path} is not the config of an MMOCR model.", hint)
    return config


def _flat(steps: list[Any]) -> list[dict[str, Any]]:
    """0.x nests the steps of a test inside its augmentation."""
    nested = ([step] if not isinstance(step, list) else step[:1] for step in steps)
    return [
        inner
        for (step,) in nested
        for inner in [
            {k: v for k, v in step.items() if k != "transforms"},
            *_flat(step.get("transforms", [])),
        ]
    ]


def _model(settings: Any) -> Any:
    try:
        with (
            DefaultScope.overwrite_default_scope("mmocr"),
            onnxport.without_downloads("Switch that off with --cfg-options."),
        ):
            return MODELS.build(settings).eval()
    except (KeyError, TypeError, ValueError, AssertionError, ImportError, OSError) as error:
        raise InputError(
            f"MMOCR cannot build {settings.get('type')}: {str(error).partition('. ')[0]}",
            "Check the config's model. Name modules of your own in its custom_imports.",
        ) from error

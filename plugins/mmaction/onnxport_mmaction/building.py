"""From a config to a model with its weights."""

from __future__ import annotations

from argparse import ArgumentParser
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmaction.registry import MODELS
from mmengine import Config, DefaultScope, DictAction
from torch import Tensor, nn

import onnxport
from onnxport import InputError
from onnxport_mmaction import legacy, workarounds
from onnxport_mmaction.options import Options
from onnxport_mmaction.pipeline import test_pipeline


def load_config(options: Options) -> Any:
    path = options.config if options.config.is_file() else _shipped(options.config)
    parser = ArgumentParser()
    parser.add_argument("pairs", nargs="*", action=DictAction)
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(parser.parse_args(options.cfg_options).pairs or {})
    except Exception as error:
        raise InputError(
            f"The config {path} cannot be read: {type(error).__name__}: {error}",
            "Check it, its _base_ files, and --cfg-options KEY=VALUE.",
        ) from error
    if "model" not in config or config.get("default_scope", "mmaction") != "mmaction":
        raise InputError(
            f"{path} is not the config of an MMAction2 model.",
            f"It may be for --plugin {config.default_scope}." if "default_scope" in config else "",
        )
    if legacy.is_legacy(config):
        legacy.translate(config, test_pipeline(config))
    return config


def _shipped(name: Path) -> Path:
    configs = {
        path.stem: path for path in workarounds.package_folder().glob(".mim/configs/**/*.py")
    }
    if (stem := str(name).removesuffix(".py")) in configs:
        return configs[stem]
    close = get_close_matches(name.stem, configs, n=1)
    raise InputError(
        f"{name} is neither a file nor a config that MMAction2 ships.",
        f"Did you mean {close[0]}?" if close else "Check the path.",
    )


def build(config: Any, options: Options) -> nn.Module:
    settings = _without_pretraining(config.model)
    if settings.get("test_cfg"):  # it only saves memory, in a loop that a trace would freeze
        settings["test_cfg"].pop("max_testing_views", None)
    try:
        with (
            DefaultScope.overwrite_default_scope("mmaction"),
            onnxport.without_downloads("Switch that off with --cfg-options."),
        ):
            model = MODELS.build(settings)
    except (KeyError, TypeError, ValueError, AssertionError, ImportError, OSError) as error:
        raise InputError(
            f"MMAction2 cannot build {settings.get('type')}: {str(error).partition('. ')[0]}",
            "Check the config's model. Name modules of your own in its custom_imports.",
        ) from error
    workarounds.mend(model)

    def with_computed_mask(state: dict[str, Tensor]) -> dict[str, Tensor]:
        """BMN computes this buffer itself, and 0.x did not store it."""
        return {"bm_mask": model.bm_mask, **state} if hasattr(model, "bm_mask") else state

    # With an EMA hook, both generations save the averaged weights as the model's own.
    onnxport.load_weights(model, options, ignore=["ema_*"], convert=with_computed_mask)
    return model.eval()


def _without_pretraining(settings: Any) -> Any:
    for key, value in list(settings.items()):
        if key == "pretrained":
            settings[key] = False if isinstance(value, bool) else None
        elif isinstance(value, dict):
            _without_pretraining(value)
    return settings

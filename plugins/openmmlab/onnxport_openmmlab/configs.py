"""Finds and reads a config, and applies `--cfg-options` to it."""

from __future__ import annotations

from argparse import ArgumentParser
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxport import InputError

from .frameworks import Framework


def read(framework: Framework, source: Path, overrides: list[str]) -> Any:
    """`source` is a file, or the name of a config that the framework ships."""
    from mmengine import Config, DictAction

    path = source if source.is_file() else _shipped_config(framework, source)
    # mmengine offers its KEY=VALUE syntax only as an argparse action.
    parser = ArgumentParser()
    parser.add_argument("pairs", nargs="*", action=DictAction)
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(parser.parse_args(overrides).pairs or {})
    except Exception as error:
        raise InputError(
            f"The config {path} cannot be read: {type(error).__name__}: {error}",
            "Check it, its _base_ files, and --cfg-options KEY=VALUE.",
        ) from error
    scope = config.get("default_scope", framework.package)
    if scope != framework.package or "model" not in config:
        is_for_another = scope != framework.package
        raise InputError(
            f"{path} is not the config of an {framework.name} model.",
            f"It may be for --plugin {scope}." if is_for_another else "It must define `model`.",
        )
    return config


def _shipped_config(framework: Framework, name: Path) -> Path:
    shipped = {path.stem: path for path in framework.folder.glob(".mim/configs/**/*.py")}
    # A shipped name may hold dots, so only ".py" counts as a suffix.
    wanted = name.name.removesuffix(".py")
    if name.parent == Path() and wanted in shipped:
        return shipped[wanted]
    similar = get_close_matches(wanted, shipped, n=1)
    raise InputError(
        f"{name} is neither a file nor a config that {framework.name} ships.",
        f"Did you mean {similar[0]}?" if similar else "Check the path.",
    )

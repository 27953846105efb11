"""Reads a FastReID config as its trainer does, and then turns off the GPU and downloads."""

from __future__ import annotations

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import onnxport
from onnxport import InputError
from onnxport_fastreid.framework import old_collections

_PROJECT_HINT = "If your project adds this key, name the project with --project PATH."


def load(path: Path, overrides: list[str], projects: list[str]) -> Any:
    from fastreid.config import get_cfg

    cfg = get_cfg()
    for project in projects:
        _add_project(cfg, project)
    for file, settings in _with_bases(path):
        for key, value in _leaves(settings):
            _set(cfg, key, value, str(file))
    if len(overrides) % 2:
        raise InputError(f"--opts {overrides[-1]} has no value.", "Give pairs: KEY VALUE ...")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        _set(cfg, key, value, "--opts")
    cfg.MODEL.DEVICE = "cpu"
    cfg.MODEL.BACKBONE.PRETRAIN = False
    # Teachers serve only training, and would be built and loaded from their own files.
    cfg.KD.MODEL_CONFIG, cfg.KD.MODEL_WEIGHTS, cfg.KD.EMA.ENABLED = [], [], False
    return cfg


def _add_project(cfg: Any, text: str) -> None:
    source, name = re.fullmatch(r"(.*?)(?::(\w+))?", text).groups()  # type: ignore[union-attr]
    with old_collections():
        module = onnxport.import_code(Path(source) if Path(source).is_dir() else source)
    if name and not hasattr(module, name):
        raise InputError(f"{source} has no function {name}.")
    usual = [known for known in dir(module) if re.fullmatch(r"add_\w*(config|cfg)", known)]
    for function in [name] if name else usual:
        getattr(module, function)(cfg)


def _with_bases(path: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The chain of `_BASE_` files, starting with the one that has no base."""
    chain: list[tuple[Path, dict[str, Any]]] = []
    while all(path.resolve() != seen.resolve() for seen, _ in chain):
        settings = onnxport.read_settings(path)
        chain.insert(0, (path, settings))
        if not (base := settings.pop("_BASE_", None)):
            return chain
        if "://" in str(base):
            raise InputError(f"The _BASE_ of {path} is a URL.", "Download it, and give its path.")
        path = path.parent / Path(str(base)).expanduser()
    raise InputError(f"{path} is its own _BASE_.", "Remove the cycle of _BASE_ files.")


def _leaves(settings: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    return [
        leaf
        for key, value in settings.items()
        for leaf in (
            _leaves(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else [(f"{prefix}{key}", value)]
        )
    ]


def _set(cfg: Any, key: str, value: Any, source: str) -> None:
    """One key at a time, so that an error can name the file and the key."""
    known = dict(_leaves(cfg))
    if key not in known:
        close = get_close_matches(key, known, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"{source}: FastReID has no config key {key}.", hint + _PROJECT_HINT)
    if isinstance(known[key], float) and re.fullmatch(r"-?\d+", str(value)):
        value = float(value)
    try:
        cfg.merge_from_list([key, value])
    except (ValueError, AssertionError) as error:
        raise InputError(
            f"{source}: {key} cannot be {value!r}.", f"It takes a value like {known[key]!r}."
        ) from error

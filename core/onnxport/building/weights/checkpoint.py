"""Opens a checkpoint of any kind."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxport._support import context
from onnxport._support.files.archives import open_archive
from onnxport._support.files.lookalikes import AGAIN, require_real_file
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.options import Options


def read_checkpoint(
    options: Options, path: Path | None = None, code: Sequence[ModuleType] = ()
) -> Any:
    """What a checkpoint holds: a dict, a module, or a `torch.export.ExportedProgram`.

    `path` defaults to `--weights`. A pickled model may use torch's layers and those of the
    modules in `code`; anything else needs `--trust-pickle`. Most plugins want `load_weights`.
    """
    import safetensors.torch
    import torch

    from onnxport.building.weights import unpickle

    path = path or options.weights
    if path is None:
        raise InputError(
            "No weights were given.",
            "Pass --weights FILE, or --random-weights to try the model before it is trained.",
        )
    kind = _kind(path)
    context.file_read(path)
    if record := context.current():
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        record.checkpoints.append(context.Checkpoint(path, digest))
    try:
        if kind == "safetensors":
            return safetensors.torch.load_file(path)
        if kind == "torchscript":
            return torch.jit._serialization.load(path, map_location="cpu")  # as in torch 2.16
        if kind == "pt2":
            with path.open("rb") as stream:
                return torch.export.load(stream)
        return unpickle.load(path, options.trust_pickle, code)
    except OnnxportError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that is not at hand: {brief(error)}",
            "Name the file that defines the model, or install the missing package.",
        ) from error
    except Exception as error:
        raise InputError(f"{path} is cut short or damaged: {brief(error, 160)}", AGAIN) from error


def _kind(path: Path) -> str:
    head = require_real_file(path, "a checkpoint")
    if head.startswith(b"PK"):
        return _archive_kind(path)
    if head[8:9] == b"{":
        return "safetensors"
    if head.startswith(b"\x80"):
        return "pickle"
    raise InputError(
        f"{path} is not a checkpoint.", "Give a file written by torch.save or safetensors."
    )


def _archive_kind(path: Path) -> str:
    try:
        with open_archive(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise InputError(f"The checkpoint {path} is cut short.", AGAIN) from error
    markers = {"archive_format": "pt2", "constants.pkl": "torchscript", "data.pkl": "pickle"}
    for member, kind in markers.items():
        if member in members:
            return kind
    raise InputError(f"{path} is a zip archive, not a checkpoint.", "Unpack it first.")

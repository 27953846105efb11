"""A model of several parts is a folder with a file for each, and a list of them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import BadModel, brief

LIST_NAME = "parts.json"
FORMAT_VERSION = 1


def is_valid_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) is not None


def list_text(names: Sequence[str]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "parts": list(names)}) + "\n"


def files_in(folder: Path) -> dict[str, Path]:
    """Each part's file by its name, upstream parts first."""
    listed = folder / LIST_NAME
    if not listed.is_file():
        raise BadModel(f"{folder} is a folder without a {LIST_NAME}. Name an ONNX file.")
    try:
        document = json.loads(listed.read_bytes())
        version, names = document["format"], document.get("parts")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadModel(f"{listed} is damaged: {brief(error)}. Export the model again.") from error
    if version != FORMAT_VERSION:
        raise BadModel(f"{listed} has format {ascii(version)[:20]}. Upgrade onnxport-runner.")
    if not (isinstance(names, list) and names and all(map(is_valid_name, names))):
        raise BadModel(f"{listed} lists no names of parts. Export the model again.")
    return {name: folder / f"{name}.onnx" for name in names}

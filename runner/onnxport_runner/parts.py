"""A model of several parts is a folder with a file for each, and a list of them.

In a plugin's own layout, the folder may hold those files at several precisions, and side files.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import BadModel, brief

LIST_NAME = "parts.json"
FORMAT_VERSION, LAYOUT_FORMAT_VERSION = 1, 2
_DEEPEST_FILE = 3
"""How many folders above a file its list is looked for."""


@dataclass(frozen=True)
class PartList:
    """The contents of a folder's `parts.json`."""

    parts: Sequence[str]
    """Upstream parts first."""
    precisions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """In a plugin's layout: the path of each part at each precision, the most exact first."""
    model: str = ""
    """A hash that tells which model these files are of."""
    written: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file as an export wrote it, by its path."""

    def text(self) -> str:
        return json.dumps({"format": LAYOUT_FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"


def is_valid_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) is not None


def is_valid_path(path: object) -> bool:
    """Tell whether it names a file inside a folder, on any system."""
    return isinstance(path, str) and re.fullmatch(r"(\w[\w.-]*/)*\w[\w.-]*", path) is not None


def list_text(names: Sequence[str]) -> str:
    return json.dumps({"format": FORMAT_VERSION, "parts": list(names)}) + "\n"


def read_list(folder: Path) -> PartList:
    listed = folder / LIST_NAME
    if not listed.is_file():
        raise BadModel(f"{folder} is a folder without a {LIST_NAME}. Name an ONNX file.")
    try:
        document = json.loads(listed.read_bytes())
        version, names = document["format"], document.get("parts")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadModel(f"{listed} is damaged: {brief(error)}. Export the model again.") from error
    if version not in (FORMAT_VERSION, LAYOUT_FORMAT_VERSION):
        raise BadModel(f"{listed} has format {ascii(version)[:20]}. Upgrade onnxport-runner.")
    if not (isinstance(names, list) and names and all(map(is_valid_name, names))):
        raise BadModel(f"{listed} lists no names of parts. Export the model again.")
    if version == FORMAT_VERSION:
        return PartList(names)
    precisions, written = document.get("precisions"), document.get("written")
    if not (
        isinstance(precisions, dict)
        and isinstance(written, dict)
        and precisions
        and all(isinstance(each, list) and len(each) == len(names) for each in precisions.values())
        and all(is_valid_path(path) for each in (written, *precisions.values()) for path in each)
    ):
        raise BadModel(f"{listed} lists no files inside its folder. Export the model again.")
    return PartList(names, precisions, str(document.get("model")), written)


def folder_of(path: Path) -> Path | None:
    """Return the path if it is a folder, or else the folder in a plugin's layout that lists it."""
    if path.is_dir():
        return path
    for folder in (*path.parents[:_DEEPEST_FILE], *path.absolute().parents[:_DEEPEST_FILE]):
        with suppress(BadModel):
            if any(_is_among(path, folder, each) for each in read_list(folder).precisions.values()):
                return folder
    return None


def files_in(path: Path, precision: str = "") -> dict[str, Path]:
    """Return each part's file by its name, upstream parts first.

    Of several precisions it takes the one that is named, or else the most exact that is there.
    `path` may also be one file in a plugin's layout, which stands for those of its precision.
    """
    folder = folder_of(path) or path
    listed = read_list(folder)
    if not listed.precisions:
        return {name: folder / f"{name}.onnx" for name in listed.parts}

    def merit(choice: str) -> tuple[bool, ...]:
        paths = listed.precisions[choice]
        is_there = all((folder / each).is_file() for each in paths)
        return _is_among(path, folder, paths), is_there, choice == precision

    chosen = listed.precisions[max(listed.precisions, key=merit)]
    return {name: folder / each for name, each in zip(listed.parts, chosen, strict=True)}


def _is_among(file: Path, folder: Path, paths: Sequence[str]) -> bool:
    return file.absolute() in (folder.absolute() / path for path in paths)

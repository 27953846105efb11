"""Finds the files of a bundle, in a folder or a zip file."""

from __future__ import annotations

import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from onnxport import InputError, open_archive

_SUFFIXES = (".json", ".yaml", ".yml")


@dataclass(frozen=True)
class Files:
    root: Path
    config: Path
    metadata: Path
    unpacked: tempfile.TemporaryDirectory[str] | None
    """Removed when nothing refers to it any more."""


def open_bundle(path: Path, config: Path | None) -> Files:
    if not path.exists():
        raise InputError(f"--bundle {path} does not exist.", "Check the path.")
    unpacked = None if path.is_dir() else _unpack(path)
    top = Path(unpacked.name) if unpacked else path.resolve()
    inside = [child for child in sorted(top.iterdir()) if unpacked and child.is_dir()]
    root = next((folder for folder in (top, *inside) if _find(folder, "metadata")), top)
    metadata = _find(root, "metadata")
    if config:
        places = (root / config, root / "configs" / config, config)
        found = next((place for place in places if place.is_file()), None)
    else:
        found = _find(root, "inference") or _find(root, "train")
    if metadata is None or found is None:
        missing = (
            "configs/metadata.json" if metadata is None else config or "configs/inference.json"
        )
        raise InputError(
            f"{path} is not a complete bundle: it has no {missing}.",
            "Give the folder that holds configs/, and name another config with --bundle-config.",
        )
    return Files(root, found, metadata, unpacked)


def _find(root: Path, stem: str) -> Path | None:
    files = sorted((root / "configs").glob(f"{stem}.*"))
    return next((file for file in files if file.suffix.lower() in _SUFFIXES), None)


def _unpack(path: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        with open_archive(path) as archive:
            folder = tempfile.TemporaryDirectory(prefix="onnxport-bundle-")
            archive.extractall(folder.name)
            return folder
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is neither a folder nor a complete zip file.",
            "Give the bundle's folder or zip.",
        ) from error

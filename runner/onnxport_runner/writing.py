"""Writes a mask in the format of its input. A file is replaced whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .data import Array
from .errors import BadFile
from .extras import library
from .steps.volumes import NIFTI_SUFFIXES


def mask_suffix(source: Path) -> str:
    return next((end for end in NIFTI_SUFFIXES if source.name.lower().endswith(end)), ".png")


def write_mask(mask: Array, volume: Any, path: Path) -> None:
    """`volume` is the nibabel image that the mask is of, if it is of one."""
    if path.suffix.lower() == ".npy":
        write_whole(path, lambda draft: np.save(draft, mask))
    elif path.name.lower().endswith(NIFTI_SUFFIXES):
        write_whole(path, _as_volume(mask, volume).to_filename)
    elif path.suffix.lower() == ".png" and mask.dtype == np.uint8 and mask.shape[2:] in ((), (3,)):
        write_whole(path, library("PIL.Image").fromarray(np.ascontiguousarray(mask)).save)
    else:
        raise BadFile(
            f"{path.name} cannot hold a mask of {mask.dtype} {list(mask.shape)}. Give --out a "
            "name that ends in .npy or .nii.gz."
        )


def _as_volume(mask: Array, volume: Any) -> Any:
    nibabel = library("nibabel")
    if volume is None:
        return nibabel.Nifti1Image(mask, np.eye(4), dtype=mask.dtype)
    # Only the geometry is taken over. The rest of a header describes the scan's own values.
    image = type(volume)(mask, volume.affine, dtype=mask.dtype)
    image.set_qform(*volume.get_qform(coded=True))
    image.set_sform(*volume.get_sform(coded=True))
    image.header["xyzt_units"] = volume.header["xyzt_units"] % 8  # The higher bits are for time.
    return image


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    draft = path.with_name(f".{os.getpid()}-{path.name[-20:]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadFile(f"{path} cannot be written: {error.strerror or error}") from error

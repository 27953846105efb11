"""Reads a mask of labels from a picture or a NIfTI volume, on the grid of its image."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport._runner.extras import library
from onnxport._runner.steps.volumes import NIFTI_SUFFIXES, open_nifti
from onnxport.errors import InputError, brief
from onnxport.evaluating.tasks.image_files import opened
from onnxport.spec import Array

WHITE = 255
_MOST_LABELS = 2**16
_SAME_PLACE = 0.1
"""In millimetres. Programs round a header differently."""


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


@dataclass(frozen=True)
class MaskFile:
    path: Path
    image: Path

    def labels(self) -> Array:
        """Return the label of each pixel or voxel, in the order of axes that an answer has."""
        values = self._voxels() if is_volume(self.path) else self._pixels()
        # A scaled volume holds such values as 0.99999.
        whole = np.rint(values) if values.dtype.kind == "f" else values
        is_whole = values.dtype.kind in "biuf" and (
            whole is values or np.allclose(whole, values, rtol=0, atol=0.01)
        )
        if not (is_whole and values.size and 0 <= whole.min() <= whole.max() < _MOST_LABELS):
            raise InputError(
                f"{self.path} holds values that are no labels.",
                "Number the classes from 0, and resample masks by the nearest neighbour.",
            )
        return whole.astype(np.uint16)

    def _pixels(self) -> Array:
        with opened(self.path) as image:
            if image.format == "JPEG":  # Its noise leaves room for two classes only.
                return (np.asarray(image.convert("L")) > WHITE // 2) * WHITE
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            # A program that shrinks a black and white picture numbers the two as it likes.
            is_plain = len(palette) == 2 and sorted(palette.sum(1)) == [0, 3 * WHITE]
            if image.mode == "1" or is_plain:
                return np.asarray(image.convert("L"))
            values = np.asarray(image)
        if values.ndim == 2:
            return values
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InputError(
                f"{self.path} is in colour, which does not say what class each pixel has.",
                "Save the masks as grey or palette PNGs whose values are the classes' numbers.",
            )
        return values[..., 0]

    def _voxels(self) -> Array:
        volume, _ = self._aligned()
        try:
            return np.asanyarray(volume.dataobj)
        except Exception as error:  # Codecs raise errors of every type.
            raise _damaged(self.path, error) from error

    @property
    def is_displaced(self) -> bool:
        """Whether its header puts it elsewhere than its image, though their voxels pair up."""
        return is_volume(self.path) and not self._aligned()[1]

    def _aligned(self) -> tuple[Any, bool]:
        """Return the volume with its axes in the image's order, and whether it lies on that."""
        nibabel, (own, turns), (image, wanted) = library("nibabel"), *map(_open, self._both)
        is_turned = not np.array_equal(turns, wanted)
        if is_turned:
            try:
                own = own.as_reoriented(nibabel.orientations.ornt_transform(turns, wanted))
            except Exception as error:
                raise _damaged(self.path, error) from error
        is_in_place = np.allclose(own.affine, image.affine, atol=_SAME_PLACE)
        if own.shape[:3] != image.shape[: min(len(own.shape), 3)] or (
            is_turned and not is_in_place
        ):
            grids = [
                f"{list(one.shape)} {''.join(map(str, nibabel.aff2axcodes(one.affine)))}"
                for one, _ in map(_open, self._both)
            ]
            raise InputError(
                f"{self.path} is on another grid than {self.image}: {' and '.join(grids)}.",
                "Resample the mask onto its image, or give it the image's header.",
            )
        return own, is_in_place

    @property
    def _both(self) -> tuple[Path, Path]:
        return self.path, self.image


def _open(path: Path) -> tuple[Any, Array]:
    """Return a volume whose voxels are not read yet, and the directions of its axes."""
    nibabel = library("nibabel")
    try:
        volume = open_nifti(path)
        return volume, nibabel.io_orientation(volume.affine)
    except Exception as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    reason = brief(error, 120).removeprefix("BadFile: ")
    return InputError(f"{path} cannot be read: {reason}.", "Replace or remove it.")

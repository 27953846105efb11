"""Reads a NIfTI volume or an image as a grid of [1, channels, x, y, z], in float32."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..data import Array, Data, require_room
from ..errors import BadFile
from ..extras import library
from ..step import Count, Decoder
from .decoding import IMAGE_SUFFIXES, is_path, open_image, with_8_bits

NIFTI_SUFFIXES = (".nii.gz", ".nii")
_SAME_GRID = 1e-3


@dataclass(frozen=True, kw_only=True)
class DecodeGrid(Decoder):
    """Reads a NIfTI volume or an image with its values as they are stored, width first."""

    kind: ClassVar[str] = "decode_grid"

    channels: Count = 1
    rank: Literal[2, 3] = 3

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return NIFTI_SUFFIXES if self.rank == 3 else (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES)

    def apply(self, data: Data) -> None:
        is_list = isinstance(data.source, list | tuple) and all(map(is_path, data.source))
        grids, affines = [], []
        for source in data.source if is_list else [data.source]:
            grid = self._read(source, data, 1 if is_list else self.channels)
            grids.append(grid)
            affines.append(data.affine if data.affine is not None else 0)
            if grid.shape != grids[0].shape or not np.allclose(
                affines[0], affines[-1], atol=_SAME_GRID
            ):
                raise BadFile(f"{source} is on another grid than the first channel")
        if (count := sum(map(len, grids))) != self.channels:
            hint = ". Give a file for each with --stack" if count == 1 else ""
            raise BadFile(f"it has {count} channels, and the model takes {self.channels}{hint}")
        data.values = np.ascontiguousarray(np.concatenate(grids)[None], np.float32)

    def _read(self, source: Any, data: Data, channels: int) -> Array:
        if is_path(source) and not Path(source).name.lower().endswith(NIFTI_SUFFIXES):
            if self.rank == 3:
                raise BadFile("the model takes volumes, as .nii or .nii.gz")
            data.affine, data.is_width_first = np.eye(3), True
            return self._channels_first(_pixels(source, channels).swapaxes(0, 1), channels)
        volume = library("nibabel").load(source) if is_path(source) else source
        if hasattr(volume, "dataobj"):
            require_room(volume.shape)
            kept = [*range(self.rank), 3]
            data.volume, data.affine = volume, _affine_of(volume)[np.ix_(kept, kept)]
            return self._channels_first(np.asanyarray(volume.dataobj), channels)
        return self._channels_first(np.asarray(source), channels)

    def _channels_first(self, values: Array, channels: int) -> Array:
        # NIfTI files often have axes of length 1 behind the spatial ones.
        spare = [axis for axis in range(self.rank, values.ndim) if values.shape[axis] == 1]
        values = values.squeeze(tuple(spare))
        if values.dtype.kind not in "biuf" or not values.size:
            raise BadFile("it holds no real numbers")
        if values.ndim == self.rank:
            return values[None]
        if values.ndim != self.rank + 1:
            raise BadFile(f"it has {values.ndim} axes, and the model takes {self.rank}")
        is_first = values.shape[0] == channels != values.shape[-1]
        return values if is_first else np.moveaxis(values, -1, 0)


def _pixels(path: Any, channels: int) -> Array:
    """Deep grey values stay as they are, since they may be measurements."""
    image = open_image(path, upright=False)
    if channels == 1 and not image.mode.startswith(("I", "F")):
        image = image.convert("L")
    return np.asarray(with_8_bits(image).convert("RGB") if channels == 3 else image)


def _affine_of(volume: Any) -> Array:
    """Where a header's two affines disagree, the one that fits its voxel sizes is right."""
    header = volume.header
    zooms = header.get_zooms()[:3]
    candidates = [volume.affine]
    if hasattr(header, "get_qform") and header["sform_code"]:
        candidates.append(header.get_qform().astype(np.float32))
    fitting = (
        a for a in candidates if np.allclose(np.linalg.norm(a[:3, : len(zooms)], axis=0), zooms)
    )
    return np.array(next(fitting, volume.affine), float)

"""Reads a NIfTI volume or an image as a grid of [1, channels, x, y, z], in float32."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..data import Array, Data, require_room
from ..errors import BadFile, DoesNotFit
from ..extras import library
from ..picture import Picture, is_path
from ..step import Count, Decoder
from .decoding import IMAGE_SUFFIXES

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
        self._require_channels(sum(map(len, grids)))
        data.values = np.ascontiguousarray(np.concatenate(grids)[None], np.float32)
        if count := data.values.size - np.count_nonzero(np.isfinite(data.values)):
            raise BadFile(
                f"it has NaN or infinity in {count:,} of its values. Replace those, as "
                "numpy.nan_to_num does"
            )

    def _require_channels(self, count: int) -> None:
        if count != self.channels:
            hint = ". Give a file for each with --stack" if count == 1 else ""
            raise BadFile(f"it has {count} channels, and the model takes {self.channels}{hint}")

    def _read(self, source: Any, data: Data, channels: int) -> Array:
        if is_path(source) and not Path(source).name.lower().endswith(NIFTI_SUFFIXES):
            if self.rank == 3:
                raise BadFile("the model takes volumes, as .nii or .nii.gz")
            data.affine, data.is_width_first = np.eye(3), True
            return self._channels_first(_pixels(data, source, channels).swapaxes(0, 1), channels)
        volume = open_nifti(Path(source)) if is_path(source) else source
        if hasattr(volume, "dataobj"):
            self._require_fit(volume.shape, data, channels)
            kept = [*range(self.rank), 3]
            data.volume, data.affine = volume, _affine_of(volume)[np.ix_(kept, kept)]
            return self._channels_first(np.asanyarray(volume.dataobj), channels)
        return self._channels_first(np.asarray(source), channels)

    def _require_fit(self, shape: tuple[int, ...], data: Data, channels: int) -> None:
        """Refuse a volume by the shape in its header, since unpacking it may take long."""
        require_room(shape)
        count = len(self._channels_first(np.broadcast_to(0, shape), channels))
        if count > self.channels:
            self._require_channels(count)
        if data.limit and math.prod(shape) > data.limit.values:
            raise DoesNotFit(f"it has the shape {list(shape)}, and {data.limit.words}")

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


def _pixels(data: Data, path: Any, channels: int) -> Array:
    """Return the stored values if they have that many channels, and else what a viewer shows."""
    picture = Picture.open(data, path, channels, upright=False)
    picture.note_pages(data.notes)
    image = picture.image
    # Deep grey values may be measurements.
    if channels not in (1, 3) or (channels == 1 and image.mode.startswith(("I", "F"))):
        return np.asarray(image)
    mode = "RGB" if channels == 3 else "L"
    if image.mode == mode:
        return picture.converted(mode, "drop", "scale", data.notes)
    return picture.converted(mode, "blend", "fit", data.notes)


def open_nifti(path: Path) -> Any:
    """Open the file of that very name. `nibabel.load` looks for x.nii when it is given x.Nii."""
    nibabel = library("nibabel")
    with nibabel.openers.ImageOpener(path) as stream:
        start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        if kind.header_class.may_contain_header(start):
            return kind.from_file_map(kind.make_file_map({"image": str(path)}))
    raise BadFile("it is no NIfTI volume, or is damaged")


def _affine_of(volume: Any) -> Array:
    """Return the affine that MONAI takes: the qform if only that fits the header's voxel sizes.

    It holds the size of a fourth axis to the affine's last column, so a 4D file seldom fits.
    """
    header, rank = volume.header, len(volume.shape)

    def fits(affine: Array) -> bool:
        sizes = np.linalg.norm(affine[:rank, :rank], axis=0)
        return np.allclose(np.where(sizes == 0, 1, sizes), header.get_zooms())

    has_both = hasattr(header, "get_qform") and header["sform_code"]
    if has_both and rank <= 4 and not fits(volume.affine) and fits(header.get_qform()):
        return np.array(header.get_qform().astype(np.float32), float)
    return np.array(volume.affine, float)

"""Turns NIfTI files and images into samples, through the bundle's own preprocessing."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.transforms import LoadImage

from onnxport import InputError
from onnxport_monai.reference import preprocessed, under_a_name_for_nibabel
from onnxport_monai.source import Source

_SUFFIXES = (
    ".nii",
    ".nii.gz",
    ".nrrd",
    ".mha",
    ".dcm",
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".tif",
    ".tiff",
)
_POSITIONS = (0.5, 0.25, 0.75)
"""Where along the diagonal of a larger image the patches are cut."""


def reader(source: Source) -> Callable[[Path], list[dict[str, Any]] | None]:
    name, signal = next(iter(source.inputs.items()))
    workflow = source.workflow

    def load(path: Path) -> Any:
        if reason := workflow.unbuilt.get("preprocessing"):
            raise InputError(reason, "Mend that, or give prepared arrays as .npy.")
        if not workflow.before:
            return LoadImage(ensure_channel_first=True)(path)
        if not hasattr(workflow.before[0], "keys"):
            return workflow.preprocessing(str(path))
        return preprocessed(source, path, {})[workflow.image_key]

    def read(path: Path) -> list[dict[str, Any]] | None:
        if not path.name.lower().endswith(_SUFFIXES):
            return None
        if len(source.inputs) > 1:
            raise InputError("The network has several inputs.", "Give --samples as .npz files.")
        try:
            with tempfile.TemporaryDirectory() as folder:
                image = np.array(load(under_a_name_for_nibabel(path, Path(folder))))
        except InputError:
            raise
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = str(cause).strip().partition("\n")[0][:200]
            raise InputError(
                f"The sample {path} cannot be prepared: {reason}",
                "Check the file, or give prepared arrays as .npy.",
            ) from error
        if len(image) != signal.channels:
            raise InputError(
                f"The sample {path} has {len(image)} channels, not {signal.channels}.",
                "Convert it, or have onnxport do that: --pixels 0..1",
            )
        if (axis := getattr(workflow.inferer, "spatial_dim", None)) is not None:
            image = np.moveaxis(image, axis + 1, -1)
        cut = [_patch(image, signal.size, position) for position in _POSITIONS]
        patches = {patch.tobytes(): patch for patch in cut}  # a small image gives only one
        return [{name: patch[None]} for patch in patches.values()]

    return read


def _patch(image: Any, size: Sequence[int], position: float) -> Any:
    while image.ndim - 1 > len(size):  # a 2D network takes slices of a volume
        image = image[..., int((image.shape[-1] - 1) * position)]
    for axis, length in enumerate(size[: image.ndim - 1], 1):
        surplus = image.shape[axis] - length
        if surplus < 0:
            image = np.pad(image, [(0, -surplus * (index == axis)) for index in range(image.ndim)])
        else:
            image = image.take(int(surplus * position) + np.arange(length), axis)
    return image

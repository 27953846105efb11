"""A bundle's own preprocessing, inferer and post-processing on a raw file."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor, correct_nifti_header_if_necessary
from monai.networks import one_hot
from monai.transforms import AsDiscreted, Compose, Invertd
from PIL import Image

import onnxport
from onnxport_monai import steps
from onnxport_monai.options import Options
from onnxport_monai.source import Source
from onnxport_monai.transforms import AFTER, name_of, setting

_NIFTI = (".nii", ".nii.gz")


def infer(head: Any, source: Source, path: Path, options: Options) -> onnxport.Reference | None:
    if _has_a_palette(path):
        return None  # MONAI reads its indices, where the steps read its colours.
    workflow, stages = source.workflow, dict[str, Any]()

    def network(batch: torch.Tensor) -> torch.Tensor:
        output = next(iter(head(batch).values()))
        output = output[0] if isinstance(output, list) else output
        return one_hot(output, source.output_shape[0]) if options.argmax else output

    with _intensities_not_inverted(source):
        data = preprocessed(source, path, stages)
        image = data[workflow.image_key]
        prediction = workflow.inferer(image.as_tensor()[None].clone(), network)[0]
        if not options.argmax:
            stages[name_of(workflow.inferer)] = prediction.numpy().copy()
        data[workflow.prediction_key] = MetaTensor(prediction, meta=image.meta)
        answer = _postprocessed(data, source, path, options, stages)
    return onnxport.Reference(np.asarray(image), answer, stages, _caveat(source, options))


def _has_a_palette(path: Path) -> bool:
    if path.name.lower().endswith(_NIFTI):
        return False
    with Image.open(path) as image:
        return image.mode in ("P", "1")


def _postprocessed(
    data: dict[str, Any], source: Source, path: Path, options: Options, stages: dict[str, Any]
) -> dict[str, Any]:
    """The answer. It is empty past a transform that has no step, which might write files."""
    workflow = source.workflow
    key = workflow.prediction_key
    for transform, name in zip(workflow.after, workflow.sources(workflow.after), strict=True):
        if name_of(transform) not in (*AFTER, "Lambdad"):
            return {}
        if name_of(transform) == "AsDiscreted" and not source.gives_masks:
            answer = _answer(np.array(data[key]), source, path)
            is_chosen = setting(transform, "argmax", key) or transform(data)[key].any()
            return answer if is_chosen else answer | {"index": None}
        if not steps.is_done_in_the_file(transform, options):
            data = transform(data)
            stages[name] = np.array(data[key])
    for step in steps.to_mask(source, options) if source.gives_masks else ():
        data = _as_transform(step, source)(data)
    return _answer(np.asarray(data[key]), source, path)


def _caveat(source: Source, options: Options) -> str:
    changes = ["the file's size in place of its own"] if source.workflow.is_refitted else []
    is_blended = hasattr(source.workflow.inferer, "roi_size")
    if source.gives_masks and (options.argmax or (options.activation and is_blended)):
        changes.append(f"--{'argmax' if options.argmax else 'activation'} before all its own steps")
    return f"The bundle's answers were made with {' and '.join(changes)}." if changes else ""


def preprocessed(source: Source, path: Path, stages: dict[str, Any]) -> dict[str, Any]:
    workflow = source.workflow
    with _as_the_bundle_takes_it(source, path) as given:
        data = {workflow.image_key: given}
        waiting = None
        for transform, name in zip(workflow.before, workflow.sources(workflow.before), strict=True):
            data = transform(data)
            values = np.array(data[workflow.image_key])
            if name_of(transform) == "LoadImaged":
                waiting = name  # The runner's first step also puts the channels first.
            if (
                waiting
                and len(values) == source.signal.channels
                and values.ndim > steps.grid_rank(source)
            ):
                stages[waiting], waiting = values, None
            if name_of(transform) != "LoadImaged":
                stages[name] = values
    return data


@contextmanager
def _as_the_bundle_takes_it(source: Source, path: Path) -> Iterator[str | list[str]]:
    """Some bundles, such as BraTS, stack a file for each channel. A sample has all in one."""
    names = list(map(name_of, source.workflow.before))
    stacks_files = names[0] == "LoadImaged" and "EnsureChannelFirstd" not in names
    stacks_files = stacks_files and not source.workflow.before[0]._loader.ensure_channel_first
    channels = source.signal.channels or 1
    with tempfile.TemporaryDirectory() as folder:
        path = under_a_name_for_nibabel(path, Path(folder))
        is_nifti = path.name.lower().endswith(_NIFTI)
        volume: Any = nibabel.load(path) if stacks_files and channels > 1 and is_nifti else None
        if volume is None or volume.shape[-1] != channels:
            yield str(path)
            return
        # MONAI might choose another affine for a channel than for the whole file.
        affine = correct_nifti_header_if_necessary(volume).affine
        files = [str(Path(folder, f"{channel}.nii")) for channel in range(channels)]
        for file, plane in zip(
            files, np.moveaxis(volume.get_fdata(dtype="f4"), -1, 0), strict=True
        ):
            nibabel.save(nibabel.Nifti1Image(plane, affine), file)
        yield files


def under_a_name_for_nibabel(path: Path, folder: Path) -> Path:
    """Return the file, or a copy in `folder` if its suffix is like .Nii, which nibabel misses."""
    name = path.name.lower()
    if name.endswith(_NIFTI) and not re.search(r"\.(nii|NII)(\...)?$", path.name):
        return Path(shutil.copyfile(path, folder / name))
    return path


@contextmanager
def _intensities_not_inverted(source: Source) -> Iterator[None]:
    """In MONAI 1.6.2, Invertd also undoes NormalizeIntensityd, on the prediction.

    That scales probabilities by the scan's own statistics, which no bundle was written for.
    """
    with ExitStack() as stack:
        for transform in source.workflow.before:
            if name_of(transform) == "NormalizeIntensityd" and hasattr(transform, "inverse"):
                stack.enter_context(transform.normalizer.trace_transform(False))
                stack.enter_context(patch.object(transform, "inverse", dict))
        yield


def _as_transform(step: dict[str, Any], source: Source) -> Any:
    workflow = source.workflow
    key = workflow.prediction_key
    if step["kind"] == "restore":
        is_nearest = step["filter"] == "nearest"
        return Invertd(key, Compose(workflow.before), workflow.image_key, nearest_interp=is_nearest)
    return AsDiscreted(key, argmax=step["kind"] == "argmax", threshold=step.get("value"))


def _answer(values: Any, source: Source, path: Path) -> dict[str, Any]:
    if not source.gives_masks:
        return {"index": int(values.argmax()), "score": float(values.max())}
    mask = values[0] if len(values) == 1 else np.moveaxis(values, 0, -1)
    is_image = not path.name.lower().endswith(_NIFTI)
    mask = mask.swapaxes(0, 1) if is_image else mask
    return {"mask": mask.astype(int) if np.array_equal(mask, np.rint(mask)) else mask}

"""The test pipeline as it applies to a video file and to the shape that was asked for."""

from __future__ import annotations

import math
from typing import Any

from onnxport_mmaction._openmmlab import pipelines
from onnxport_mmaction.layouts import Layout

Pipeline = list[dict[str, Any]]

_READING = ("Init", "Decode", "FrameSelector")
_DONE_ELSEWHERE = ("Normalize", "Collect", "ToTensor", "PackActionInputs")
"""0.x normalizes in the pipeline, and the translated model does so itself."""


def for_video_files(pipeline: Pipeline) -> Pipeline:
    """Many configs read folders of frames. MMAction2's inferencer gives them decord too."""
    result: Pipeline = [{"type": "DecordInit"}]
    modes = [{"mode": step["mode"]} for step in pipeline if step.get("mode") == "efficient"]
    for step in pipeline:
        name = pipelines.name_of(step)
        is_idle = name == "Flip" and step.get("flip_ratio") == 0
        if not (is_idle or name.endswith(_READING) or name in _DONE_ELSEWHERE):
            result.append(dict(step))
        if "Sample" in name:
            result.append({"type": "DecordDecode", **next(iter(modes), {})})
    return [*result, {"type": "PackActionInputs"}]


def fitted(pipeline: Pipeline, layout: Layout) -> Pipeline:
    """With the frames and the crop of `--shape`, and a resize that keeps its ratio to the crop."""
    sizes = layout.sizes
    pipeline = [dict(step) for step in pipeline]
    for step in (step for step in pipeline if "Sample" in pipelines.name_of(step)):
        clips, length = step.get("num_clips", 1), step.get("clip_len", 1)
        if "frames" in sizes:
            step["clip_len"] = sizes["frames"]
            if sizes.get("views", 1) > 1:
                step["num_clips"] = sizes["views"]
        elif "segments" in sizes and sizes["segments"] != clips * length:
            step |= {"num_clips": sizes["segments"], "clip_len": 1}
    if "height" in sizes and not any("Pose" in pipelines.name_of(step) for step in pipeline):
        _fit_frames(pipeline, (sizes["width"], sizes["height"]))
    return pipeline


def _fit_frames(pipeline: Pipeline, size: tuple[int, int]) -> None:
    resizes = [step for step in pipeline if pipelines.name_of(step) == "Resize"]
    crop = next((step for step in pipeline if "crop_size" in step), None)
    if crop is None:
        for step in resizes[-1:]:
            step |= {"scale": size, "keep_ratio": False}
        return
    old = (
        crop["crop_size"]
        if isinstance(crop["crop_size"], list | tuple)
        else [crop["crop_size"]] * 2
    )
    if tuple(old) == size:
        return
    crop["crop_size"] = size
    for step in (step for step in resizes[-1:] if isinstance(step["scale"], list | tuple)):
        step["scale"] = tuple(
            side if side < 0 else math.ceil(side * max(size) / max(old)) for side in step["scale"]
        )

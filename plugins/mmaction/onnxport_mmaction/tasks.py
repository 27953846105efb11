"""Wraps each kind of model so that it takes and returns tensors, using MMAction2's own code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from mmaction.models import BMN
from torch import Tensor, nn

import onnxport
from onnxport import Axis, Input, InputError, Inputs, Pixels
from onnxport_mmaction import layouts, legacy, steps, videos
from onnxport_mmaction._openmmlab import models, pipelines
from onnxport_mmaction.options import Options
from onnxport_mmaction.pipeline import Clips, clips_of, test_pipeline

_KINDS = {
    "Recognizer2D": "2d",
    "Recognizer3D": "3d",
    "RecognizerGCN": "skeleton",
    "RecognizerAudio": "audio",
    "FastRCNN": "detector",
    **dict.fromkeys(("BMN", "TEM", "PEM"), "localizer"),
}


@dataclass(frozen=True, kw_only=True)
class Context(Inputs):
    video_pipeline: list[dict[str, Any]]
    """Empty unless the model takes the frames of a video."""
    caveat: str
    """How that pipeline is not the config's own."""


class _Task(nn.Module):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__()
        self.model = model
        self.preprocesses = options.with_preprocessing
        self.softmax, self.averages = options.softmax, options.average_clips

    def preprocess(self, inputs: Tensor) -> Tensor:
        preprocessor = self.model.data_preprocessor
        if not self.preprocesses:
            return inputs
        if preprocessor.to_rgb:
            inputs = inputs.flip(-preprocessor.mean.ndim)
        return (inputs - preprocessor.mean) / preprocessor.std


class Recognizer(_Task):
    def __init__(self, model: Any, options: Options, adds_view: bool) -> None:
        super().__init__(model, options)
        self.adds_view = adds_view

    def forward(self, inputs: Tensor) -> Tensor:
        clips = self.preprocess(inputs[:, None] if self.adds_view else inputs)
        head = self.model.cls_head
        if not self.averages:
            scores = self.model.extract_feat(clips, stage="head")[0]
            return scores.softmax(-1) if self.softmax else scores
        features, arguments = self.model.extract_feat(clips, test_mode=True)
        scores = head(features, **arguments)
        scores = head.average_clip(scores, scores.shape[0] // clips.shape[0])
        return scores.softmax(-1) if self.softmax and head.average_clips != "prob" else scores


class Localizer(_Task):
    def forward(self, inputs: Tensor) -> Any:
        return self.model._forward(inputs)


class Detector(_Task):
    def forward(self, inputs: Tensor, boxes: Tensor) -> Tensor:
        head = self.model.roi_head
        features = self.model.extract_feat(self.preprocess(inputs))
        scores = head._bbox_forward(features, boxes, None)["cls_score"]
        return scores.sigmoid() if head.bbox_head.multilabel else scores.softmax(-1)


def wrap(model: Any, config: Any, options: Options) -> onnxport.Model:
    kind, pipeline = _kind(model, options), test_pipeline(config)
    layout = layouts.input_layout(model, kind, clips_of(pipeline), options)
    if options.shape and kind != "detector":
        pipeline = videos.fitted(pipeline, layout)
    clips = clips_of(pipeline)
    if options.with_preprocessing:
        models.require_normalization(model)
    values = (0, 255) if options.with_preprocessing else None
    metadata = _metadata(model, kind, clips, options)
    inputs = Inputs({"inputs": Input(layout.shape, range=values, pixels=_pixels(metadata, layout))})
    task: nn.Module
    outputs: dict[str, dict[int, str]] = {"scores": {0: "clips"}}
    if kind == "localizer":
        task = Localizer(model, options)
        if isinstance(model, BMN):
            outputs = {"confidence_map": {}, "start": {}, "end": {}}
    elif kind == "detector":
        task = Detector(model, options)
        boxes = Input((Axis("num_boxes", 3), 5), range=(0, 1))
        inputs = Inputs({**inputs.inputs, "boxes": boxes}, sampler=_boxes_inside_the_clips)
    else:
        task = Recognizer(model, options, adds_view=not {"views", "segments"} & set(layout.names))
    labels = onnxport.read_labels(options.labels) if options.labels else ()
    if kind == "localizer" and labels:  # Its outputs have no classes.
        metadata["labels"], labels = labels, ()
    takes_frames = kind in ("2d", "3d") and "color_order" in metadata and bool(clips.sampling)
    video_pipeline = videos.for_video_files(pipeline) if takes_frames else []
    caveat = ""
    if takes_frames and clips.length > 1 and legacy.is_legacy(config):
        caveat = "The file's steps place the clips as 1.x does, a few frames from 0.x."
        onnxport.notice(caveat)
    elif pipeline != test_pipeline(config):
        caveat = "MMAction2's answers were made with the frames and the crop of --shape."
    return onnxport.Model(
        task,
        outputs=outputs,
        metadata={"layout": str(layout), **metadata},
        measure="top1" if isinstance(task, Recognizer) else None,
        context=Context(**vars(inputs), video_pipeline=video_pipeline, caveat=caveat),
        steps=steps.steps_of(model, video_pipeline, layout, options) if takes_frames else (),
        labels=labels,
    )


def _pixels(metadata: dict[str, Any], layout: layouts.Layout) -> Pixels | None:
    """How an image becomes the model's input, if the model takes colour frames."""
    if "color_order" not in metadata:
        return None
    is_inside = metadata["normalization_inside"]
    return Pixels(
        mean=(0,) if is_inside else metadata["mean"],
        std=(1,) if is_inside else metadata["std"],
        bgr=metadata["color_order"] == "BGR",
        resize="crop",
        channel_axis=layout.names.index("channels"),
    )


def _kind(model: Any, options: Options) -> str:
    known = (_KINDS[base.__name__] for base in type(model).__mro__ if base.__name__ in _KINDS)
    if (kind := next(known, None)) is None:
        raise InputError(
            f"The plugin does not export {type(model).__name__}.", f"It takes {', '.join(_KINDS)}."
        )
    if kind not in ("localizer", "detector") and not model.with_cls_head:
        raise InputError(
            "The config has no cls_head, so it gives no scores.", "Use one with a head."
        )
    if options.is_localizer and kind != "localizer":
        raise InputError(f"{type(model).__name__} is not a localizer.", "Drop --is-localizer.")
    if options.average_clips and kind in ("localizer", "detector"):
        raise InputError(
            f"{type(model).__name__} has no clips to average.", "Drop --average-clips."
        )
    return kind


def _boxes_inside_the_clips(drawn: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    clips, count = drawn["inputs"], len(drawn["boxes"])
    height, width = clips.shape[-2:]
    # Sorting two random points puts the top left corner of each box first.
    corners = np.sort(rng.random((count, 2, 2)), 1) * (width, height)
    batch_indices = rng.integers(len(clips), size=count)
    return {"boxes": np.column_stack([batch_indices, corners.reshape(-1, 4)])}


def _metadata(model: Any, kind: str, clips: Clips, options: Options) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "sampling": pipelines.public(clips.sampling),
        "test_pipeline": list(map(pipelines.public, clips.steps.values())),
    }
    if normalization := models.normalization(model):
        is_reversed = model.data_preprocessor.to_rgb and not options.with_preprocessing
        metadata |= {"normalization_inside": options.with_preprocessing, **normalization}
        if len(metadata["mean"]) == 3:
            metadata["color_order"] = "BGR" if is_reversed else "RGB"
    if kind == "detector":
        metadata["boxes"] = "index in the batch, x1, y1, x2, y2, in pixels"
    elif kind != "localizer":
        averaged = options.average_clips and model.cls_head.average_clips
        metadata["softmax_inside"] = options.softmax or averaged == "prob"
        metadata["average_clips"] = averaged or "none"
        metadata["config_average_clips"] = model.cls_head.average_clips or "none"
    return metadata

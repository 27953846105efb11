"""MMAction2's own inference on a video file."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from mmaction.apis import inference_recognizer
from mmengine import DefaultScope
from mmengine.dataset import Compose

import onnxport
from onnxport_mmaction import decoders
from onnxport_mmaction._openmmlab import pipelines
from onnxport_mmaction.options import Options
from onnxport_mmaction.tasks import Context


def infer(model: Any, context: Context, path: Path, options: Options) -> onnxport.Reference:
    pipeline = context.video_pipeline
    stages: dict[str, Any] = {}
    inputs: list[Any] = []
    sampler = next(name for name in map(pipelines.name_of, pipeline) if "Sample" in name)

    caveats = [context.caveat]

    def keep_frames(source: str, result: dict[str, Any]) -> None:
        if source == "DecordInit":
            caveats.append(decoders.correct_count(result, path))
        elif source == "DecordDecode":
            caveats.extend(decoders.correct_frames(result, path))
        if isinstance(result.get("imgs"), list):
            stages[sampler if source == "DecordDecode" else source] = np.stack(result["imgs"])

    def keep_input(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inputs.append(kwargs["inputs"].clone())

    with ExitStack() as stack:
        stack.enter_context(DefaultScope.overwrite_default_scope("mmaction"))
        stack.enter_context(model.register_forward_pre_hook(keep_input, with_kwargs=True))
        transforms = pipelines.watched(pipeline, Compose(pipeline).transforms, keep_frames)
        sample = inference_recognizer(model, str(path.absolute()), Compose(list(transforms)))

    scores = sample.pred_score.flatten()
    if options.softmax and model.cls_head.average_clips != "prob":
        scores = scores.softmax(0)
    (clips,), preprocessor = inputs, model.data_preprocessor
    if options.with_preprocessing:
        clips = clips * preprocessor.std + preprocessor.mean
        clips = clips.flip(-preprocessor.mean.ndim) if preprocessor.to_rgb else clips
    best = scores.topk(min(len(scores), 5)).values
    answer = {"index": int(sample.pred_label), "top": [{"score": s} for s in best.tolist()]}
    return onnxport.Reference(
        clips.numpy(), answer, stages, " ".join(filter(None, dict.fromkeys(caveats)))
    )

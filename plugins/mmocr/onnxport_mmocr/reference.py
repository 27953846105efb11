"""MMOCR's own inferencers, on the model that is being exported."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mmengine import Config, DefaultScope

import onnxport
from onnxport_mmocr._openmmlab import models, pipelines
from onnxport_mmocr.building import Built
from onnxport_mmocr.options import Options

_SCALAR_TYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    "float": [np.float16, np.float32, np.float64],
}


def infer(built: Built, path: Path, options: Options) -> onnxport.Reference | None:
    model, is_recognizer = built.model, hasattr(built.model, "decoder")
    preprocessor, normalizes = model.data_preprocessor, bool(models.normalization(model))
    if options.input_format != "model" and getattr(preprocessor, "pad_size_divisor", 1) > 1:
        onnxport.notice(
            "Bytes cannot hold MMOCR's padding, so the steps round it to whole numbers."
        )
        return None
    stages: dict[str, Any] = {}
    inputs: list[Any] = []

    def keep_image(source: str, result: dict[str, Any]) -> None:
        if "img" in result:
            stages[source] = result["img"][..., ::-1] if result["img"].ndim == 3 else result["img"]

    def keep_input(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inputs.append(kwargs["inputs"].clone())

    with ExitStack() as stack:
        stack.enter_context(DefaultScope.overwrite_default_scope("mmocr"))
        stack.enter_context(model.register_forward_pre_hook(keep_input, with_kwargs=True))
        inferencer = _inferencer(built, is_recognizer)
        transforms = inferencer.pipeline.transforms
        transforms[:] = list(pipelines.watched(built.inference_pipeline, transforms, keep_image))
        head = model.decoder if is_recognizer else model.det_head
        postprocessor = head.postprocessor

        def postprocess(output: Any, samples: Any) -> Any:
            if type(postprocessor).__name__ not in _EXPRESSED:
                raise _NoAnswer  # Some need compiled operators, and no step is to be compared.
            stages["network"] = output.numpy().copy()
            return postprocessor(output, samples)

        stack.enter_context(patch.dict(vars(head), postprocessor=postprocess))
        try:
            (answer,) = inferencer(str(path), progress_bar=False)["predictions"]
        except _NoAnswer:
            answer = {}

    (images,) = inputs
    if options.with_preprocessing and normalizes:
        images = images * preprocessor.std + preprocessor.mean
    if is_recognizer and answer:
        answer = {"text": answer["text"], "score": float(np.nan_to_num(answer["scores"]))}
    is_translated = built.pipeline[-1:] != built.inference_pipeline[-1:]
    caveat = "The answers are those of MMOCR 1.x on the translated config." if is_translated else ""
    return onnxport.Reference(images.numpy(), answer, stages, caveat)


_EXPRESSED = ("CTCPostProcessor", "AttentionPostprocessor", "DBPostprocessor")


class _NoAnswer(Exception):
    pass


def _own_dataset(built: Built) -> Any:
    dataset = (built.config.get("test_dataloader") or {}).get("dataset") or {}
    return dataset if dataset.get("pipeline") else None


def _inferencer(built: Built, is_recognizer: bool) -> Any:
    # imgaug, which MMOCR's transforms import, reads a table that NumPy 2 dropped.
    with patch.object(np, "sctypes", _SCALAR_TYPES, create=True):
        import mmocr.datasets  # noqa: F401
        from mmocr.apis import TextDetInferencer, TextRecInferencer
    kind = TextRecInferencer if is_recognizer else TextDetInferencer
    # Its constructor would build a second model and change mmengine's scope for good.
    inferencer = object.__new__(kind)
    dataset = _own_dataset(built) or {"pipeline": built.inference_pipeline}
    config = Config({"test_dataloader": {"dataset": copy.deepcopy(dataset)}})
    inferencer.model, inferencer.visualizer, inferencer.num_unnamed_imgs = built.model, None, 0
    inferencer.pipeline = inferencer._init_pipeline(config)
    inferencer.collate_fn = inferencer._init_collate(config)
    return inferencer

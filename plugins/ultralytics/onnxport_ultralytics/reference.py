"""`YOLO.predict` on an image file, with its results in the form of the runner's answers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch import Tensor
from ultralytics import YOLOE
from ultralytics.engine.model import Model
from ultralytics.utils import ops

import onnxport
from onnxport_ultralytics.facts import Facts
from onnxport_ultralytics.framework import contained
from onnxport_ultralytics.loading import as_yolo

Sides = Sequence[int]
_FIXED = "The file has one size, so predict was run with rect=False, as it runs such files."
_BY_CLASS = "Each class is kept apart, so predict was run with agnostic_nms=False, as for ONNX."
_TRUE_SCALE = (
    "On some image, predict misjudges its own letterbox by a pixel or so. It was given the true "
    "one, which the steps use."
)
_THEIR_NAMES = {"threshold": "conf", "iou": "iou", "max_boxes": "max_det"}
_CANDIDATES = slice(10, 40)
_loaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def infer(model: Any, facts: Facts, path: Path) -> onnxport.Reference:
    if model not in _loaded:
        _loaded[model] = as_yolo(copy.deepcopy(model), None)
    yolo = _loaded[model]
    usual = _predict(yolo, facts, path, {})
    if facts.task == "classify":
        return usual
    other = {"threshold": _threshold_with_findings(yolo.predictor.table, facts), "max_boxes": 12}
    other |= {} if facts.gives_rows else {"iou": 0.45}
    return replace(usual, variants=[(other, partial(_predict, yolo, facts, path, other))])


def _threshold_with_findings(table: Tensor, facts: Facts) -> float:
    """Return a threshold that some candidates pass, even where an image shows nothing.

    It lies in a wide gap between two scores, so that rounding moves none across it.
    """
    scores = table[:, 4] if facts.gives_rows else table[4 : 4 + len(facts.labels)].amax(0)
    ranked = scores.sort(descending=True).values
    near = ranked[_CANDIDATES] if len(ranked) > _CANDIDATES.stop else ranked
    above = int((near[:-1] - near[1:]).argmax()) if len(near) > 1 else 0
    return float(near[above : above + 2].mean())


def _predict(yolo: Any, facts: Facts, path: Path, settings: dict[str, Any]) -> onnxport.Reference:
    with contained():
        # YOLOE's own method would drop the predictor that it is given.
        result, *_ = Model.predict(
            yolo,
            str(path),
            predictor=_watched(yolo.task_map[facts.task]["predictor"]),
            imgsz=list(facts.size),
            rect=not facts.is_fixed,
            nms=False if facts.is_nms_free else None,
            device="cpu",
            verbose=False,
            **{_THEIR_NAMES[key]: value for key, value in settings.items()},
        )
    mapping = yolo.predictor.true_mapping
    is_letterboxed = facts.task != "classify" and not facts.is_detr
    caveats = {
        _FIXED: is_letterboxed and facts.is_fixed,
        _TRUE_SCALE: is_letterboxed and mapping is not None,
        _BY_CLASS: isinstance(yolo, YOLOE),
    }
    return onnxport.Reference(
        yolo.predictor.images.numpy(),
        _class(result) if facts.task == "classify" else {"boxes": _boxes(result, mapping)},
        {"imread": result.orig_img[..., ::-1]},
        caveat=" ".join(text for text, applies in caveats.items() if applies),
    )


@cache
def _watched(predictor: type) -> type:
    class Watched(predictor):
        """Keeps the network's input and output, and runs no callback: one reports each use."""

        def postprocess(self, outputs: Any, images: Tensor, originals: list[Any]) -> Any:
            first = outputs
            while not isinstance(first, Tensor):
                first = first[0]
            self.images, self.table = images, first[0].clone()
            self.true_mapping = _true_mapping(originals[0].shape[:2], self.imgsz, images.shape[2:])
            scalers: dict[str, Any] = {
                name: partial(getattr(ops, name), ratio_pad=self.true_mapping)
                for name in ("scale_boxes", "scale_coords")
            }
            with patch.multiple(ops, **scalers):
                return super().postprocess(outputs, images, originals)

        def run_callbacks(self, event: str) -> None: ...

    return Watched


def _true_mapping(original: Sides, box: Sides, padded: Sides) -> Any:
    """Return the letterbox's gains and margins, or None if `predict` works them out rightly.

    It infers them from the padded size. That goes wrong for about one size in a hundred, where the
    short side was rounded down to a multiple of the stride.
    """

    def fitted(sides: Sides) -> list[int]:
        gain = min(sides[0] / original[0], sides[1] / original[1])
        return [max(round(side * gain), 1) for side in original]

    if (resized := fitted(box)) == fitted(padded):
        return None
    gains = resized[0] / original[0], resized[1] / original[1]
    return gains, ((padded[1] - resized[1]) // 2, (padded[0] - resized[0]) // 2)


def _class(result: Any) -> dict[str, Any]:
    index = result.probs.top1
    return {"label": result.names[index], "index": index, "score": float(result.probs.top1conf)}


def _boxes(result: Any, mapping: Any) -> list[dict[str, Any]]:
    found = result.boxes if result.obb is None else result.obb
    indices = found.cls.int().tolist()
    columns = {
        "label": [result.names[index] for index in indices],
        "index": indices,
        "score": found.conf.tolist(),
        "box": found.xyxy.tolist(),
    }
    if result.obb is not None:
        columns |= {"oriented": found.xywhr.tolist(), "corners": found.xyxyxyxy.tolist()}
    if result.keypoints is not None and indices:
        columns["keypoints"] = result.keypoints.data.tolist()
    if result.masks is not None:
        # These have the size of the network's input. One at a time, a large photograph fits.
        scaled = (
            ops.scale_masks(m[None, None], result.orig_shape, mapping) for m in result.masks.data
        )
        columns["mask"] = [(mask[0, 0] > 0.5).numpy() for mask in scaled]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

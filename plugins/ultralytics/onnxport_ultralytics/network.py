"""The module that is exported: an Ultralytics model with the outputs of its own export."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import DFL, C2f, YOLOEDetect

from onnxport import InputError
from onnxport_ultralytics.facts import Facts
from onnxport_ultralytics.framework import contained


class Network(nn.Module):
    """Holds the model as `predict` runs it: fused, and with one head."""

    def __init__(self, yolo: Any, nms_free: bool) -> None:
        super().__init__()
        head = yolo.model[-1]
        if nms_free and getattr(head, "one2one_cv2", None) is None:
            raise InputError(
                "--nms-free needs the second head of a YOLO26 or YOLOv10, and this model has none.",
                "Drop it. If the model was saved after fuse(), which removes that head, give the "
                "checkpoint from before.",
            )
        with contained():
            if hasattr(yolo, "end2end"):
                yolo.end2end = nms_free
            self.yolo = yolo.eval().fuse(verbose=False)
            if isinstance(head, YOLOEDetect) and hasattr(yolo, "pe"):
                head.fuse(yolo.pe.float())  # The classes become a convolution.
        # A checkpoint holds the anchors of the last size that it saw, rounded to float16.
        head.dynamic, head.export = True, False

    def forward(self, images: Tensor) -> Any:
        outputs = self.yolo(images)
        return outputs if self.yolo.model[-1].export else outputs[0]

    def use_export_forms(self) -> None:
        """Switch to forms that need fewer operators, or run faster."""
        head = self.yolo.model[-1]
        head.export, head.format = True, "onnx"
        for layer in self.yolo.modules():
            if type(layer).forward is C2f.forward:
                layer.forward = layer.forward_split
            elif type(layer).forward is DFL.forward:
                layer.forward = partial(_mean_of_bins, layer.conv.weight.detach().view(-1, 1))
        if getattr(head, "end2end", False):
            head._inference = partial(_best_anchors, head._inference, head.max_det)
            head.postprocess = lambda rows: rows


def _mean_of_bins(distances: Tensor, logits: Tensor) -> Tensor:
    """Weigh the distances of each side's bins by the softmax of their logits.

    ONNX Runtime's Softmax over that axis would take a sixth of YOLO11n's time.
    """
    bins = logits.view(logits.shape[0], 4, distances.shape[0], -1)
    weights = (bins - bins.amax(2, keepdim=True)).exp()
    return (weights * distances).sum(2) / weights.sum(2)


def _best_anchors(decode: Callable[[Any], Tensor], most: int, raw: dict[str, Any]) -> Tensor:
    """Return a column for each of the best pairs of anchor and class, as an NMS-free head does.

    This ranks logits, since a runtime's sigmoid rounds small scores together. And the count
    follows the size in the graph, since a small image has fewer than `most` anchors.
    """
    logits = raw["scores"]
    classes = logits.shape[1]
    count: Any = torch.minimum(torch._shape_as_tensor(logits)[2], torch.tensor(most))
    anchors = logits.amax(1).topk(count).indices
    best, pairs = _columns(logits, anchors).transpose(1, 2).flatten(1).topk(count)
    table = decode(raw | {"scores": logits[:, :1]})
    chosen = _columns(table, anchors.gather(1, pairs // classes))
    found = torch.stack([1 / (1 + (-best).exp()), (pairs % classes).to(best.dtype)], 1)
    further = [chosen[:, 5:]] if table.shape[1] > 5 else []
    return torch.cat([chosen[:, :4], found, *further], 1)


def _columns(table: Tensor, indices: Tensor) -> Tensor:
    return table.gather(2, indices[:, None].expand(-1, table.shape[1], -1))


def output_names(facts: Facts) -> dict[str, dict[int, str]]:
    if facts.task == "classify":
        return {"output0": {}}
    names = {"output0": {1: "detections"} if facts.gives_rows else {2: "anchors"}}
    if facts.task == "segment":
        names["output1"] = {2: "mask_height", 3: "mask_width"}
    return names
